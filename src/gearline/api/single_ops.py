"""Single operators: makes a model of one node that takes any lengths, and keeps the models that `op` has compiled."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gearline.api.create import compile
from gearline.api.model import Model
from gearline.errors import InvalidInput, InvalidModel, InvalidOption
from gearline.graph.dtypes import Array
from gearline.onnx_io.boundary import tensor_proto
from gearline.onnx_io.importer import ImportOptions, Survey, survey
from gearline.onnx_io.schemas import NEWEST_OPSETS
from gearline.onnx_io.source import read_model
from gearline.system.fork import after_fork

_MOST_MODELS, _MOST_CONSTANT_BYTES = 256, 1 << 30
_SAMPLE = 64  # elements of a constant that its hash covers

# The place of each convolution's filters. Their shape chooses the kernel, and general code is ten times slower.
_FILTERS = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "DeformConv": 1, "FusedConv": 1, "QLinearConv": 3}


@dataclass(frozen=True)
class Fixed:
    """The inputs whose lengths, and those whose very values, a node is compiled for."""

    shapes: frozenset[str] = frozenset()
    values: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Call:
    """A node, and an array for each of its inputs."""

    node: onnx.NodeProto
    opset: int
    arrays: Mapping[str, Array]

    @classmethod
    def of(cls, node: onnx.NodeProto, inputs: list[Any], opset: int) -> Call:
        names = [name for name in node.input if name]
        if len(names) != len(inputs):
            raise InvalidInput(f"The node has the inputs {names}, but {len(inputs)} values were given.")
        arrays = {}
        for name, x in zip(names, inputs, strict=True):
            try:
                array = np.asarray(x)
                dtype = np.dtype(object) if array.dtype.kind in "US" else array.dtype
                arrays[name] = array.astype(dtype if dtype.isnative else dtype.newbyteorder(), copy=False)
                helper.np_dtype_to_tensor_dtype(arrays[name].dtype)
            except (KeyError, TypeError, ValueError) as error:
                message = f"{name!r} of {node.op_type} is not a tensor of a type that ONNX has: {error}"
                raise InvalidInput(message, input=name) from None
        return cls(node, opset, arrays)

    def model(self, fixed: Fixed) -> onnx.ModelProto:
        graph = helper.make_graph([self.node], self.node.op_type, [], [])
        for name, x in self.arrays.items():
            if name in fixed.values:
                graph.initializer.append(numpy_helper.from_array(x, name))
            else:
                lengths = x.shape if name in fixed.shapes else [f"{name}[{axis}]" for axis in range(x.ndim)]
                declared = graph.input.add(name=name, type=tensor_proto(x.dtype, lengths))
                if self.node.op_type == "Transpose" and x.ndim:  # for a batch of one row it would get no blocked kernel
                    declared.type.tensor_type.shape.dim[0].denotation = "DATA_FEATURE"
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.node.output if name)
        opsets = {"": NEWEST_OPSETS[""], self.node.domain: self.opset}
        return helper.make_model(graph, opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()])


def general_model(
    call: Call, constants: Collection[str], options: Mapping[str, Any], *, fix_values: bool
) -> tuple[Model, Fixed]:
    """Compiles a node for as many shapes as it can take in machine code, and says what had to be fixed.

    Some operators are compiled for the value of an input, such as their axes. With `fix_values` that becomes a
    constant. Otherwise it stays an input, and the model compiles the node on first use.
    """
    place = _FILTERS.get(call.node.op_type, len(call.node.input))
    least = Fixed(frozenset(call.node.input[place : place + 1]), frozenset(constants))
    exact = replace(least, shapes=frozenset(call.arrays))
    with suppress(InvalidModel, InvalidOption):  # a user's shape rule or kernel may need lengths that are numbers
        fixed, found = _settled(call, least, fix_values)
        if _is_native(found) or not _is_native(_settled(call, exact, fix_values)[1]):
            return compile(call.model(fixed), **options), fixed
    fixed = _settled(call, exact, fix_values)[0]
    return compile(call.model(fixed), **options), fixed


def _settled(call: Call, fixed: Fixed, fix_values: bool) -> tuple[Fixed, Survey]:
    """Fixes what the importer asks for. Before a value it tries its shape, which is all that a Reshape needs."""
    while True:
        found = survey(read_model(call.model(fixed)), ImportOptions())
        shapes, values = ({x.name for x in each} for each in (found.demand.shapes, found.demand.values))
        if more := (shapes | values) - fixed.shapes:
            fixed = replace(fixed, shapes=fixed.shapes | more)
        elif fix_values and (more := values - fixed.values):
            fixed = replace(fixed, values=fixed.values | more)
        else:
            return fixed, found


def _is_native(found: Survey) -> bool:
    return all(node.engine == "native" for node in found.placements.by_name.values())


class _Contents:
    """An array as a key. It is compared in full on each use, since its owner may have written to it."""

    def __init__(self, array: Array, *, copy: bool) -> None:
        flat = np.ascontiguousarray(array).reshape(-1)
        flat = np.frombuffer(repr(flat.tolist()).encode(), np.uint8) if flat.dtype.hasobject else flat
        self.data = flat.tobytes() if copy else flat.view(np.uint8).data
        self._outline = array.shape, len(self.data), flat[:: max(flat.size // _SAMPLE, 1)].tobytes()

    def __hash__(self) -> int:
        return hash(self._outline)

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, _Contents) and self._outline == other._outline):
            return False
        kept, given = (self, other) if isinstance(self.data, bytes) else (other, self)
        return bytes(kept.data).startswith(given.data)  # a memcmp, which copies nothing


class _Entry(NamedTuple):
    key: Hashable  # the one that it is stored under, which is quicker to find than an equal one
    model: Model
    constant_bytes: int


class CompiledOps:
    """The models of the operators that were used last. Threads that race each compile, and one wins."""

    def __init__(self) -> None:
        self._fixed: dict[Hashable, Fixed] = {}  # by a call's form: its node, and its inputs' types and ranks
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self.watch: Callable[[str, Model], None] | None = (
            None  # is shown each call's operator and model, before the run
        )
        self._restart()
        after_fork(self._restart)

    def _restart(self) -> None:
        self._lock = threading.RLock()

    def run(self, call: Call, constants: Collection[str] = ()) -> list[Any]:
        ranks = tuple((x.dtype, x.ndim) for x in call.arrays.values())
        form = call.node.SerializeToString(), call.opset, ranks, frozenset(constants)
        fixed = self._fixed.get(form)
        if fixed is None or (model := self._find(_key(form, call, fixed))) is None:
            model, fixed = general_model(call, constants, {}, fix_values=True)
            self._keep(form, call, fixed, model)
        if watch := self.watch:
            watch(call.node.op_type, model)
        return list(model.run({name: x for name, x in call.arrays.items() if name not in fixed.values}).values())

    def clear(self) -> None:
        with self._lock:
            self._fixed.clear()
            self._entries.clear()

    def _find(self, key: Hashable) -> Model | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(entry.key)
            return entry.model

    def _keep(self, form: Hashable, call: Call, fixed: Fixed, model: Model) -> None:
        key = _key(form, call, fixed, copy=True)
        with self._lock:
            if len(self._fixed) > 16 * _MOST_MODELS:
                self._fixed.clear()
            self._fixed[form] = fixed
            entries = self._entries
            entries.setdefault(key, _Entry(key, model, sum(call.arrays[name].nbytes for name in fixed.values)))
            while len(entries) > _MOST_MODELS or (
                len(entries) > 1 and sum(entry.constant_bytes for entry in entries.values()) > _MOST_CONSTANT_BYTES
            ):
                entries.popitem(last=False)


def _key(form: Hashable, call: Call, fixed: Fixed, *, copy: bool = False) -> Hashable:
    particulars = (
        _Contents(x, copy=copy) if name in fixed.values else x.shape if name in fixed.shapes else None
        for name, x in call.arrays.items()
    )
    return form, *particulars


compiled_ops = CompiledOps()
