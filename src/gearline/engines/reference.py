"""Runs the nodes that have no native form, most of them with `onnx.reference`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gearline.engines.specialise import Compiler, Function, Specialiser
from gearline.errors import Error, InvalidInput, Unsupported
from gearline.onnx_io.boundary import declared_shape, element_type
from gearline.onnx_io.constants import attributes
from gearline.onnx_io.custom import HOST_OPERATORS, as_results
from gearline.onnx_io.fallback import without_shapes
from gearline.onnx_io.functions import opsets_of
from gearline.onnx_io.order import domain_of, node_name, reads
from gearline.onnx_io.source import Source, read_model
from gearline.program.deadline import time_left

_Step = Callable[[Mapping[str, Any]], Sequence[Any]]  # from the values so far, by name, to a node's outputs


def _element(x: Any) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x


# An optional is its element or None. `onnx.reference` wraps it in a list in some operators but not in others.
_OWN: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Optional": lambda *given: given[0] if given else None,
    "OptionalGetElement": _element,
    "OptionalHasElement": lambda *given: np.array(any(x is not None for x in given)),
}


def evaluator(model: onnx.ModelProto, compiler: Compiler) -> Function:
    """`compiler` is for the bodies of loops, which are models of their own."""
    source, graph = read_model(model), model.graph
    constants = {"": None} | {tensor.name: source.array(tensor) for tensor in graph.initializer}
    steps = [(node, _step(source, node, compiler)) for node in graph.node]
    inputs, outputs = ([value.name for value in values] for values in (graph.input, graph.output))

    def run(arguments: list[Any]) -> list[Any]:
        values = constants | dict(zip(inputs, arguments, strict=True))
        for node, step in steps:
            try:
                with np.errstate(all="ignore"):
                    results = list(step(values))
                if len(results) < len(node.output) and any(node.output[len(results) :]):
                    raise ValueError(f"it gave {len(results)} results for {len(node.output)} outputs")
            except (Error, MemoryError):
                raise
            except Exception as error:
                shown = ", ".join(_describe(values[name]) for name in node.input)
                kind = Unsupported if isinstance(error, NotImplementedError | ImportError) else InvalidInput
                raise kind(f"Node {node_name(node)!r} ({node.op_type}) failed on ({shown}): {error!r}") from error
            values.update((name, _normal(x)) for name, x in zip(node.output, results, strict=False) if name)
        return [values[name] for name in outputs]

    return run


def _step(source: Source, node: onnx.NodeProto, compiler: Compiler) -> _Step:
    key, names = (domain_of(node), node.op_type), list(node.input)
    if key in HOST_OPERATORS:
        function = functools.partial(HOST_OPERATORS[key].function, **attributes(source, node))
        return lambda values: as_results(function(*(values[name] for name in names)))
    if key == ("", "Loop"):
        return _Loop(source.model, node, compiler)
    if key[0] == "" and node.op_type in _OWN:
        return lambda values: [_OWN[node.op_type](*(values[name] for name in names))]
    if key == ("ai.onnx.ml", "ZipMap"):  # which `onnx.reference` lacks, though most exported classifiers end in it
        (labels,) = attributes(source, node).values()
        return lambda values: [
            [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(values[names[0]]).tolist()]
        ]

    @functools.cache
    def reference() -> Any:
        from onnx.reference import ReferenceEvaluator  # slow to import

        inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in each] for each in (read, written))
        return ReferenceEvaluator(helper.make_graph([node], "node", inputs, outputs), opsets=opsets_of(source.model))

    def run(values: Mapping[str, Any]) -> list[Any]:
        results = dict(zip(written, reference().run(None, {name: values[name] for name in read}), strict=True))
        return [results.get(name) for name in node.output]

    read, written = reads(node), [name for name in node.output if name]
    return run


class _Loop:
    """A loop that machine code cannot drive, such as one that builds a sequence. Its body is still compiled."""

    def __init__(self, model: onnx.ModelProto, node: onnx.NodeProto, compiler: Compiler) -> None:
        (body,) = (attribute.g for attribute in node.attribute if attribute.name == "body")
        self._node, self._body = node, body
        self._captured = reads(helper.make_node("Loop", [], [], body=body))
        inner = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, graph=body)
        around = {value.name: value.type for value in model.graph.input}
        for declared, name in zip(inner.graph.input, [*node.input, "", ""], strict=False):
            given = declared.type if declared.type.ByteSize() else around.get(name, declared.type)
            declared.type.CopyFrom(without_shapes(given))
        inner.graph.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name in self._captured)
        self._captured = [name for name in self._captured if all(t.name != name for t in inner.graph.initializer)]
        inner.graph.input.extend(onnx.ValueInfoProto(name=name, type=around.get(name)) for name in self._captured)
        self._round = Specialiser(inner, (), compiler)

    def __call__(self, values: Mapping[str, Any]) -> list[Any]:
        most, condition, *carried = (values[name] for name in [*self._node.input, "", ""][: len(self._body.input)])
        captured, count, rounds = [values[name] for name in self._captured], len(carried), []
        shapes = [(1,) * len(declared_shape(declared.type) or ()) for declared in self._body.input[:2]]
        again = condition
        for index in itertools.count() if most is None else range(most.item()):
            if condition is not None and not again.item():
                break
            time_left()
            counters = np.full(shapes[0], index, np.int64), np.full(shapes[1], True)
            again, *results = self._round([*counters, *carried, *captured])
            carried = results[:count]
            if results[count:]:
                rounds.append(results[count:])
        stacked = [np.stack(parts) for parts in zip(*rounds, strict=True)]
        return [*carried, *(stacked or map(_no_rounds, self._body.output[1 + count :]))]


def _no_rounds(declared: onnx.ValueInfoProto) -> Any:
    lengths = [n if isinstance(n, int) else 0 for n in declared_shape(declared.type) or ()]
    return np.zeros((0, *lengths), element_type(declared.type) or np.float32)


def _normal(x: Any) -> Any:
    """Tensors are arrays, never NumPy's scalars, and strings are Python's."""
    if isinstance(x, list | tuple):
        return [_normal(item) for item in x]
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x, object if x.dtype.kind in "US" else None)
    return x


def _describe(x: Any) -> str:
    if isinstance(x, np.ndarray):
        return f"{x.tolist()}" if x.size == 1 else f"{x.dtype.name}{list(x.shape)}"
    return f"a sequence of {len(x)}" if isinstance(x, list) else "nothing" if x is None else type(x).__name__
