"""The kernels of Winograd convolution. `cpu/ops/winograd.py` gives the method."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Stored
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.gemm import panel_columns
from gearline.cpu.kernels.loops import nest
from gearline.cpu.kernels.microkernel import Prefetch, Rows, RowTiles, Tile, call_microkernel
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import BOOL, F32, I32, I64

MultiplyAdd = Callable[[Any, float, Any], Any]
Transform = Callable[[MultiplyAdd, Sequence[Any]], list[Any]]

NEAR, FAR = 11 / 16, 3 / 2  # they amplify rounding errors a quarter as much as 1 and 2, and their powers are exact
PEAK, FLOOR, BOUNDS = 0, 1, 2  # the rows that precede a patch's points, and their number
PEAK_SCALE = 32  # no point is so many times the peak, so the peak overflows first
_BLOCK = 5  # register tiles of patches in a chunk


@dataclass(frozen=True)
class Patches:
    """An input cut into overlapping squares, each of which gives `size` x `size` results."""

    size: int
    before: Shape  # the padding
    image: Shape  # of the convolution's result

    @property
    def side(self) -> int:
        return self.size + 2

    @property
    def rows(self) -> int:
        """The rows of channels into which a patch is transformed: its bounds, and then its points."""
        return BOUNDS + self.side**2

    @property
    def tap_matrices(self) -> list[int]:
        """Where each of the nine taps is among the weights' matrices.

        The corner points' matrices are the corner taps. Those of the other five follow the last point's.
        """
        first, last, extra = BOUNDS, self.rows - 1, self.rows
        return [
            first,
            extra,
            first + self.side - 1,
            *range(extra + 1, extra + 4),
            last - self.side + 1,
            extra + 4,
            last,
        ]

    @property
    def matrices(self) -> int:
        return max(self.tap_matrices) + 1

    def results(self, row: Dim, column: Dim) -> list[Dim]:
        """How many rows and columns of a patch's results lie within the image."""
        return [dims.minimum(n - at * self.size, self.size) for n, at in zip(self.image, (row, column), strict=True)]


def to_points(fma: MultiplyAdd, d: Sequence[Any]) -> list[Any]:
    """The input transform `B' d`. Its points are 0, then 1 and -1 or else +-`NEAR` and +-`FAR`, and infinity."""
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    first, odd1, even1, last = (fma(d[i], -(FAR**2), d[i + 2]) for i in range(4))
    odd2, even2 = (fma(d[i], -(NEAR**2), d[i + 2]) for i in (1, 2))
    inner = fma(odd1, NEAR, even1), fma(odd1, -NEAR, even1), fma(odd2, FAR, even2), fma(odd2, -FAR, even2)
    return [fma(first, -(NEAR**2), even1), *inner, fma(odd1, -(NEAR**2), last)]


def to_pixels(fma: MultiplyAdd, m: Sequence[Any]) -> list[Any]:
    """The output transform `A' m`. It divides by the first point's factor, so that point's weights are plain taps."""
    even1, odd1 = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + even1, odd1 + m[3]]
    even2, odd2 = m[3] + m[4], m[3] - m[4]
    first, last = fma(m[0], (NEAR * FAR) ** -2, even1 + even2), fma(odd1, NEAR**3, fma(odd2, FAR**3, m[5]))
    return [first, fma(odd1, NEAR, odd2 * FAR), fma(even1, NEAR**2, even2 * FAR**2), last]


def both_axes(transform: Transform, fma: MultiplyAdd, rows: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    """Applies a one-dimensional transform to the rows of a square, and then to its columns."""
    columns = [transform(fma, column) for column in zip(*(transform(fma, row) for row in rows), strict=True)]
    return list(zip(*columns, strict=True))


def _zeros(k: Builder, channels: Dim) -> Pointer:
    zeros = k.scratch(F32, dims.round_up(channels, k.target.lanes))
    for c in k.vectors(dims.round_up(channels, k.target.lanes)):
        zeros[c] = 0
    return zeros


def _pixel_addresses(k: Builder, x: Stored, cut: Patches, patch: Shape, zeros: Pointer) -> Pointer:
    """A table of where each pixel of a patch is."""
    (batch, row, column), table = patch, k.local(I64, cut.side**2)
    for i, j in nest(k, (cut.side, cut.side)):
        y, z = row * cut.size + i - cut.before[0], column * cut.size + j - cut.before[1]
        there = k.all_of(k.within(y, x.shape[1]), k.within(z, x.shape[2]))
        table[i * cut.side + j] = k.select(there, k.address(x.at((batch, y, z, 0))), k.address(zeros))
    return table


def _threes(terms: Sequence[Val]) -> list[Val]:
    """The sums of each three neighbours. Two sums share an addition."""
    return [terms[i | 1] + terms[(i | 1) + 1] + terms[i + 2 * (i & 1)] for i in range(len(terms) - 2)]


def transform_input(k: Builder, x: Stored, points: Sink, cut: Patches) -> None:
    """Gives each channel of each patch its peak, its floor and its points."""
    n, size, channels, lanes = cut.side, cut.size, x.shape[3], k.target.lanes
    zeros, half, strips = _zeros(k, channels), k.local(F32, n * n * lanes), k.local(F32, size * n * lanes)
    for patch in k.grid(points.shape[:3], 9 * n * n * dims.ceildiv(channels, lanes)):
        table, (height, width) = _pixel_addresses(k, x, cut, patch, zeros), cut.results(*patch[1:])
        for c in k.vectors(channels):
            peaks = []
            for j in range(n):
                pixels = [k.pointer(table[i * n + j], F32)[c] for i in range(n)]
                magnitudes = [k.intrinsic("fabs", pixel) for pixel in pixels]
                peaks.append(functools.reduce(k.larger, [m.view(I32) for m in magnitudes]))  # as bits, NaN is largest
                with k.unmasked():
                    for i, value in enumerate(to_points(k.fma, pixels)):
                        half[(i * n + j) * lanes + k.lane] = value
                    for i, value in enumerate(_threes(magnitudes)):
                        strips[(i * n + j) * lanes + k.lane] = value
            points.store((*patch, PEAK, c), functools.reduce(k.larger, peaks).view(F32) * PEAK_SCALE)
            floor = k.variable(k.constant(math.inf, F32, lanes))
            for row in k.loop(height):
                windows = _threes([strips[(row * n + j) * lanes + k.lane] for j in range(n)])
                if cut.image[1] % size != 0:  # windows beyond the image do not count
                    beyond = [k.select(k.less(j, width), k.constant(0, F32), math.inf) for j in range(1, size)]
                    windows[1:] = map(Val.__add__, windows[1:], beyond)
                floor.set(k.smaller(functools.reduce(k.smaller, windows), floor.get()))
            points.store((*patch, FLOOR, c), floor.get())
            for row in k.loop(n):
                for j, value in enumerate(to_points(k.fma, [half[(row * n + j) * lanes + k.lane] for j in range(n)])):
                    points.store((*patch, BOUNDS + row * n + j, c), value)


def multiply_points(k: Builder, points: Stored, w: Stored, x: Stored, y: Sink, cut: Patches, tile: Tile) -> None:
    """The gemms and the output transform. A chunk takes a block of patches through both, for one panel."""
    patches, channels, columns = points.shape[:3], points.shape[4], y.shape[3]
    tiles = RowTiles(dims.product(patches), tile.rows)
    blocks, most = dims.ceildiv(tiles.count, _BLOCK), _BLOCK * tile.rows
    block, number = k.chunk(blocks, dims.ceildiv(columns, tile.panel))
    first_tile, last_tile = k.part(tiles.count, blocks, block)
    first, last = (k.index(k.integer(tiles.start(t)), 0) for t in (first_tile, last_tile))
    stride = (cut.rows + 1) * tile.panel  # odd, so that rows fall into different cache sets
    sums, table = k.scratch(F32, most * stride), k.local(I64, tile.rows)
    weights = w.pointer + number * cut.matrices * tile.words(channels)

    def multiply(row: Dim) -> None:
        following = k.index(k.integer(dims.select(cut.rows - row - 2, row + 1, cut.matrices)))
        for t in k.loop(first_tile, last_tile):
            start = k.index(k.integer(tiles.start(t)), 0)
            for r in range(tile.rows):
                table[r] = k.address(points.pointer + ((start + r) * cut.rows + row) * channels)
            panel, next_panel = (weights + matrix * tile.words(channels) for matrix in (row, following))
            out = sums + ((start - first) * stride + row * tile.panel)
            prefetch = Prefetch.share(k, tile, next_panel, channels, t - first_tile, last_tile - first_tile)
            call_microkernel(k, tile, Rows(tiles.height(t), table, channels), panel, out, stride, prefetch=prefetch)

    for row in k.loop(BOUNDS):
        multiply(row)
    some_pass = k.variable(k.constant(False, BOOL))
    for patch in k.loop(last - first):
        some_pass.set(some_pass.get() | _passes(k, tile, sums + patch * stride))
    with k.when(some_pass.get()):
        for row in k.loop(BOUNDS, cut.rows):
            multiply(row)

    pixels = k.local(F32, cut.size**2 * tile.panel)
    for patch in k.loop(first, last):
        (batch, row, column), own = dims.unravel(patch, patches), sums + (patch - first) * stride
        passes = _passes(k, tile, own)
        with k.when(passes):
            _transform_output(k, own + BOUNDS * tile.panel, pixels, cut, tile)
        with k.when(~passes):
            _convolve_directly(k, x, weights, pixels, (batch, row, column), cut, tile)
        for down, along in nest(k, cut.results(row, column)):
            for c in panel_columns(k, tile, number, columns):
                place = batch, row * cut.size + down, column * cut.size + along, number * tile.panel + c
                y.store(place, pixels[(down * cut.size + along) * tile.panel + c])


def _passes(k: Builder, tile: Tile, sums: Pointer) -> Val:
    """Whether a patch passes the check for all columns of a panel. It does not if a peak's sum is NaN or infinite."""
    failures = []
    for start in range(0, tile.panel, tile.lanes):
        peak, floor = (sums[row * tile.panel + start + k.lane] for row in (PEAK, FLOOR))
        failures.append(~(peak < floor) & peak.ne(0))
    return ~k.any(functools.reduce(Val.__or__, failures))


def _transform_output(k: Builder, sums: Pointer, pixels: Pointer, cut: Patches, tile: Tile) -> None:
    n = cut.side
    for c in k.vectors(tile.panel):
        half = [to_pixels(k.fma, [sums[(i * n + j) * tile.panel + c] for j in range(n)]) for i in range(n)]
        for j, values in enumerate(to_pixels(k.fma, part) for part in zip(*half, strict=True)):
            for i, value in enumerate(values):
                pixels[(i * cut.size + j) * tile.panel + c] = value


def _convolve_directly(
    k: Builder, x: Stored, weights: Pointer, pixels: Pointer, patch: Shape, cut: Patches, tile: Tile
) -> None:
    """Computes one patch's results for one panel by the direct method, a tap at a time."""
    size, channels = cut.size, x.shape[3]
    addresses = _pixel_addresses(k, x, cut, patch, _zeros(k, channels))
    tiles, table, matrices = RowTiles(size * size, tile.rows), k.local(I64, size * size), k.local(I64, 9)
    for number, matrix in enumerate(cut.tap_matrices):
        matrices[number] = matrix
    for i, j in nest(k, (3, 3)):
        for down, along in nest(k, (size, size)):
            table[down * size + along] = addresses[(down + i) * cut.side + along + j]
        panel = weights + k.index(matrices[3 * i + j], 0) * tile.words(channels)
        for t in k.loop(tiles.count):
            start = k.index(k.integer(tiles.start(t)), 0)
            rows = Rows(tiles.height(t), table + start, channels)
            call_microkernel(k, tile, rows, panel, pixels + start * tile.panel, tile.panel, onto=3 * i + j)
