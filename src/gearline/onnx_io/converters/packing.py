"""Codes of a few bits, packed into words."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import U8, U32, U64, DType
from gearline.onnx_io.converters.operands import merge_axes, one_length, resized_axis, split_axis
from gearline.onnx_io.registry import Context, converts


def _digits(b: Context, x: Value, radix: int, count: int) -> Value:
    """Each number of the last axis as `count` digits, the lowest first."""
    if count == 1:
        return x
    if radix.bit_count() == 1 and count > 2 and count % 2 == 0:
        # By halves, because constants fold only while each step at most doubles them.
        return _digits(b, _digits(b, x, radix ** (count // 2), 2), radix, count // 2)
    x = b.unsqueeze(x, -1)
    if radix.bit_count() == 1:
        shifts = b.constant([i * (radix.bit_length() - 1) for i in range(count)], x.dtype)
        return merge_axes(b, b.map("and", b.map("shift_right", x, shifts), radix - 1), -2)
    return merge_axes(b, b.map("fmod", b.div(x, b.constant([radix**i for i in range(count)], x.dtype)), radix), -2)


def _numbers(b: Context, x: Value, radix: int, count: int, total: Dim, dtype: DType) -> Value:
    """Undoes `_digits`, for `total` numbers. Digits beyond them are dropped, and missing ones are 0."""
    x = b.cast(resized_axis(b, x, -1, total * count), dtype)
    if count == 1:
        return x
    places = b.constant([radix**i for i in range(count)], dtype)
    return b.reduce("add", b.mul(split_axis(b, x, -1, total, count), places), [-1], keep=False)


def _regrouped(b: Context, x: Value, old: int, new: int, total: Dim) -> Value:
    """A stream of bits in fields of `old` bits, as `total` fields of `new` bits."""
    unit = math.gcd(old, new)
    dtype = U8 if new <= 8 else U32 if new <= 32 else U64
    return _numbers(b, _digits(b, x, 1 << unit, old // unit), 1 << unit, new // unit, total, dtype)


def unpack_bits(b: Context, words: Value, bits: int, count: Dim) -> Value:
    """The first `count` codes along the last axis, the lowest bits of a word first."""
    return _regrouped(b, words, 8 * words.dtype.itemsize, bits, count)


@dataclass(frozen=True)
class _Coding:
    """`group` codes are the digits of one number, which takes `width` bits."""

    radix: int
    group: int

    @property
    def width(self) -> int:
        return int(self.radix**self.group - 1).bit_length()

    def words(self, count: Dim, storage: DType) -> Dim:
        if storage not in (U8, U32):
            raise ShapeError(f"packed words must be uint8 or uint32, but are {storage.name}")
        return dims.ceildiv(dims.ceildiv(count, self.group) * self.width, 8 * storage.itemsize)


def _coding(bits: int | None = None, radix: int | None = None, group_size: int | None = None) -> _Coding:
    if bits is not None and radix is None and group_size is None:
        if not 1 <= bits <= 8:
            raise ShapeError(f"bits must be from 1 to 8, but is {bits}")
        return _Coding(1 << bits, 1)
    if bits is not None or radix is None or group_size is None:
        raise ShapeError("either bits must be given, or both radix and group_size")
    if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 1 << 63):
        raise ShapeError(
            f"radix must be from 2 to 256 and a group must fit int64, but they are {radix} and {group_size}"
        )
    return _Coding(radix, group_size)


@converts("Pack")
def pack(b: Context, x: Value, *, axis: int = -1, output_type: int = 2, **attributes: int) -> Value:
    coding, storage, codes = _coding(**attributes), b.dtype(output_type), b.move_axis(x, axis, -1)
    count = codes.shape[-1]
    groups = dims.ceildiv(count, coding.group)
    numbers = _numbers(b, codes, coding.radix, coding.group, groups, U8 if coding.width <= 8 else U64)
    return b.move_axis(
        _regrouped(b, numbers, coding.width, 8 * storage.itemsize, coding.words(count, storage)), -1, axis
    )


@converts("Unpack")
def unpack(b: Context, x: Value, count: Value, *, axis: int = -1, **attributes: int) -> Value:
    coding, words, length = _coding(**attributes), b.move_axis(x, axis, -1), one_length(b, "count", count)
    b.same(words.shape[-1], coding.words(length, x.dtype), "the number of words and the number that count needs")
    numbers = unpack_bits(b, words, coding.width, dims.ceildiv(length, coding.group))
    codes = b.slice(_digits(b, numbers, coding.radix, coding.group), -1, 0, length)
    return b.move_axis(b.cast(codes, U8), -1, axis)
