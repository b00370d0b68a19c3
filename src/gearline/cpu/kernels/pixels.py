"""Reads rows of uint8 pixels into vectors, one for each channel.

No processor here gathers bytes. So a row is first copied to scratch memory, where reading past its end does no harm.
Neighbouring pixels are then loaded as whole vectors, and scattered ones as 32-bit words that hold several bytes each.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Stored
from gearline.codegen.values import Pointer, Val, llvm_type
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, I32, U8, DType
from gearline.images import PIXEL_BYTES
from gearline.ops.preprocess import source_size

Pixel: TypeAlias = Sequence[Val]  # the channels, as int32


def copy(k: Builder, destination: Pointer, source: Pointer, count: Dim) -> None:
    size = k.integer(count * source.dtype.itemsize)
    k.call_void("llvm.memcpy.p0.p0.i64", destination, source, size, k.constant(False, BOOL))


class Row:
    """A copy of one image row's columns `left` to `left + width`. It counts columns from `phase` before `left`."""

    def __init__(self, k: Builder, format_: str, x: Stored, image: Dim, left: Dim, width: Dim, skip: Val) -> None:
        self._k, self._format, self._x, self._image = k, format_, x, image
        self._step, self._skip = PIXEL_BYTES[format_], skip.to(I32) * 8
        self.phase = left % 2 if format_ == "NV12" else 0  # a pair of U and V is never split
        self._start, self._count = left - self.phase, width + self.phase
        room = self._step * x.shape[2] + 8 * k.target.lanes
        self._planes = [k.scratch(U8, room) for _ in range(2 if format_ == "NV12" else 1)]

    def fetch(self, y: Dim) -> None:
        k, x = self._k, self._x
        rest = (self._start, 0)[: len(x.shape) - 2]
        copy(k, self._planes[0], x.at((self._image, y, *rest)), self._count * self._step)
        if self._format == "NV12":
            below = source_size("NV12", x.shape)[0] + y // 2
            copy(k, self._planes[1], x.at((self._image, below, *rest)), (self._count + 1) // 2 * 2)

    def neighbours(self, column: Dim) -> Pixel:
        """A vector of pixels from this column on, which for NV12 must be even."""
        k, lanes = self._k, self._k.target.lanes

        def picked(plane: int, count: int, picks: Sequence[int]) -> Val:
            loaded = _unaligned(self._planes[plane] + column * self._step, U8, count)
            return k.shuffle(loaded, loaded, picks)

        if self._step > 1:
            picks = [self._step * lane + byte for lane in range(lanes) for byte in range(4)]
            return self._colours(picked(0, 4 * lanes, picks).view(I32))
        luma = picked(0, lanes, range(lanes)).to(I32)
        if self._format == "GREY":
            return [luma]
        return [luma, *(picked(1, lanes, [lane & ~1 | byte for lane in range(lanes)]).to(I32) for byte in (0, 1))]

    @property
    def word_count(self) -> int:
        return 1 if self._format == "GREY" else 2

    def words(self, column: Val) -> list[Val]:
        """Uniform words that hold the pixel in this column and the next."""
        k = self._k
        first = self._planes[0] + k.index(column, 0) * self._step
        second = self._planes[1] + k.index(column & -2, 0) if self._format == "NV12" else first + self._step
        return [_unaligned(place, I32, 1) for place in (first, second)[: self.word_count]]

    def pair(self, words: Sequence[Val], column: Val) -> tuple[Pixel, Pixel]:
        """Unpacks vectors of `words` into the two pixels that they hold."""
        if self._step > 1:
            return self._colours(words[0]), self._colours(words[1])
        first, second = _bytes(words[0], 2)
        if self._format == "GREY":
            return [first], [second]
        later = self._k.select((column & 1).ne(0), words[1] >> 16, words[1])
        return [first, *_bytes(words[1], 2)], [second, *_bytes(later, 2)]

    def _colours(self, word: Val) -> Pixel:
        return _bytes(word >> self._skip if self._format == "XRGB" else word, 3)


def _bytes(word: Val, count: int) -> list[Val]:
    return [(word >> 8 * byte) & 255 for byte in range(count)]


def _unaligned(place: Pointer, dtype: DType, lanes: int) -> Val:
    return place.k.emit(f"load {llvm_type(dtype, lanes)}, {place}, align 1", dtype, lanes)
