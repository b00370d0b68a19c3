"""Attention, without the scores of more than a few queries ever leaving the cache.

A chunk is one head and a block of queries. It packs the head's keys and values as panels, and then takes a strip of
queries at a time through scores, softmax and the weighted sum. Where there are too few queries to repay packing, as
in decoding, it reads keys and values in place.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from gearline.codegen.builder import Builder
from gearline.codegen.values import Pointer, Val
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, I64, U8
from gearline.kernels.product import panel_columns
from gearline.kernels.rows import exponentials, fold_row
from gearline.kernels.tensors import Index, Sink, Source, broadcast_index
from gearline.kernels.tiles import RowTiles, Tile, tile_routine

_STRIP = 4  # register tiles of queries
_BLOCK = 48
_FEWEST_CHUNKS = 8
_FEW_QUERIES = 2


def attention(
    k: Builder, q: Source, keys: Source, v: Source, y: Sink, adjust: Callable[[Index, Val], Val], *, guarded: bool
) -> None:
    *batch, queries, _ = y.shape
    tile = Tile.choose(k.target, k.target.panel)
    tiles = RowTiles(queries, tile.rows)
    wanted = dims.minimum(dims.ceildiv(_FEWEST_CHUNKS, dims.maximum(dims.product(batch), 1)), tiles.count // _STRIP)
    blocks = dims.maximum(dims.ceildiv(tiles.count, _BLOCK), wanted)
    *index, block = k.chunk(*batch, blocks)
    head = _Head(k, tuple(index), q, keys, v, y, adjust, guarded)
    # Only a model whose keys are not just its queries' can be decoding.
    few = k.less(queries, _FEW_QUERIES + 1 if queries != head.length else 0)
    for _ in k.where(few):
        _in_place(head)
    for _ in k.where(k.negated(few)):
        _packed(head, tile, tiles, *k.part(tiles.count, blocks, block))


@dataclass(frozen=True)
class _Head:
    k: Builder
    index: Shape
    q: Source
    keys: Source
    v: Source
    y: Sink
    adjust: Callable[[Index, Val], Val]
    guarded: bool

    @property
    def length(self) -> Dim:
        return self.keys.shape[-2]

    def read(self, x: Source, row: Dim, column: Dim) -> Val:
        return self.k.spread(x.load(broadcast_index((*self.index, row, column), x.shape)))

    def soften(self, row: Pointer, query: Dim) -> Val:
        """Turns a row of scores into the numerators of its softmax, and gives the factor that they lack."""
        k = self.k

        def adjusted(i: Dim) -> Val:
            score = self.adjust((*self.index, query, i), row[i])
            with k.unmasked():
                row[i] = score
            return score

        total = exponentials(k, row, self.length, fold_row(k, self.length, F32, -math.inf, k.larger, adjusted))
        empty = total.eq(0)  # there are no keys
        if self.guarded:
            empty = ~(total > 0)
            with k.when(empty):
                for i in k.vectors(dims.round_up(self.length, k.target.lanes)):
                    row[i] = 0
        return k.select(empty, 0, 1 / total)


def _in_place(head: _Head) -> None:
    k, depth, lanes = head.k, head.q.shape[-1], head.k.target.lanes
    query, row = k.scratch(F32, depth), k.scratch(F32, dims.round_up(head.length, lanes))
    zero = k.spread(k.constant(0, F32))
    for i in k.loop(head.q.shape[-2]):
        for d in k.vectors(depth):
            query[d] = head.read(head.q, i, d)
        for key in k.loop(head.length):
            total = k.variable(zero)
            for d in k.vectors(depth, unroll=8):
                total += k.or_else(query[d] * head.read(head.keys, key, d), 0)
            row[key] = k.across(total.get(), Val.__add__)
        scale, width = head.soften(row, i), head.v.shape[-1]
        group = next((n for n in (8, 4, 2) if width % (n * lanes) == 0), 1)  # vectors that are summed side by side
        for start in k.vectors(width) if group == 1 else (c + k.lane for c in k.loop(0, width, group * lanes)):
            totals = [k.variable(zero) for _ in range(group)]
            for key in k.loop(head.length):
                for n, total in enumerate(totals):
                    total.set(k.fma(row[key], head.read(head.v, key, start + n * lanes), total))
            for n, total in enumerate(totals):
                head.y.store((*head.index, i, start + n * lanes), total.get() * scale)


def _pack_keys(head: _Head, tile: Tile) -> Pointer:
    """Transposed, a square of vectors at a time. The last key stands in for those that fill the last panel."""
    k, lanes = head.k, tile.lanes
    depth, padded = head.q.shape[-1], dims.round_up(head.length, tile.panel)
    packed = k.scratch(F32, padded * depth + lanes * tile.panel)
    square = k.local(F32, lanes * lanes)
    for number in k.loop(padded // tile.panel):
        for d in k.vectors(depth):
            for v in k.loop(tile.vectors):
                for r in k.loop(lanes):
                    value = head.read(head.keys, dims.minimum(number * tile.panel + v * lanes + r, head.length - 1), d)
                    with k.unmasked():
                        square[r * lanes + k.lane] = value
                with k.unmasked():  # what a last part vector writes too much, the next panel overwrites
                    for r, column in enumerate(k.transpose([square[r * lanes + k.lane] for r in range(lanes)])):
                        packed[(number * depth + d - k.lane + r) * tile.panel + v * lanes + k.lane] = column
    return packed


def _pack_values(head: _Head, tile: Tile) -> Pointer:
    k, width = head.k, head.v.shape[-1]
    panels = dims.ceildiv(width, tile.panel)
    packed = k.scratch(F32, panels * head.length * tile.panel)
    for key in k.loop(head.length):
        for number in k.loop(panels):
            for column in panel_columns(k, tile, number, width):
                value = head.read(head.v, key, number * tile.panel + column)
                packed[(number * head.length + key) * tile.panel + column] = value
    return packed


def _packed(head: _Head, tile: Tile, tiles: RowTiles, first_tile: Dim, last_tile: Dim) -> None:
    k, depth, width, most = head.k, head.q.shape[-1], head.v.shape[-1], _STRIP * tile.rows
    value_tile = replace(tile, vectors=min(tile.vectors, max(dims.typical(dims.ceildiv(width, tile.lanes)), 1)))
    keys, values = _pack_keys(head, tile), _pack_values(head, value_tile)
    stride = dims.round_up(head.length, tile.panel) + 16
    queries, scores = k.scratch(F32, most * depth), k.scratch(F32, most * stride)
    query_rows, score_rows = k.local(I64, most), k.local(I64, most)
    scales, sums = k.local(F32, most), k.local(F32, tile.rows * value_tile.panel)
    for r in k.loop(most):
        query_rows[r], score_rows[r] = k.address(queries + r * depth), k.address(scores + r * stride)

    for strip in k.loop(first_tile, last_tile, _STRIP):
        end = dims.minimum(strip + _STRIP, last_tile)
        first, last = (k.index(k.integer(tiles.start(t)), 0) for t in (strip, end))
        for i in k.loop(first, last):
            for d in k.vectors(depth):
                queries[(i - first) * depth + d] = head.read(head.q, i, d)

        def multiply(shape: Tile, t: Dim, rows: Pointer, length: Dim, panel: Pointer, out: Pointer, step: Dim) -> None:
            table, ahead = rows + (tiles.start(t) - first), panel.view(U8)
            k.run(tile_routine(k.target, shape), tiles.height(t), table, 1, length, panel, out, step, ahead, 0)

        for number in k.loop(dims.ceildiv(head.length, tile.panel)):
            for t in k.loop(strip, end):
                out = scores + ((tiles.start(t) - first) * stride + number * tile.panel)
                multiply(tile, t, query_rows, depth, keys + number * depth * tile.panel, out, stride)
        for i in k.loop(first, last):
            scales[i - first] = head.soften(scores + (i - first) * stride, i)
        for number in k.loop(dims.ceildiv(width, value_tile.panel)):
            panel = values + number * head.length * value_tile.panel
            for t in k.loop(strip, end):
                multiply(value_tile, t, score_rows, head.length, panel, sums, value_tile.panel)
                for r in k.loop(tiles.height(t)):
                    i = tiles.start(t) + r
                    for column in panel_columns(k, value_tile, number, width):
                        result = sums[r * value_tile.panel + column] * scales[i - first]
                        head.y.store((*head.index, i, number * value_tile.panel + column), result)
