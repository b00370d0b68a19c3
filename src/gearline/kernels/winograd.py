"""The kernels of Winograd convolution. `ops/winograd.py` gives the method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gearline.codegen.builder import Builder
from gearline.graph import dims
from gearline.graph.dims import Shape
from gearline.graph.dtypes import F32, I64
from gearline.kernels.loops import nest
from gearline.kernels.product import panel_columns
from gearline.kernels.tensors import Sink, Stored
from gearline.kernels.tiles import Ahead, Rows, RowTiles, Tile, run_tile

MultiplyAdd = Callable[[Any, float, Any], Any]
Transform = Callable[[MultiplyAdd, Sequence[Any]], list[Any]]

_BLOCK = 5  # register tiles of patches in a chunk


def to_points(fma: MultiplyAdd, d: Sequence[Any]) -> list[Any]:
    """`B' d`. The points are 0, 1, -1, then 2 and -2 for the larger size, and infinity."""
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    even1, odd1, even2, odd2 = fma(d[2], -4, d[4]), fma(d[1], -4, d[3]), d[4] - d[2], d[3] - d[1]
    first, last = fma(d[0] - d[2], 4, even2), fma(odd2, -4, d[5] - d[3])
    return [first, even1 + odd1, even1 - odd1, fma(odd2, 2, even2), fma(odd2, -2, even2), last]


def to_pixels(fma: MultiplyAdd, m: Sequence[Any]) -> list[Any]:
    """`A' m`."""
    even1, odd1 = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + even1, odd1 + m[3]]
    even2, odd2 = m[3] + m[4], m[3] - m[4]
    return [m[0] + even1 + even2, fma(odd2, 2, odd1), fma(even2, 4, even1), fma(odd2, 8, odd1) + m[5]]


def both_axes(transform: Transform, fma: MultiplyAdd, rows: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    columns = [transform(fma, column) for column in zip(*(transform(fma, row) for row in rows), strict=True)]
    return list(zip(*columns, strict=True))


def transform_input(k: Builder, x: Stored, points: Sink, size: int, before: Shape) -> None:
    n, channels, lanes = size + 2, x.shape[3], k.target.lanes
    zeros, table, half = (
        k.scratch(F32, dims.round_up(channels, lanes)),
        k.local(I64, n * n),
        k.local(F32, n * n * lanes),
    )
    for c in k.vectors(dims.round_up(channels, lanes)):
        zeros[c] = 0
    for batch, row, column in k.grid(points.shape[:3], 6 * n * n * dims.ceildiv(channels, lanes)):
        for i, j in nest(k, (n, n)):
            y, z = row * size + i - before[0], column * size + j - before[1]
            there = k.all_of(k.within(y, x.shape[1]), k.within(z, x.shape[2]))
            table[i * n + j] = k.select(there, k.address(x.at((batch, y, z, 0))), k.address(zeros))
        for c in k.vectors(channels):
            for j in range(n):
                pixels = [k.pointer(table[i * n + j], F32)[c] for i in range(n)]
                with k.unmasked():
                    for i, value in enumerate(to_points(k.fma, pixels)):
                        half[(i * n + j) * lanes + k.lane] = value
            for i in k.loop(n):
                for j, value in enumerate(to_points(k.fma, [half[(i * n + j) * lanes + k.lane] for j in range(n)])):
                    points.store((batch, row, column, i * n + j, c), value)


def multiply_points(k: Builder, points: Stored, w: Stored, y: Sink, size: int, tile: Tile) -> None:
    """A chunk takes a block of patches through all products for one panel, and then back to pixels."""
    n, patches, channels, columns = size + 2, points.shape[:3], points.shape[4], y.shape[3]
    tiles = RowTiles(dims.product(patches), tile.rows)
    blocks, most = dims.ceildiv(tiles.count, _BLOCK), _BLOCK * tile.rows
    block, number = k.chunk(blocks, dims.ceildiv(columns, tile.panel))
    first_tile, last_tile = k.part(tiles.count, blocks, block)
    first, last = (k.index(k.integer(tiles.start(t)), 0) for t in (first_tile, last_tile))
    stride = (n * n + 1) * tile.panel  # odd, so that rows fall into different cache sets
    sums, table = k.scratch(F32, most * stride), k.local(I64, tile.rows)
    for point in k.loop(n * n):
        panel = w.pointer + (number * n * n + point) * channels * tile.panel
        for t in k.loop(first_tile, last_tile):
            start = k.index(k.integer(tiles.start(t)), 0)
            for r in range(tile.rows):
                table[r] = k.address(points.pointer + ((start + r) * n * n + point) * channels)
            out = sums + ((start - first) * stride + point * tile.panel)
            ahead = Ahead.share(k, tile, panel + tile.words(channels), channels, t - first_tile, last_tile - first_tile)
            run_tile(k, tile, Rows(tiles.height(t), table, channels), panel, out, stride, ahead=ahead)

    pixels = k.local(F32, size * size * tile.panel)
    for patch in k.loop(first, last):
        batch, row, column = dims.unravel(patch, patches)
        own = sums + (patch - first) * stride
        for c in k.vectors(tile.panel):
            half = [to_pixels(k.fma, [own[(i * n + j) * tile.panel + c] for j in range(n)]) for i in range(n)]
            for j, values in enumerate(to_pixels(k.fma, part) for part in zip(*half, strict=True)):
                for i, value in enumerate(values):
                    pixels[(i * size + j) * tile.panel + c] = value
        inside = [dims.minimum(y.shape[axis] - at * size, size) for axis, at in ((1, row), (2, column))]
        for down, along in nest(k, inside):
            for c in panel_columns(k, tile, number, columns):
                place = batch, row * size + down, column * size + along, number * tile.panel + c
                y.store(place, pixels[(down * size + along) * tile.panel + c])
