"""Exports, compiles and runs the core of one of Dynamo's graphs.

Dynamo uses one graph for all modules of a class that have equal shapes, and passes their weights as arguments. So the
core is exported once, with its weights as inputs. Each set of weights then gets a model that has them packed, if they
are frozen, and else views of them for the one model that all sets share.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gearline.api.create import compile
from gearline.api.model import Model
from gearline.dynamo.boundary import Boundary, Crossing, Result, evaluated
from gearline.errors import InvalidModel, Unsupported
from gearline.onnx_io.order import needed_nodes, walk
from gearline.onnx_io.source import Source
from gearline.pytorch.exporting import export_module, with_weights
from gearline.runtime.arrays import Array
from gearline.runtime.dlpack import from_dlpack, to_dlpack

_MOST_VARIANTS = 8
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_compiling = threading.RLock()  # PyTorch's exporter changes global state


@dataclass
class _Bound:
    """A model, and the feeds that stand for one set of weights, which it reads at these addresses."""

    model: Model
    feeds: dict[str, Array]
    addresses: list[int]
    watches: list[weakref.ref[torch.Tensor]]


@dataclass
class _Variant:
    """An export. It holds for one value of each float, and for the lengths that the exporter has had to fix."""

    source: Source
    floats: list[float]
    fixed: dict[tuple[int, int], int]  # by an argument's position and axis
    shared_model: Model | None = None
    bound: dict[tuple[int, ...], _Bound] = field(default_factory=dict)  # by the weights' identities


class CompiledGraph:
    def __init__(self, boundary: Boundary, options: Mapping[str, Any]) -> None:
        self._boundary, self._options = boundary, dict(options)
        self._is_frozen = self._options.pop("freeze", False)
        self._fed = [(place, x) for place, x in boundary.inputs.items() if place not in boundary.weights]
        self._variants: list[_Variant] = []
        self._results = functools.lru_cache(256)(
            lambda *values: evaluated(boundary.results, dict(zip(boundary.symbols, values, strict=True)))
        )

    def run(self, args: Sequence[Any]) -> list[Any]:
        """Raises `Unsupported` if the graph cannot be compiled, and `InvalidInput` if the arguments do not fit it."""
        boundary = self._boundary
        bound = self._bound(self._variant(args), args)
        feeds = bound.feeds | {_name(place): _shared(args[place], x) for place, x in self._fed}
        tensors = [*args, *map(_tensor, bound.model.run(feeds).values(), boundary.outputs)]
        return [_result(result, tensors) for result in self._results(*[args[p] for p in boundary.symbols.values()])]

    def _variant(self, args: Sequence[Any]) -> _Variant:
        floats = [args[place].item() for place in self._boundary.floats]
        for variant in self._variants:
            if variant.floats == floats and all(self._length(args, *at) == n for at, n in variant.fixed.items()):
                return variant
        if len(self._variants) >= _MOST_VARIANTS:
            raise Unsupported(f"It has been compiled for {_MOST_VARIANTS} values of a float or a length already.")
        with _compiling, torch.inference_mode(False), torch.no_grad():
            self._variants.append(variant := self._exported(args, floats))
        return variant

    def _length(self, args: Sequence[Any], place: int, axis: int) -> int:
        order = self._boundary.inputs[place].order
        return int(args[place].shape[order[axis] if order else axis])

    def _exported(self, args: Sequence[Any], floats: list[float]) -> _Variant:
        inputs, auto = self._boundary.inputs, torch.export.Dim.AUTO
        examples = [args[place].permute(x.order) if x.order else args[place] for place, x in inputs.items()]
        varying = {p: [axis for axis, n in enumerate(x.shape) if not isinstance(n, int)] for p, x in inputs.items()}
        shapes = [dict.fromkeys(varying[place], auto) if x.dtype else auto for place, x in inputs.items()]
        core = self._boundary.core(floats)
        exported = export_module(core, examples, shapes, subject="It")
        if exported.program.graph_signature.user_inputs_to_mutate:
            raise Unsupported("It writes to one of its inputs, parameters or buffers.")
        graph, fixed = exported.source.model.graph, {}
        given = {value.name for value in (*graph.input, *graph.initializer)}
        needed = needed_nodes(graph.node, [value.name for value in graph.output], given)
        if any(node.op_type.startswith(_RANDOM) for node in walk(needed)):
            raise Unsupported("It draws random numbers, which must follow PyTorch's seed. Is the module in eval mode?")
        if len(graph.input) != len(inputs):
            raise Unsupported("It takes an integer that the exporter makes a constant.")
        for (place, x), value in zip(inputs.items(), graph.input, strict=True):
            for axis in varying[place]:
                if (dim := value.type.tensor_type.shape.dim[axis]).HasField("dim_value"):
                    fixed[place, axis] = dim.dim_value
                else:
                    dim.dim_param = str(x.shape[axis])  # Dynamo guards that lengths with one symbol are equal
        return _Variant(exported.source, floats, fixed)

    def _bound(self, variant: _Variant, args: Sequence[Any]) -> _Bound:
        boundary = self._boundary
        weights = [args[place] for place in boundary.weights]
        key, addresses = tuple(map(id, weights)), [] if self._is_frozen else [x.data_ptr() for x in weights]
        if (bound := variant.bound.get(key)) and bound.addresses == addresses:
            return bound
        feeds = {_name(place): _shared(args[place], boundary.inputs[place]) for place in boundary.weights}
        with _compiling:
            if self._is_frozen:
                model, feeds = self._compiled(with_weights(variant.source, feeds)), {}
            else:
                model = variant.shared_model = variant.shared_model or self._compiled(variant.source)
        watches = [weakref.ref(x, lambda _: variant.bound.pop(key, None)) for x in weights]
        bound = variant.bound[key] = _Bound(model, feeds, addresses, watches)
        return bound

    def _compiled(self, source: Source) -> Model:
        try:
            model = compile(source, **self._options)
        except InvalidModel as error:
            raise Unsupported(f"PyTorch exports it as ONNX that is not valid: {error}") from error
        for output, x in zip(model.outputs, self._boundary.outputs, strict=False):
            if f"torch.{output.dtype}" != str(x.dtype):
                raise Unsupported(f"PyTorch exports a result of {x.dtype} as {output.dtype}.")
        return model


def _name(place: int) -> str:
    return f"input_{place}"


def _shared(value: Any, crossing: Crossing) -> Any:
    if crossing.dtype is None:
        return value
    return from_dlpack(value.detach().permute(crossing.order) if crossing.order else value.detach())


def _tensor(array: Array, crossing: Crossing) -> torch.Tensor:
    tensor = torch.from_dlpack(to_dlpack(array))
    return tensor.permute(crossing.back) if crossing.order else tensor


def _result(result: Result, tensors: Sequence[Any]) -> Any:
    if result.base is None:
        return result.numbers[0]
    if not result.numbers:
        return tensors[result.base]
    base, (offset, *lengths) = tensors[result.base], result.numbers
    return base.as_strided(lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :], base.storage_offset() + offset)
