"""What crosses the boundary of one of Dynamo's graphs, and the *core* that is left for Gearline to compile.

Dynamo passes tensors of any strides, integers, and floats that are wrapped in tensors. It expects the results with the
strides and the aliasing that they have in eager mode, since the code after a graph break may view them or write to
them. The core takes and gives dense tensors that share nothing. Each crosses with its axes in the order in which they
lie in memory, so a transposed or channels-last tensor is not copied.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from gearline.errors import Unsupported

Length: TypeAlias = int | sympy.Expr  # over Dynamo's symbols
Order = tuple[int, ...]  # axes, from the outermost in memory. Empty for their own order.


@dataclass(frozen=True)
class Crossing:
    """A tensor or an integer that the core takes or gives."""

    node: Node
    dtype: torch.dtype | None  # None for an integer
    order: Order
    shape: tuple[Length, ...]  # in that order

    @classmethod
    def of(cls, node: Node) -> Crossing:
        if not isinstance(x := _example(node), torch.Tensor):
            return cls(node, None, (), ())
        axes = [axis for axis in range(x.ndim) if _hint(x.shape[axis]) != 1 and _hint(x.stride(axis)) != 0]
        moved = dict(zip(axes, sorted(axes, key=lambda axis: -_hint(x.stride(axis))), strict=True))
        order = tuple(moved.get(axis, axis) for axis in range(x.ndim))
        shape = tuple(_length(x.shape[axis]) for axis in order)
        return cls(node, x.dtype, order if order != tuple(range(x.ndim)) else (), shape)

    @property
    def back(self) -> Order:
        """The permutation that undoes `order`."""
        return tuple(map(self.order.index, range(len(self.order))))


@dataclass(frozen=True)
class Result:
    """How to get one of the graph's results.

    Attributes:
        base: Which tensor it is or views, of the graph's arguments followed by the core's outputs. None for a number.
        numbers: The number; or a view's offset from that tensor, its shape and its strides; or nothing.
    """

    base: int | None
    numbers: tuple[Any, ...] = ()


class Boundary:
    """Raises `Unsupported` for a graph that only PyTorch can run.

    Attributes:
        inputs: What the core takes, by its position among the graph's arguments.
        weights: The positions of those that are parameters or buffers.
        floats: The positions of the floats, which the core takes as constants.
        symbols: The position of each symbol's value.
        outputs: What the core gives.
        results: What the graph gives.
    """

    def __init__(self, graph: GraphModule, example_inputs: Sequence[Any]) -> None:
        self._graph, self._arguments = graph, graph.graph.find_nodes(op="placeholder")
        (returned,) = graph.graph.output_node().args
        assert isinstance(returned, tuple | list)
        _require_inference(graph, example_inputs, returned)
        arguments = dict(enumerate(self._arguments))
        self.floats = [place for place, node in arguments.items() if _is_float(node)]
        tensors = [place for place, x in enumerate(example_inputs) if isinstance(x, torch.Tensor)]
        self.inputs = {place: Crossing.of(arguments[place]) for place in tensors if place not in self.floats}
        self.weights = [place for place in self.inputs if _is_weight(example_inputs[place])]
        self.symbols = {_length(_example(node)): place for place, node in arguments.items() if place not in tensors}
        self._axes = {n: (place, axis) for place, x in self.inputs.items() for axis, n in enumerate(x.shape)}
        for place, node in arguments.items():
            if place not in tensors and node.users and self._is_free(_length(_example(node))):
                self.inputs[place] = Crossing.of(node)
        self.outputs: list[Crossing] = []
        storages = Counter(map(_storage, set(returned)))
        self.results = [self._result(node, is_shared=storages[_storage(node)] > 1) for node in returned]
        for number in (sympy.sympify(number) for result in self.results for number in result.numbers):
            if not number.free_symbols <= self.symbols.keys():
                raise Unsupported("It returns a number or a view that depends on the values in a tensor.")

    def _is_free(self, length: Length) -> bool:
        return not isinstance(length, int) and length not in self._axes

    def _result(self, node: Node, *, is_shared: bool) -> Result:
        if isinstance(x := _example(node), torch.SymInt | torch.SymBool | int):
            return Result(None, (_length(x),))
        if not isinstance(x, torch.Tensor):
            raise Unsupported(f"It returns a {type(x).__name__}.")
        base = next(other for other in self._graph.graph.nodes if _storage(other) == _storage(node))
        if base.op == "placeholder":
            place = self._arguments.index(base)
        else:
            base = base if is_shared else node
            if (crossing := Crossing.of(base)) not in self.outputs:
                self.outputs.append(crossing)
            place = len(self._arguments) + self.outputs.index(crossing)
        if base is node:
            return Result(place)
        if _example(base).dtype != x.dtype:
            raise Unsupported("It returns a view of another tensor's bytes, with another dtype.")
        offset = _length(x.storage_offset()) - _length(_example(base).storage_offset())
        return Result(place, (offset, *map(_length, x.shape), *map(_length, x.stride())))

    def core(self, floats: Sequence[float]) -> GraphModule:
        """The graph as a function from `inputs` to `outputs`, for these values of the floats."""
        graph = Graph()
        given = {place: graph.placeholder(f"input_{place}") for place in self.inputs}
        values: dict[Node, Any] = {x.node: _permuted(graph, given[place], x.back) for place, x in self.inputs.items()}
        for place, value in zip(self.floats, floats, strict=True):
            values |= dict.fromkeys([self._arguments[place], *self._arguments[place].users], value)
        for node in (node for node in self._arguments if node not in values):
            length = _length(_example(node))
            if node.users and not isinstance(length, int):
                place, axis = self._axes[length]
                length = graph.call_method("size", (given[place], axis))
            values[node] = length
        graph.graph_copy(self._graph.graph, values)
        outputs = tuple(_permuted(graph, values[x.node], x.order) for x in self.outputs)
        graph.output(outputs or graph.call_function(torch.zeros, (1,)))  # ONNX needs one, even beside mere views
        return GraphModule(self._graph, graph)


def evaluated(results: Sequence[Result], symbols: Mapping[Length, int]) -> list[Result]:
    """The results with plain numbers."""

    def number(length: Any) -> int:
        value = sympy.sympify(length).xreplace(symbols)
        return bool(value) if isinstance(value, sympy.logic.boolalg.Boolean) else operator.index(value)

    return [Result(result.base, tuple(map(number, result.numbers))) for result in results]


def _require_inference(graph: GraphModule, example_inputs: Sequence[Any], returned: Sequence[Any]) -> None:
    results = [_example(node) for node in returned]
    if any(isinstance(x, torch.Tensor) and x.requires_grad and x.grad_fn for x in results):
        raise Unsupported("It needs gradients. For inference, call it under torch.no_grad() or torch.inference_mode().")
    if torch.is_autocast_enabled("cpu"):
        raise Unsupported('It runs under torch.autocast. Use options={"freeze": True, "precision": "bf16"} instead.')
    switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if switches and switches[-1].args[0] != torch.is_grad_enabled():
        raise Unsupported("It turns gradients on or off for the code after it.")
    for x in example_inputs:
        if not isinstance(x, torch.SymInt | int) and type(x) not in (torch.Tensor, torch.nn.Parameter):
            raise Unsupported(f"It takes a {type(x).__name__}.")
    for x in (*example_inputs, *results):
        if isinstance(x, torch.Tensor) and not (x.is_cpu and x.layout == torch.strided and not x.is_complex()):
            raise Unsupported(f"It has a tensor of {x.dtype} and {x.layout} on {x.device}, which cannot be shared.")


def _is_float(node: Node) -> bool:
    x = _example(node)
    is_wrapped = isinstance(x, torch.Tensor) and x.dtype == torch.float64 and not x.ndim
    return is_wrapped and all(user.target == "item" for user in node.users)


def _is_weight(x: torch.Tensor) -> bool:
    """Dynamo marks the parameters and the buffers of the modules that it traces."""
    return isinstance(x, torch.nn.Parameter) or torch._dynamo.utils.get_static_address_type(x) is not None


def _permuted(graph: Graph, node: Node, order: Order) -> Node:
    return graph.call_method("permute", (node, order)) if order else node


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _storage(node: Any) -> int | None:
    """Equal for tensors that share their memory."""
    is_dense = isinstance(x := _example(node), torch.Tensor) and x.layout == torch.strided
    return StorageWeakRef(x.untyped_storage()).cdata if is_dense else None


def _length(n: Any) -> Length:
    if isinstance(n, int):
        return n
    return int(n.node.expr) if n.node.expr.is_Integer else n.node.expr


def _hint(n: Any) -> int:
    """A length's value in the call that was traced, read without making it a condition of the graph."""
    return n if isinstance(n, int) else 2 if n.node.hint is None else int(n.node.hint)
