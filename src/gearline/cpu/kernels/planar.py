"""Pools, and convolutions whose groups have few outputs, channels first. The lanes hold neighbouring pixels.

A box of the input is copied to scratch memory with its padding, a plane for each channel and each phase of the strides.
A tap is then one distance in that copy, so the rows of a box are summed as one long row, with no test and no gather.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from gearline.codegen.builder import MOST_CHUNKS, THREADS, Builder
from gearline.codegen.tensors import Sink, Stored
from gearline.codegen.values import Pointer, Val, Variable
from gearline.cpu.kernels.loops import nest
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, I64
from gearline.ops.elementwise import FUNCTIONS
from gearline.ops.movement import numbers
from gearline.ops.pools import Pool
from gearline.ops.products import Conv

_WIDEST, _AREA, _SMALLEST = 256, 2048, 64  # of a box of results
_STAGED = 1 << 14  # elements that are copied at a time, unless one channel has more


def box_sides(image: Shape) -> tuple[int, ...]:
    width = min(max(dims.static(image[-1]), 1), _WIDEST) if dims.is_static(image[-1]) else _WIDEST // 2
    height = min(_AREA // width, 64)
    if len(image) == 3 and isinstance(image[1], int) and 0 < image[1] <= height:  # neighbouring planes share a copy
        return _AREA // (image[1] * width), image[1], width
    return (*[1] * (len(image) - 2), height, width) if len(image) > 1 else (_AREA,)


def halos(conv: Conv, kernel: Shape) -> list[int]:
    """How many more pixels than results a plane has, along each axis."""
    return [(size - 1) * d // s for size, d, s in zip(numbers(kernel), conv.dilations, conv.strides, strict=True)]


class _Terms(NamedTuple):
    """What a window computes. `step(i)` gives the function that takes a pixel into a total, for weight number `i`."""

    shape: tuple[int, ...]  # [groups, channels of a group, *kernel, outputs]
    fill: float  # the padding, and the total of no terms
    step: Callable[[Dim], Callable[[Val, Val], Val]]


def planar(k: Builder, x: Stored, w: Stored, y: Sink, conv: Conv) -> None:
    """Convolves `[batch, channels, *image]` with dense weights `[parts, channels of a group, *kernel, outputs]`.

    Each group's outputs are one part, or several in a row.
    """

    def step(number: Dim) -> Callable[[Val, Val], Val]:
        factor = k.spread(w.pointer[number])
        return lambda total, pixel: k.fma(pixel, factor, total)

    _slide(k, x, y, conv, _Terms(numbers(w.shape), 0, step))


def planar_pool(k: Builder, x: Stored, y: Sink, pool: Pool) -> None:
    terms = _Terms((pool.conv.groups, 1, *pool.kernel, 1), pool.fill, lambda _: FUNCTIONS[pool.function].kernel)
    _slide(k, x, y, pool.conv, terms)


def _shared_evenly(image: Shape, sides: Shape, planes: Dim) -> tuple[list[Dim], list[Dim]]:
    """The number of boxes along each axis, and their lengths. Few boxes are made lower, so that each thread has one."""
    boxes, spans = list(map(dims.ceildiv, image, sides)), list(sides)
    others = dims.maximum(planes * dims.product(boxes[1:]), 1)
    if dims.typical(others * boxes[0]) < MOST_CHUNKS // 2:
        wanted = dims.maximum(dims.ceildiv(dims.ceildiv(others * boxes[0], THREADS) * THREADS, others), 1)
        lowest = dims.ceildiv(_SMALLEST, dims.product(sides[1:]))
        spans[0] = dims.minimum(dims.maximum(dims.ceildiv(image[0], wanted), lowest), sides[0])
        boxes[0] = dims.ceildiv(image[0], spans[0])
    return boxes, spans


def _slide(k: Builder, x: Stored, y: Sink, conv: Conv, terms: _Terms) -> None:
    (groups, depth, *kernel, outputs), image, lanes = terms.shape, y.shape[2:], k.target.lanes
    sides, halo, taps = box_sides(image), halos(conv, tuple(kernel)), math.prod(kernel)
    strides = dims.dense_strides((*conv.strides, *(side + more for side, more in zip(sides, halo, strict=True))))
    by_phase, by_pixel = strides[: len(image)], strides[len(image) :]
    size = dims.static(conv.strides[0] * strides[0])  # of one channel's planes
    vectors, most = min(k.target.tile_rows * k.target.tile_vectors // outputs, 8), min(max(_STAGED // size, 1), depth)
    room = dims.round_up(dims.dot([side - 1 for side in sides], by_pixel) + 1, lanes) + vectors * lanes
    apart = len(image) == 3 and dims.at_most(vectors * lanes, halo[1] * by_pixel[1])  # skips the rows between planes
    staged, sums = k.scratch(F32, most * size + (vectors + 1) * lanes), k.scratch(F32, outputs * room)
    distances = k.scratch(I64, taps)
    for tap in nest(k, kernel):
        axes = list(zip((t * d for t, d in zip(tap, conv.dilations, strict=True)), conv.strides, strict=True))
        distance = dims.dot([*(at % s for at, s in axes), *(at // s for at, s in axes)], strides)
        distances[dims.dot(tap, dims.dense_strides(kernel))] = k.integer(distance)
    boxes, spans = _shared_evenly(image, sides, y.shape[0] * groups)
    cost = dims.product(map(dims.minimum, image, spans)) * (depth * (taps * outputs + 4) + 2 * outputs) // lanes
    for n, group, *place in k.grid((y.shape[0], groups, *boxes), cost):
        corner = [at * span for at, span in zip(place, spans, strict=True)]
        counts = [
            length if count == 1 else dims.minimum(length - start, span)
            for length, start, span, count in zip(image, corner, spans, boxes, strict=True)
        ]
        length = dims.dot([count - 1 for count in counts[apart:]], by_pixel[apart:]) + 1
        for first in k.loop(0, depth, most):
            channels = most if depth % most == 0 else dims.minimum(depth - first, most)
            for channel, *phase in nest(k, (channels, *conv.strides)):
                origin = [
                    i * s + p - pad for i, s, p, pad in zip(corner, conv.strides, phase, conv.before, strict=True)
                ]
                rows = [count + more for count, more in zip(counts[:-1], halo, strict=False)]
                for row in nest(k, rows):
                    to = staged + (channel * size + dims.dot(phase, by_phase) + dims.dot((*row, 0), by_pixel))
                    source = [start + i * s for start, i, s in zip(origin, row, conv.strides, strict=False)]
                    line = n, group // (groups // conv.groups) * depth + first + channel, *source
                    _stage(k, x, line, origin[-1], conv.strides[-1], counts[-1] + halo[-1], to, terms.fill)
            weight = (group * depth + first) * taps * outputs
            for plane, run in nest(k, (counts[0] if apart else 1, dims.ceildiv(length, vectors * lanes))):
                start = plane * by_pixel[0] + run * vectors * lanes
                totals = _sum(k, staged + start, (channels, size), (distances, taps), terms, weight, vectors)
                places = [o * room + start + v * lanes + k.lane for v in range(vectors) for o in range(outputs)]
                for _ in k.where(k.less(0, first)):
                    for at, total in zip(places, totals, strict=True):
                        total += sums[at]
                for at, total in zip(places, totals, strict=True):
                    sums[at] = total
        for o, *outer in nest(k, (outputs, *counts[:-1])):
            for column in k.vectors(counts[-1]):
                pixel = [i + start for i, start in zip((*outer, column), corner, strict=True)]
                y.store((n, group * outputs + o, *pixel), sums[o * room + dims.dot((*outer, column), by_pixel)])


def _sum(
    k: Builder, staged: Pointer, channels: tuple[Dim, int], taps: tuple[Pointer, int], terms: _Terms, weight: Dim,
    vectors: int,
) -> list[Variable]:  # fmt: skip
    """Sums vectors of pixels for each output, over `channels` (count and size) and `taps` (distances and count)."""
    (depth, size), (distances, count), lanes, outputs = channels, taps, k.target.lanes, terms.shape[-1]
    totals = [k.variable(k.constant(terms.fill, F32, lanes)) for _ in range(vectors * outputs)]
    for channel, tap in nest(k, (depth, count)):
        steps = [terms.step(weight + (channel * count + tap) * outputs + o) for o in range(outputs)]
        pixels = staged + (channel * size + k.index(distances[tap], 0))
        for v in range(vectors):
            pixel = pixels[v * lanes + k.lane]
            for total, step in zip(totals[v * outputs :], steps, strict=False):
                total.set(step(total.get(), pixel))
    return totals


def _stage(k: Builder, x: Stored, line: Shape, start: Dim, stride: int, count: Dim, to: Pointer, fill: float) -> None:
    """Copies `count` pixels of one row, with `fill` for padding. It may write up to a vector more of that."""
    filled = k.variable(k.constant(0, I64))
    for _ in k.where(k.all_of(*map(k.within, line[2:], x.shape[2:]))):
        low = dims.minimum(dims.maximum(dims.ceildiv(-start, stride), 0), count)
        high = dims.maximum(dims.minimum(dims.ceildiv(x.shape[-1] - start, stride), count), low)
        filled.set(k.integer(high))
        for i in k.loop(0, low, k.target.lanes):
            to[i + k.lane] = fill
        for i in k.vectors(low, high):
            pixels = k.or_else(k.spread(x.load((*line, start + i * stride))), fill)
            with k.unmasked():
                to[i] = pixels
    for i in k.loop(k.index(filled.get(), 0), count, k.target.lanes):
        to[i + k.lane] = fill
