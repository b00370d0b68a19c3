"""Convolution whose groups are too small to fill a register tile. The lanes hold the outputs of several groups.

For one vector of outputs, a box of the input is copied to scratch memory with its padding, and with each input channel
in the lanes that read it. The sums then need no test and no shuffle, so a kernel of any size runs at full speed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Stored
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.loops import nest
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32
from gearline.ops.movement import numbers
from gearline.ops.products import Conv

_SUMS = 8  # results of a row that are summed side by side
_CHANNELS = 16  # outputs in one piece of work: a cache line of them
_SIDES = {1: (256,), 2: (16, 64)}  # of a box of results, by the image's rank
_MOST_STAGED = 1 << 15  # vectors
_MOST_WASTE = 8


@dataclass(frozen=True)
class Box:
    """The most results along each image axis that one copy of the input serves."""

    conv: Conv
    kernel: tuple[int, ...]
    depth: int

    @property
    def sides(self) -> tuple[int, ...]:
        *outer, width = _SIDES.get(rank := len(self.kernel), (*[4] * (rank - 2), 8, 32))
        while width > _SUMS and self._pixels((*outer, width)) * self.depth > _MOST_STAGED:
            width //= 2
        return *outer, width

    def _pixels(self, sides: Sequence[int]) -> int:
        return math.prod(numbers(self.spans(sides)))

    def spans(self, results: Sequence[Dim]) -> Shape:
        """The pixels that so many results read."""
        return tuple(self.conv.span(axis, self.kernel[axis], count) for axis, count in enumerate(results))

    def fits(self) -> bool:
        """Whether the copy stays in the cache, and is not mostly pixels that strides and dilations skip."""
        pixels = self._pixels(self.sides)
        return pixels * self.depth <= _MOST_STAGED and pixels <= _MOST_WASTE * math.prod((*self.sides, *self.kernel))


def small_groups(k: Builder, x: Stored, w: Stored, y: Sink, conv: Conv) -> None:
    *kernel, depth, outputs = numbers(w.shape)
    box, lanes, image = Box(conv, tuple(kernel), depth), k.target.lanes, y.shape[1:-1]
    room = box.spans(box.sides)
    strides = [stride * depth * lanes for stride in dims.dense_strides(room)]
    staged, sums = k.scratch(F32, room[0] * strides[0]), k.local(F32, _SUMS * lanes)
    boxes = [dims.ceildiv(length, side) for length, side in zip(image, box.sides, strict=True)]
    cost = dims.product(map(dims.minimum, image, box.sides)) * (math.prod(kernel) + 4) * depth * _CHANNELS // lanes
    for n, *place, block in k.grid((y.shape[0], *boxes, dims.ceildiv(outputs, _CHANNELS)), cost):
        ranges = [k.part(*each) for each in zip(image, boxes, place, strict=True)]
        corner, counts = [start for start, _ in ranges], [stop - start for start, stop in ranges]
        origin = [i * stride - pad for i, stride, pad in zip(corner, conv.strides, conv.before, strict=True)]
        for c in k.vectors(block * _CHANNELS, dims.minimum((block + 1) * _CHANNELS, outputs)):
            for pixel in nest(k, box.spans([*counts[:-1], dims.round_up(counts[-1], _SUMS)])):
                source = [i + start for i, start in zip(pixel, origin, strict=True)]
                to = staged + dims.dot(pixel, strides)
                _stage(k, x, (n, *source), c, outputs // conv.groups, depth, to)
            for *row, run in nest(k, (*counts[:-1], dims.ceildiv(counts[-1], _SUMS))):
                first = [i * stride for i, stride in zip((*row, run * _SUMS), conv.strides, strict=True)]
                _sum(k, staged + dims.dot(first, strides), strides, w, c, conv, sums)
                for j in k.loop(dims.minimum(counts[-1] - run * _SUMS, _SUMS)):
                    result = [i + start for i, start in zip((*row, run * _SUMS + j), corner, strict=True)]
                    y.store((n, *result, c), sums[j * lanes + k.lane])


def _stage(k: Builder, x: Stored, pixel: Shape, c: Dim, width: int, depth: int, to: Pointer) -> None:
    """Writes a vector for each of a group's `depth` channels. A group has `width` outputs."""
    lanes, there = k.target.lanes, k.all_of(*map(k.within, pixel[1:], x.shape[1:-1]))

    def write(vectors: Sequence[Val]) -> None:
        with k.unmasked():
            for j, vector in enumerate(vectors):
                to[j * lanes + k.lane] = vector

    for _ in k.where(k.negated(there)):
        write([k.constant(0, F32)] * depth)
    for _ in k.where(there):
        if lanes % width or depth > width:
            write([x.load((*pixel, c // width * depth + j)) for j in range(depth)])
            continue
        first = (c - k.lane) // width * depth  # all that the lanes need lie within one vector from here
        with k.unmasked(), k.masked(k.less(first + k.lane, x.shape[-1])):
            both = (k.spread(x.load((*pixel, first + k.lane))),) * 2
        write([k.shuffle(*both, [lane // width * depth + j for lane in range(lanes)]) for j in range(depth)])


def _sum(k: Builder, first: Pointer, strides: Sequence[Dim], w: Stored, c: Dim, conv: Conv, sums: Pointer) -> None:
    """Sums `_SUMS` neighbours in a row, of which the first one's window begins at `first`."""
    lanes = k.target.lanes
    totals = [k.variable(k.spread(k.constant(0, F32))) for _ in range(_SUMS)]
    for tap in nest(k, w.shape[:-2]):
        pixel = first + dims.dot([t * dilation for t, dilation in zip(tap, conv.dilations, strict=True)], strides)
        for channel in range(dims.static(w.shape[-2])):
            weight = w.load((*tap, channel, c))
            with k.unmasked():
                for j, total in enumerate(totals):
                    value = pixel[j * conv.strides[-1] * strides[-1] + channel * lanes + k.lane]
                    total.set(k.fma(value, weight, total))
    with k.unmasked():
        for j, total in enumerate(totals):
            sums[j * lanes + k.lane] = total.get()
