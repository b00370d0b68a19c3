"""Sequences and optionals in machine code. Those whose contents are known at import leave no trace in the graph.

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
from gearline.graph.dtypes import BOOL, I64, DType
from gearline.onnx_io import packed_sequences
from gearline.onnx_io.boundary import OnnxTypes, element_type, opaque, tensor_proto
from gearline.onnx_io.packed_sequences import Lengths, Packed
from gearline.onnx_io.registry import Context, Converter, NotNative

_MOST_PARTS = 1024  # each part of a split is a node, so more than this would cost more to compile than they save

# The operator by which stored ONNX makes a sequence of the two tensors of a packed one.
UNPACK = "gearline.sequences", "Unpack"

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

    @property
    def item_dtype(self) -> DType:
        dtype = element_type(self.onnx_type.sequence_type.elem_type)
        assert dtype is not None
        return dtype

    def builder(self, name: str, item_names: Sequence[str]) -> onnx.NodeProto:
        """The ONNX node that makes it."""
        type_ = self.onnx_type
        if type_.HasField("optional_type"):
            return helper.make_node("Optional", item_names, [name], type=type_.optional_type.elem_type)
        if self.items:
            return helper.make_node("SequenceConstruct", item_names, [name])
        return helper.make_node("SequenceEmpty", [], [name], dtype=type_.sequence_type.elem_type.tensor_type.elem_type)


@dataclass(eq=False, repr=False, slots=True)
class PackedSequence(Container):
    """A sequence whose length only a run knows. Its `items` are the data and the table of a `Packed`."""

    lengths: Lengths = ()

    def builder(self, name: str, item_names: Sequence[str]) -> onnx.NodeProto:
        return helper.make_node(UNPACK[1], item_names, [name], domain=UNPACK[0])


def container_converter(key: tuple[str, str]) -> Converter | None:
    return _unpack if key == UNPACK else None if key[0] else CONTAINER_CONVERTERS.get(key[1])


def leaves(x: Value) -> list[Value]:
    """The values in the graph that stand for `x`."""
    return [leaf for item in x.items for leaf in leaves(item)] if isinstance(x, Container) else [x]


def known_sequence(items: Sequence[Value], dtype: DType) -> Container:
    if any(x.opaque for x in items):
        raise NotNative("the items of the sequence are not plain tensors")
    if wrong := [x for x in items if x.dtype != dtype]:
        raise ShapeError(f"a sequence of {dtype.name} cannot hold {wrong[0].type}")
    return Container(opaque(helper.make_sequence_type_proto(tensor_proto(dtype, None))), items=tuple(items))


def packed_sequence(packed: Packed) -> Container:
    type_ = helper.make_sequence_type_proto(tensor_proto(packed.data.dtype, [None] * len(packed.lengths)))
    return PackedSequence(opaque(type_), items=(packed.data, packed.table), lengths=packed.lengths)


def as_packed(b: Context, sequence: Container) -> Packed:
    """A known sequence must have an item."""
    if isinstance(sequence, PackedSequence):
        return Packed(sequence.items[0], sequence.items[1], sequence.lengths)
    return packed_sequences.pack(b, sequence.items)


def _unpack(b: Context, data: Value, table: Value) -> Value:
    return packed_sequence(Packed(data, table, (None,) * (dims.static(table.shape[1]) - 1)))


def _held(sequence: Value) -> Container:
    if not isinstance(sequence, Container):
        raise NotNative("only Python can hold the sequence")
    return sequence


def _count(sequence: Container) -> Dim:
    return sequence.items[1].shape[0] if isinstance(sequence, PackedSequence) else len(sequence.items)


def _position(b: Context, position: Value | Dim, length: Dim, last: Dim) -> Dim:
    given = b.dims(b.scalar(position))[0] if isinstance(position, Value) else position
    test = dims.minimum(given + length, last - given)
    b.require(test, "position ", given, " is out of range for a sequence of length ", length)
    if dims.at_most(last, -1):
        raise ShapeError("the sequence is empty")
    return dims.select(given, given, given + length)


def _spliced(b: Context, sequence: Container, first: Dim, removed: int, item: Value | None) -> Value:
    new = known_sequence([] if item is None else [item], sequence.item_dtype)
    if not sequence.items:
        return new
    if isinstance(first, int) and not isinstance(sequence, PackedSequence):
        items = [*sequence.items[:first], *new.items, *sequence.items[first + removed :]]
        return known_sequence(items, sequence.item_dtype)
    packed = as_packed(b, sequence)
    if item is not None and first == packed.count:
        return packed_sequence(packed_sequences.append(b, packed, item))
    return packed_sequence(packed_sequences.spliced(b, packed, first, removed, item))


@_converts("Identity")
def identity(b: Context, x: Value) -> Value:
    return x


@_converts("SequenceEmpty")
def sequence_empty(b: Context, *, dtype: int = TensorProto.FLOAT) -> Value:
    return known_sequence([], b.dtype(dtype))


@_converts("SequenceConstruct")
def sequence_construct(b: Context, *items: Value) -> Value:
    if items[0].opaque:
        raise NotNative("the items of the sequence are not plain tensors")
    return known_sequence(items, items[0].dtype)


@_converts("SequenceLength")
def sequence_length(b: Context, sequence: Value) -> Value:
    return b.sizes(_count(_held(sequence)))


@_converts("SequenceAt")
def sequence_at(b: Context, sequence: Value, position: Value) -> Value:
    held = _held(sequence)
    place = _position(b, position, _count(held), _count(held) - 1)
    if not isinstance(held, PackedSequence) and (isinstance(place, int) or len({x.rank for x in held.items}) > 1):
        return held.items[place if isinstance(place, int) else b.ints(position)[0]]
    return packed_sequences.item_at(b, as_packed(b, held), place)


@_converts("SequenceInsert")
def sequence_insert(b: Context, sequence: Value, item: Value, position: Value | None = None) -> Value:
    count = _count(held := _held(sequence))
    return _spliced(b, held, count if position is None else _position(b, position, count, count), 0, item)


@_converts("SequenceErase")
def sequence_erase(b: Context, sequence: Value, position: Value | None = None) -> Value:
    count = _count(held := _held(sequence))
    return _spliced(b, held, _position(b, -1 if position is None else position, count, count - 1), 1, None)


@_converts("ConcatFromSequence")
def concat_from_sequence(b: Context, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(held := _held(sequence), PackedSequence):
        return packed_sequences.concatenated(b, as_packed(b, held), axis, new_axis=bool(new_axis))
    if not held.items:
        raise ShapeError("the sequence is empty")
    return b.concat([b.unsqueeze(x, axis) for x in held.items] if new_axis else held.items, axis)


@_converts("SplitToSequence")
def split_to_sequence(b: Context, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    if x.opaque or (split is not None and split.opaque):
        raise NotNative(f"it splits a {x.type}")
    whole, keep = x.shape[axis := b.axis(axis, x.rank)], bool(keepdims) or split is not None
    lengths: list[Dim]
    if split is not None and split.rank:
        if split.rank > 1 or not isinstance(split.size, int) or split.size > _MOST_PARTS:
            return packed_sequence(packed_sequences.split(b, x, axis, split))
        lengths = [b.length(length, "a part's length") for length in b.lengths(split)]
    else:
        step = 1 if split is None else b.dims(split)[0]
        b.require(step - 1, "split must be positive, but is ", step)
        if not isinstance(whole, int) or not isinstance(step, int) or whole > step * _MOST_PARTS:
            if step == 1:
                return packed_sequence(packed_sequences.slices(b, x, axis, keep=keep))
            step = dims.maximum(step, 1)
            left = b.sub(b.value(whole, I64), b.mul(b.iota(dims.ceildiv(whole, step)), step))
            return packed_sequence(packed_sequences.split(b, x, axis, b.map("min", left, step)))
        lengths = [min(step, whole - start) for start in range(0, whole, step)]
    parts = b.split(x, axis, lengths)
    return known_sequence(parts if keep else [b.squeeze(part, axis) for part in parts], x.dtype)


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
