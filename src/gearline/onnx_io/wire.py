"""Cuts the weights out of a serialised model, so that protobuf, which copies all that it parses, never sees them.

A message on the wire is a run of fields in any order, each with a number and a self-evident length. That is enough to
walk down to the initializers and leave everything else as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from gearline.system import budget

# A tensor that was cut out is external data at this location, which stands for the serialised model itself.
# To ONNX's checker, a leading "#" means data that is held in memory.
OWN_BYTES = "#model"

# Smaller tensors stay, so that whatever reads the proto directly still finds shapes, axes and scales there.
_LEAST_CUT = 16 << 10

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5

# Packed fields whose bytes are exactly what raw_data would hold, and the element type for which that is so.
_LIKE_RAW = {
    TensorProto.FLOAT_DATA_FIELD_NUMBER: TensorProto.FLOAT,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: TensorProto.DOUBLE,
}


class _Field(NamedTuple):
    number: int
    delimited: bool
    start: int  # of its tag
    payload: int
    end: int


def parse_without_weights(data: memoryview) -> ModelProto:
    """The model, with its large top-level initializers pointing at `OWN_BYTES`. Raises protobuf's DecodeError."""

    def graph(field: _Field) -> bytes:
        initializer = GraphProto.INITIALIZER_FIELD_NUMBER
        return _rewrite(data, field.payload, field.end, initializer, lambda tensor: _cut(data, tensor))

    model, rest = ModelProto(), _rewrite(data, 0, len(data), ModelProto.GRAPH_FIELD_NUMBER, graph)
    budget.require(len(rest))  # out of memory, protobuf would call the file damaged
    model.ParseFromString(rest)
    return model


def as_initializer(header: TensorProto, values: memoryview) -> list[bytes | memoryview]:
    """Bytes that add an initializer when they follow a serialised model, since a message's repeats are merged."""
    start = header.SerializeToString() + _tag(TensorProto.RAW_DATA_FIELD_NUMBER, len(values))
    for number in GraphProto.INITIALIZER_FIELD_NUMBER, ModelProto.GRAPH_FIELD_NUMBER:
        start = _tag(number, len(start) + len(values)) + start
    return [start, values]


def _tag(number: int, length: int) -> bytes:
    """What comes before a delimited field's payload."""
    return _encode(number << 3 | _DELIMITED) + _encode(length)


def _rewrite(data: memoryview, start: int, end: int, number: int, change: Callable[[_Field], bytes]) -> bytes:
    """The message between `start` and `end`, with a new payload in each large field of this number."""
    pieces: list[bytes | memoryview] = []
    copied = start
    for field in _fields(data, start, end):
        if field.number == number and field.end - field.payload >= _LEAST_CUT:
            payload = change(field)
            pieces += data[copied : field.start], _tag(number, len(payload)), payload
            copied = field.end
    pieces.append(data[copied:end])
    budget.require(sum(map(len, pieces)))
    return b"".join(pieces)


def _cut(data: memoryview, tensor: _Field) -> bytes:
    whole = data[tensor.payload : tensor.end]
    values = None
    for field in _fields(data, tensor.payload, tensor.end):
        if field.number == TensorProto.RAW_DATA_FIELD_NUMBER or field.number in _LIKE_RAW:
            if values or not field.delimited:  # the values are not in one piece
                return bytes(whole)
            values = field
    if values is None:
        return bytes(whole)
    rest = TensorProto.FromString(b"".join([data[tensor.payload : values.start], data[values.end : tensor.end]]))
    if rest.data_location == TensorProto.EXTERNAL or _LIKE_RAW.get(values.number, rest.data_type) != rest.data_type:
        return bytes(whole)
    rest.data_location = TensorProto.EXTERNAL
    del rest.external_data[:]
    for key, value in ("location", OWN_BYTES), ("offset", values.payload), ("length", values.end - values.payload):
        rest.external_data.add(key=key, value=str(value))
    return bytes(rest.SerializeToString())


def _fields(data: memoryview, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        tag, payload = _decode(data, start, end)
        number, kind = tag >> 3, tag & 7
        if kind == _DELIMITED:
            length, payload = _decode(data, payload, end)
        elif kind == _VARINT:
            length = _decode(data, payload, end)[1] - payload
        elif kind in (_FIXED32, _FIXED64):
            length = 4 if kind == _FIXED32 else 8
        else:
            raise DecodeError(f"byte {start} does not start a field")
        if number == 0 or payload + length > end:
            raise DecodeError(f"the field at byte {start} is damaged or cut short")
        yield _Field(number, kind == _DELIMITED, start, payload, payload + length)
        start = payload + length


def _decode(data: memoryview, start: int, end: int) -> tuple[int, int]:
    """A variable-length integer, and where it ends."""
    value = 0
    for count, byte in enumerate(data[start : min(start + 10, end)]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError(f"the number at byte {start} is damaged or cut short")


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
