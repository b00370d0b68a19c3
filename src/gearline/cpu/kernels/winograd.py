"""The kernels of Winograd convolution. `cpu/ops/winograd.py` gives the method."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gearline.codegen.builder import THREADS, Builder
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
_BLOCK = 5  # the most register tiles of patches in a chunk
_CHUNKS_A_THREAD = 4
_THINNEST_SLAB = 4  # planes. Neighbouring slabs both transform the planes between them.


@dataclass(frozen=True)
class Patches:
    """The last two axes of an input cut into overlapping squares, each of which gives `size` x `size` results.

    A dilation of `d` makes an axis `d` interleaved ones, whose patches take turns. A volume is a stack of planes, and
    each result sums over `planes` of them.
    """

    size: int
    before: Shape  # the padding
    image: Shape  # of the convolution's result
    dilations: tuple[int, ...] = (1, 1)
    planes: int = 1

    @property
    def counts(self) -> Shape:
        """The patches down and across one plane."""
        return tuple(d * dims.ceildiv(n, d * self.size) for n, d in zip(self.image[-2:], self.dilations, strict=True))

    def place(self, axis: int, patch: Dim, pixel: Dim) -> Dim:
        """Where, down (0) or across (1) the result, a patch has this pixel."""
        d = self.dilations[axis]
        return patch % d + d * (patch // d * self.size + pixel)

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
        axes = enumerate(zip(self.image[-2:], self.dilations, (row, column), strict=True))
        return [dims.minimum(dims.ceildiv(n - self.place(a, at, 0), d), self.size) for a, (n, d, at) in axes]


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
    """A table of where each pixel of a patch is. `patch` is its batch, its plane if any, its row and its column."""
    (batch, *planes, row, column), table = patch, k.local(I64, cut.side**2)
    outer = [plane - cut.before[0] for plane in planes]
    for i in k.loop(cut.side):
        for j in range(cut.side):
            pixel = *outer, cut.place(0, row, i) - cut.before[-2], cut.place(1, column, j) - cut.before[-1]
            there = k.all_of(*map(k.within, pixel, x.shape[1:]))
            table[i * cut.side + j] = k.select(there, k.address(x.at((batch, *pixel, 0))), k.address(zeros))
    return table


def _threes(terms: Sequence[Val]) -> list[Val]:
    """The sums of each three neighbours. Two sums share an addition."""
    return [terms[i | 1] + terms[(i | 1) + 1] + terms[i + 2 * (i & 1)] for i in range(len(terms) - 2)]


def transform_input(k: Builder, x: Stored, points: Sink, cut: Patches) -> None:
    """Transforms all patches of an image, for chunks that share them."""
    zeros = _zeros(k, x.shape[-1])
    for patch in k.grid(points.shape[:3], 9 * cut.side**2 * dims.ceildiv(x.shape[-1], k.target.lanes)):
        for row, c, value in _transform_patch(k, x, cut, patch, zeros):
            points.store((*patch, row, c), value)


def _transform_patch(
    k: Builder, x: Stored, cut: Patches, patch: Shape, zeros: Pointer
) -> Iterator[tuple[Dim, Dim, Val]]:
    """Loops over the peak, the floor and the points of a patch: each with its row and its varying channel."""
    n, size, lanes = cut.side, cut.size, k.target.lanes
    half, strips = k.local(F32, n * n * lanes), k.local(F32, size * n * lanes)
    table, (height, width) = _pixel_addresses(k, x, cut, patch, zeros), cut.results(*patch[-2:])
    for c in k.vectors(x.shape[-1]):
        peak = k.variable(k.constant(0, I32, lanes))
        for j in k.loop(n):
            pixels = [k.pointer(table[i * n + j], F32)[c] for i in range(n)]
            magnitudes = [k.intrinsic("fabs", pixel) for pixel in pixels]
            largest = functools.reduce(k.larger, [m.view(I32) for m in magnitudes])  # as bits, NaN is largest
            peak.set(k.larger(peak.get(), largest))
            with k.unmasked():
                for i, value in enumerate(to_points(k.fma, pixels)):
                    half[(i * n + j) * lanes + k.lane] = value
                for i, value in enumerate(_threes(magnitudes)):
                    strips[(i * n + j) * lanes + k.lane] = value
        yield PEAK, c, peak.get().view(F32) * PEAK_SCALE
        floor = k.variable(k.constant(math.inf, F32, lanes))
        for row in k.loop(height):
            windows = _threes([strips[(row * n + j) * lanes + k.lane] for j in range(n)])
            if cut.image[-1] % (size * cut.dilations[1]) != 0:  # windows beyond the image do not count
                beyond = [k.select(k.less(j, width), k.constant(0, F32), math.inf) for j in range(1, size)]
                windows[1:] = map(Val.__add__, windows[1:], beyond)
            floor.set(k.smaller(functools.reduce(k.smaller, windows), floor.get()))
        yield FLOOR, c, floor.get()
        for row in k.loop(n):
            for j, value in enumerate(to_points(k.fma, [half[(row * n + j) * lanes + k.lane] for j in range(n)])):
                yield BOUNDS + row * n + j, c, value


def convolve(k: Builder, x: Stored, w: Stored, shared: Stored | None, y: Sink, cut: Patches, tile: Tile) -> None:
    """A chunk takes a block of patches through the gemms and the output transform, for a run of panels.

    If there are no `shared` points, or those of no image, it transforms its patches itself, and they stay in its
    cache. In a volume it does that for a slab of planes, and keeps the last few in a ring.
    """
    patches, length = (y.shape[0], *cut.counts), cut.rows * x.shape[-1]
    tiles, panels = RowTiles(dims.product(patches), tile.rows), dims.ceildiv(y.shape[-1], tile.panel)
    depth, tile_bytes = dims.product(y.shape[1:-3]), cut.planes * tile.rows * dims.static(length) * F32.itemsize
    given = shared.shape[0] if shared else 0  # images
    always = shared is not None and given == y.shape[0]

    def either(with_points: Dim, without: Dim) -> Dim:
        return with_points if always else dims.select(given - 1, with_points, without)

    fitting = min(max(k.target.l2_bytes // 2 // tile_bytes, 3), _BLOCK)
    most, blocks = _BLOCK if shared else fitting, either(*(dims.ceildiv(tiles.count, n) for n in (_BLOCK, fitting)))
    wanted = dims.ceildiv(THREADS * _CHUNKS_A_THREAD, dims.maximum(blocks, 1))
    slabs = dims.minimum(wanted, dims.ceildiv(depth, _THINNEST_SLAB))
    # Lower blocks read the weights more often, so there are more of them only if threads would be idle.
    busy = dims.ceildiv(2 * THREADS, dims.maximum(slabs * panels, 1))
    busy = either(busy, dims.ceildiv(busy, 2))
    blocks = dims.maximum(blocks, dims.minimum(busy, tiles.count))
    # Without shared points each run transforms the block again, so blocks shrink first.
    spread = dims.ceildiv(THREADS * _CHUNKS_A_THREAD, dims.maximum(slabs, 1))
    blocks = either(blocks, dims.maximum(blocks, dims.minimum(spread, tiles.count // 2)))
    runs = either(panels, dims.minimum(dims.ceildiv(THREADS, dims.maximum(blocks * slabs, 1)), panels))
    slab, number, run = k.chunk(slabs, blocks, runs)
    block, zeros = _Block(k, x, y, cut, tile, tiles, k.part(tiles.count, blocks, number), most), _zeros(k, x.shape[-1])
    points = k.scratch(F32, either(0, cut.planes * most * tile.rows * length))
    if shared:
        choices = (k.address(each) for each in (points, shared.pointer + block.first * length))
        points = k.pointer(k.select(k.less(either(1, 0), 1), *choices), F32)

    def ring(plane: Dim) -> Pointer:
        return points + k.index(k.integer(plane % cut.planes * most * tile.rows * length), 0)

    top, bottom = k.part(depth, slabs, slab)
    for newest in k.loop(top, bottom + cut.planes - 1):
        for patch in k.loop(either(0, block.count)):
            for row, c, value in _transform_patch(k, x, cut, block.patch(patch, newest), zeros):
                ring(newest)[patch * length + row * x.shape[-1] + c] = value
        plane = newest - cut.planes + 1
        for _ in k.where(k.less(top - 1, plane)):
            for panel in k.loop(*k.part(panels, runs, run)):
                weights = w.pointer + panel * cut.matrices * tile.words(cut.planes * x.shape[-1])
                block.multiply([ring(plane + tap) for tap in range(cut.planes)], weights)
                block.store(plane, panel, weights, zeros)


class _Block:
    """The patches of a range of register tiles, and their sums for one panel."""

    def __init__(
        self, k: Builder, x: Stored, y: Sink, cut: Patches, tile: Tile, tiles: RowTiles, own: tuple[Dim, Dim], most: int
    ) -> None:
        self._k, self._x, self._y, self._cut, self._tile, self._tiles, self._own = k, x, y, cut, tile, tiles, own
        self.first, last = (k.index(k.integer(tiles.start(t)), 0) for t in own)
        self.count = last - self.first
        self._stride = (cut.rows + 1) * tile.panel  # odd, so that rows fall into different cache sets
        self._sums = k.scratch(F32, most * tile.rows * self._stride)
        self._table = k.local(I64, most * tile.rows * cut.planes)

    def patch(self, number: Dim, plane: Dim) -> Shape:
        batch, row, column = dims.unravel(self.first + number, (self._y.shape[0], *self._cut.counts))
        return batch, *[plane] * (len(self._y.shape) - 4), row, column

    def multiply(self, planes: Sequence[Pointer], weights: Pointer) -> None:
        """Computes the bounds, and unless all patches fail their check, the sums of the points."""
        k, cut, tile, channels = self._k, self._cut, self._tile, self._x.shape[-1]
        (first_tile, last_tile), steps = self._own, cut.planes * channels
        for patch in k.loop(self.count):
            for tap, points in enumerate(planes):
                self._table[patch * cut.planes + tap] = k.address(points + patch * cut.rows * channels)

        def multiply(row: Dim) -> None:
            following = k.index(k.integer(dims.select(cut.rows - row - 2, row + 1, cut.matrices)))
            panel, next_panel = (weights + matrix * tile.words(steps) for matrix in (row, following))
            for t in k.loop(first_tile, last_tile):
                start = k.index(k.integer(self._tiles.start(t) - self.first), 0)
                table, out = self._table + start * cut.planes, self._sums + (start * self._stride + row * tile.panel)
                rows = Rows(self._tiles.height(t), table, channels, cut.planes, cut.planes, row * channels)
                prefetch = Prefetch.share(k, tile, next_panel, steps, t - first_tile, last_tile - first_tile)
                call_microkernel(k, tile, rows, panel, out, self._stride, prefetch=prefetch)

        for row in k.loop(BOUNDS):
            multiply(row)
        some_pass = k.variable(k.constant(False, BOOL))
        for patch in k.loop(self.count):
            some_pass.set(some_pass.get() | _passes(k, tile, self._sums + patch * self._stride))
        with k.when(some_pass.get()):
            for row in k.loop(BOUNDS, cut.rows):
                multiply(row)

    def store(self, plane: Dim, number: Dim, weights: Pointer, zeros: Pointer) -> None:
        k, cut, tile = self._k, self._cut, self._tile
        pixels = k.local(F32, cut.size**2 * tile.panel)
        for patch in k.loop(self.count):
            (*outer, row, column), own = self.patch(patch, plane), self._sums + patch * self._stride
            passes = _passes(k, tile, own)
            with k.when(passes):
                _transform_output(k, own + BOUNDS * tile.panel, pixels, cut, tile)
            with k.when(~passes):
                for tap in k.loop(cut.planes):
                    addresses = _pixel_addresses(k, self._x, cut, self.patch(patch, plane + tap), zeros)
                    _convolve_directly(k, addresses, self._x.shape[-1], weights, tap, pixels, cut, tile)
            for down, along in nest(k, cut.results(row, column)):
                for c in panel_columns(k, tile, number, self._y.shape[-1]):
                    place = *outer, cut.place(0, row, down), cut.place(1, column, along), number * tile.panel + c
                    self._y.store(place, pixels[(down * cut.size + along) * tile.panel + c])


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
    k: Builder, addresses: Pointer, channels: Dim, weights: Pointer, plane: Dim, pixels: Pointer, cut: Patches,
    tile: Tile,
) -> None:  # fmt: skip
    """Adds one plane's share to a patch's results for one panel by the direct method, a tap at a time."""
    size = cut.size
    tiles, table, matrices = RowTiles(size * size, tile.rows), k.local(I64, size * size), k.local(I64, 9)
    for number, matrix in enumerate(cut.tap_matrices):
        matrices[number] = matrix
    for i, j in nest(k, (3, 3)):
        for down, along in nest(k, (size, size)):
            table[down * size + along] = addresses[(down + i) * cut.side + along + j]
        panel = weights + (k.index(matrices[3 * i + j], 0) * cut.planes + plane) * tile.words(channels)
        for t in k.loop(tiles.count):
            start = k.index(k.integer(tiles.start(t)), 0)
            rows = Rows(tiles.height(t), table + start, channels)
            call_microkernel(k, tile, rows, panel, pixels + start * tile.panel, tile.panel, onto=plane + i + j)
