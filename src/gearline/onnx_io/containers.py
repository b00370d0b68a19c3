"""Sequences and optionals whose contents are known at import. They leave no trace in the graph.

Each function here raises `NotNative` for a container that only a run can look into.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx
from onnx import TensorProto, helper

from gearline.graph import dims
from gearline.graph.core import Opaque, ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, DType
from gearline.onnx_io.boundary import OnnxTypes, opaque, tensor_proto
from gearline.onnx_io.registry import Context, Converter, NotNative

_MOST_PARTS = 1024  # each part of a split is a node, so more than this would cost more to compile than they save

# Unlike the converters in the registry, these are given opaque inputs too.
CONTAINER_CONVERTERS: dict[str, Converter] = {}


def _converts(op_type: str) -> Callable[[Converter], Converter]:
    return lambda converter: CONTAINER_CONVERTERS.setdefault(op_type, converter)


@dataclass(eq=False, repr=False, slots=True)
class Container(Value):
    """A sequence of `items`, or an optional with one item or none."""

    items: tuple[Value, ...] = ()

    @property
    def onnx_type(self) -> onnx.TypeProto:
        return OnnxTypes().of(self)

    def builder(self, name: str, item_names: Sequence[str]) -> onnx.NodeProto:
        """The ONNX node that makes it."""
        type_ = self.onnx_type
        if type_.HasField("optional_type"):
            return helper.make_node("Optional", item_names, [name], type=type_.optional_type.elem_type)
        if self.items:
            return helper.make_node("SequenceConstruct", item_names, [name])
        return helper.make_node("SequenceEmpty", [], [name], dtype=type_.sequence_type.elem_type.tensor_type.elem_type)


def leaves(x: Value) -> list[Value]:
    """The values in the graph that stand for `x`."""
    return [leaf for item in x.items for leaf in leaves(item)] if isinstance(x, Container) else [x]


def _sequence(items: Sequence[Value], dtype: DType) -> Container:
    if any(x.opaque for x in items):
        raise NotNative("the items of the sequence are not plain tensors")
    if wrong := [x for x in items if x.dtype != dtype]:
        raise ShapeError(f"a sequence of {dtype.name} cannot hold {wrong[0].type}")
    return Container(opaque(helper.make_sequence_type_proto(tensor_proto(dtype, None))), items=tuple(items))


def _contents(b: Context, sequence: Value) -> tuple[list[Value], DType]:
    if not isinstance(sequence, Container):
        raise NotNative("the sequence's length is known only at run time")
    return list(sequence.items), b.dtype(sequence.onnx_type.sequence_type.elem_type.tensor_type.elem_type)


def _position(b: Context, position: Value, length: int, last: int) -> int:
    (given,) = b.ints(b.scalar(position))
    if not -length <= given <= last:
        raise ShapeError(f"position {given} is out of range for a sequence of length {length}")
    return given + length if given < 0 else given


@_converts("Identity")
def identity(b: Context, x: Value) -> Value:
    return x


@_converts("SequenceEmpty")
def sequence_empty(b: Context, *, dtype: int = TensorProto.FLOAT) -> Value:
    return _sequence([], b.dtype(dtype))


@_converts("SequenceConstruct")
def sequence_construct(b: Context, *items: Value) -> Value:
    if items[0].opaque:
        raise NotNative("the items of the sequence are not plain tensors")
    return _sequence(items, items[0].dtype)


@_converts("SequenceLength")
def sequence_length(b: Context, sequence: Value) -> Value:
    return b.sizes(len(_contents(b, sequence)[0]))


@_converts("SequenceAt")
def sequence_at(b: Context, sequence: Value, position: Value) -> Value:
    items, _ = _contents(b, sequence)
    if position.data is None and len({x.type for x in items}) == 1:
        return b.gather(b.concat([b.unsqueeze(x, 0) for x in items], 0), b.scalar(position), 0)
    return items[_position(b, position, len(items), len(items) - 1)]


@_converts("SequenceInsert")
def sequence_insert(b: Context, sequence: Value, item: Value, position: Value | None = None) -> Value:
    items, dtype = _contents(b, sequence)
    items.insert(len(items) if position is None else _position(b, position, len(items), len(items)), item)
    return _sequence(items, dtype)


@_converts("SequenceErase")
def sequence_erase(b: Context, sequence: Value, position: Value | None = None) -> Value:
    items, dtype = _contents(b, sequence)
    del items[_position(b, b.sizes(-1) if position is None else position, len(items), len(items) - 1)]
    return _sequence(items, dtype)


@_converts("ConcatFromSequence")
def concat_from_sequence(b: Context, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    items, _ = _contents(b, sequence)
    if not items:
        raise ShapeError("the sequence is empty")
    return b.concat([b.unsqueeze(x, axis) for x in items] if new_axis else items, axis)


@_converts("SplitToSequence")
def split_to_sequence(b: Context, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    if x.opaque:
        raise NotNative(f"it splits a {x.type}")
    whole = x.shape[b.axis(axis, x.rank)]
    lengths: list[Dim]
    if split is not None and split.rank:
        if split.rank > 1:
            raise ShapeError(f"split must be a scalar or a vector, but is {split.type}")
        lengths = [b.length(length, "a part's length") for length in b.lengths(split)]
    elif not isinstance(whole, int):
        raise NotNative(f"the number of parts depends on {whole}")
    else:
        (step,) = [1] if split is None else b.ints(split)
        if step < 1:
            raise ShapeError(f"split must be positive, but is {step}")
        if whole > step * _MOST_PARTS:
            raise NotNative(f"it has more than {_MOST_PARTS} parts")
        lengths = [dims.minimum(step, whole - start) for start in range(0, whole, step)]
    parts = b.split(x, axis, lengths)
    return _sequence(parts if keepdims or split is not None else [b.squeeze(part, axis) for part in parts], x.dtype)


@_converts("Optional")
def optional(b: Context, x: Value | None = None, *, type: onnx.TypeProto | None = None) -> Value:
    if x is not None:
        return Container(opaque(helper.make_optional_type_proto(OnnxTypes().of(x))), items=(x,))
    if type is None:
        raise ShapeError("without an input, the attribute 'type' is required")
    return Container(opaque(helper.make_optional_type_proto(type)))


def _unwrapped(x: Value | None) -> Value | None:
    """Since opset 18, a plain tensor or sequence counts as an optional that holds it."""
    if x is None or not isinstance(x.type, Opaque) or not x.type.text.startswith("optional"):
        return x
    if not isinstance(x, Container):
        raise NotNative("whether the optional holds a value is known only at run time")
    return x.items[0] if x.items else None


@_converts("OptionalHasElement")
def optional_has_element(b: Context, x: Value | None = None) -> Value:
    return b.constant(_unwrapped(x) is not None, BOOL)


@_converts("OptionalGetElement")
def optional_get_element(b: Context, x: Value) -> Value:
    if (item := _unwrapped(x)) is None:
        raise ShapeError("the optional is empty")
    return item
