"""Fused attention with an online softmax, as in FlashAttention: the matrix of scores is never stored.

A chunk is one head and a block of queries. It packs a block of keys and values as panels, and then takes a strip of
queries at a time through scores, softmax and the weighted sum. When a later block has a larger score, the sums so far
are scaled down to match. Where there are too few queries to repay packing, as in decoding, it reads keys and values in
place.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gearline.codegen import maths
from gearline.codegen.builder import THREADS, Builder
from gearline.codegen.tensors import Index, Sink, Source, broadcast_index
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.gemm import panel_columns
from gearline.cpu.kernels.microkernel import Rows, RowTiles, Tile, call_microkernel
from gearline.cpu.kernels.rows import exponentials, fold_row
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, I64

_STRIP = 4  # register tiles of queries
_KEYS = 256
_CHUNKS_A_THREAD = 4
_LOWEST = float(np.finfo(F32).min)
_FEW_QUERIES = 2


def attention(
    k: Builder, q: Source, keys: Source, v: Source, y: Sink, adjust: Callable[[Index, Val], Val], *, guarded: bool
) -> None:
    *batch, queries, _ = y.shape
    tile = Tile.choose(k.target, k.target.panel)
    tiles = RowTiles(queries, tile.rows)
    tile_bytes = tile.rows * dims.typical(q.shape[-1] + v.shape[-1]) * F32.itemsize
    tallest = max(k.target.l2_bytes // 3 // max(tile_bytes, 1), _STRIP)
    wanted = dims.ceildiv(THREADS * _CHUNKS_A_THREAD, dims.maximum(dims.product(batch), 1))
    blocks = dims.maximum(dims.ceildiv(tiles.count, tallest), dims.minimum(wanted, tiles.count // _STRIP))
    *index, block = k.chunk(*batch, blocks)
    head = _Head(k, tuple(index), q, keys, v, y, adjust, guarded)
    # Only a model whose keys are not just its queries' can be decoding.
    few = k.less(queries, _FEW_QUERIES + 1 if queries != head.length else 0)
    for _ in k.where(few):
        _in_place(head)
    for _ in k.where(k.negated(few)):
        _packed(head, tile, tiles, *k.part(tiles.count, blocks, block), dims.minimum(tiles.count, tallest) * tile.rows)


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

    @property
    def keys_are_columns(self) -> bool:
        """Whether neighbouring keys lie side by side in memory, and not the elements of one key."""
        rank = len(self.keys.shape)
        return 1 not in self.keys.shape[-2:] and self.keys.merges(rank - 1, rank - 2)

    def read(self, x: Source, row: Dim, column: Dim) -> Val:
        return self.k.spread(x.load(broadcast_index((*self.index, row, column), x.shape)))

    def peak(self, row: Pointer, query: Dim, first_key: Dim, count: Dim) -> Val:
        """Adjusts a row of scores in place, and gives the largest."""
        k = self.k

        def adjusted(i: Dim) -> Val:
            score = self.adjust((*self.index, query, first_key + i), raw := row[i])
            if score is not raw:
                with k.unmasked():
                    row[i] = score
            return score

        return fold_row(k, count, F32, _LOWEST, k.larger, adjusted)

    def scale(self, total: Val) -> Val:
        """The factor that normalises numerators with this sum. If all keys are masked it is infinite, making NaN."""
        return self.k.select(~(total > 0) if self.guarded else self.k.less(self.length, 1), 0, 1 / total)


def _score(head: _Head, query: Pointer, row: Pointer) -> None:
    """Multiplies one query by all keys, in the order in which those lie in memory."""
    k, depth = head.k, head.q.shape[-1]
    if head.keys_are_columns:
        for key in k.vectors(head.length):
            row[key] = 0
        for d in k.loop(depth):
            factor = query[d]
            for key in k.vectors(head.length):
                row[key] = k.fma(factor, head.read(head.keys, key, d), row[key])
        return
    for key in k.loop(head.length):
        total = k.variable(k.spread(k.constant(0, F32)))
        for d in k.vectors(depth, unroll=8):
            total += k.or_else(query[d] * head.read(head.keys, key, d), 0)
        row[key] = k.across(total.get(), Val.__add__)


def _in_place(head: _Head) -> None:
    k, depth, lanes = head.k, head.q.shape[-1], head.k.target.lanes
    query, row = k.scratch(F32, depth), k.scratch(F32, dims.round_up(head.length, lanes))
    zero = k.spread(k.constant(0, F32))
    for i in k.loop(head.q.shape[-2]):
        for d in k.vectors(depth):
            query[d] = head.read(head.q, i, d)
        _score(head, query, row)
        whole = k.across(exponentials(k, row, head.length, head.peak(row, i, 0, head.length)), Val.__add__)
        for _ in k.where(whole.ne(whole)) if head.guarded else ():
            for key in k.vectors(dims.round_up(head.length, lanes)):
                row[key] = 0
        scale, width = head.scale(whole), head.v.shape[-1]
        group = next((n for n in (8, 4, 2) if width % (n * lanes) == 0), 1)  # vectors that are summed side by side
        for start in k.vectors(width) if group == 1 else (c + k.lane for c in k.loop(0, width, group * lanes)):
            totals = [k.variable(zero) for _ in range(group)]
            for key in k.loop(head.length):
                for n, total in enumerate(totals):
                    total.set(k.fma(row[key], head.read(head.v, key, start + n * lanes), total))
            for n, total in enumerate(totals):
                head.y.store((*head.index, i, start + n * lanes), total.get() * scale)


def _pack_keys(head: _Head, tile: Tile, packed: Pointer, first: Dim, count: Dim) -> None:
    """Packs keys as panels, transposing a square of vectors at a time. Scores of the padding are not read."""
    k, lanes, depth = head.k, tile.lanes, head.q.shape[-1]
    if head.keys_are_columns:
        for d in k.loop(depth):
            for number in k.loop(dims.ceildiv(count, tile.panel)):
                for key in panel_columns(k, tile, number, count):
                    value = head.read(head.keys, first + number * tile.panel + key, d)
                    packed[(number * depth + d) * tile.panel + key] = value
        return
    square = k.local(F32, lanes * lanes)
    for number in k.loop(dims.ceildiv(count, tile.panel)):
        for d in k.vectors(depth):
            for v in k.loop(dims.minimum(dims.ceildiv(count, lanes) - number * tile.vectors, tile.vectors)):
                for r in k.loop(lanes):
                    key = first + dims.minimum(number * tile.panel + v * lanes + r, count - 1)
                    value = head.read(head.keys, key, d)
                    with k.unmasked():
                        square[r * lanes + k.lane] = value
                with k.unmasked():  # what a last part vector writes too much, the next panel overwrites
                    for r, column in enumerate(k.transpose([square[r * lanes + k.lane] for r in range(lanes)])):
                        packed[(number * depth + d - k.lane + r) * tile.panel + v * lanes + k.lane] = column


def _pack_values(head: _Head, tile: Tile, packed: Pointer, first: Dim, count: Dim) -> None:
    k, width = head.k, head.v.shape[-1]
    for key in k.loop(count):
        for number in k.loop(dims.ceildiv(width, tile.panel)):
            for column in panel_columns(k, tile, number, width):
                value = head.read(head.v, first + key, number * tile.panel + column)
                packed[(number * count + key) * tile.panel + column] = value


class _OnlineSoftmax:
    """Each query's running state over the keys so far: its largest score, and each lane's sum of numerators."""

    def __init__(self, head: _Head, queries: Dim, strip: int) -> None:
        self._head, k = head, head.k
        self._peaks = k.scratch(F32, queries + k.target.lanes)
        self._totals = k.scratch(F32, queries * k.target.lanes)
        self._new_peaks, self._factors = (k.local(F32, strip + k.target.lanes) for _ in range(2))

    def begin(self, i: Dim) -> None:
        k = self._head.k
        self._peaks[i] = _LOWEST  # finite, so that a block of masked keys makes no NaN
        self._totals[i * k.target.lanes + k.lane] = 0

    def update(self, scores: Pointer, stride: Dim, first: Dim, rows: Dim, corner: Shape, keys: Dim) -> Pointer:
        """Turns rows of scores into numerators. It gives the factors by which the earlier ones have shrunk.

        Each stage is a loop of its own, so that the processor can overlap the rows.
        """
        head, k = self._head, self._head.k
        for r in k.loop(rows):
            self._new_peaks[r] = head.peak(scores + r * stride, corner[0] + r, corner[1], keys)
        for r in k.vectors(rows):
            peak = k.larger(self._new_peaks[r], old := self._peaks[first + r])
            self._peaks[first + r], self._factors[r] = peak, maths.exp_nonpositive(old - peak)
        for r in k.loop(rows):
            totals = self._totals + (first + r) * k.target.lanes
            added = exponentials(k, scores + r * stride, keys, self._peaks[first + r])
            totals[k.lane] = k.fma(totals[k.lane], self._factors[r], added)
        return self._factors

    def total(self, i: Dim) -> Val:
        k = self._head.k
        return k.across(self._totals[i * k.target.lanes + k.lane], Val.__add__)


def _packed(head: _Head, tile: Tile, tiles: RowTiles, first_tile: Dim, last_tile: Dim, most_queries: Dim) -> None:
    k, depth, width, strip = head.k, head.q.shape[-1], head.v.shape[-1], _STRIP * tile.rows
    value_tile = Tile.choose(k.target, width)
    value_tile = replace(value_tile, rows=tile.rows) if value_tile.rows >= tile.rows else tile
    padded_width, most_keys = dims.round_up(width, value_tile.panel), dims.minimum(head.length, _KEYS)
    stride = dims.round_up(_KEYS, tile.panel) + 16
    keys = k.scratch(F32, dims.round_up(most_keys, tile.panel) * depth + tile.lanes * tile.panel)
    values, scores = k.scratch(F32, most_keys * padded_width), k.scratch(F32, strip * stride)
    queries, sums = k.scratch(F32, most_queries * depth), k.scratch(F32, most_queries * padded_width)
    query_rows, score_rows = k.scratch(I64, most_queries), k.local(I64, strip)
    softmax = _OnlineSoftmax(head, most_queries, strip)

    def place(t: Dim) -> Dim:
        return k.index(k.integer(tiles.start(t) - first), 0)

    first = k.index(k.integer(tiles.start(first_tile)), 0)
    for r in k.loop(strip):
        score_rows[r] = k.address(scores + r * stride)
    for i in k.loop(place(last_tile)):
        query_rows[i] = k.address(queries + i * depth)
        softmax.begin(i)
        for d in k.vectors(depth, unroll=4):
            queries[i * depth + d] = head.read(head.q, first + i, d)

    for block in k.loop(dims.maximum(dims.ceildiv(head.length, _KEYS), 1)):
        first_key, count = block * _KEYS, dims.minimum(head.length - block * _KEYS, _KEYS)
        _pack_keys(head, tile, keys, first_key, count)
        _pack_values(head, value_tile, values, first_key, count)
        for start in k.loop(first_tile, last_tile, _STRIP):
            end = dims.minimum(start + _STRIP, last_tile)
            top, rows = place(start), k.index(k.integer(tiles.start(end) - tiles.start(start)), 0)
            for number in k.loop(dims.ceildiv(count, tile.panel)):
                for t in k.loop(start, end):
                    at, panel = place(t), keys + number * depth * tile.panel
                    out = scores + ((at - top) * stride + number * tile.panel)
                    call_microkernel(k, tile, Rows(tiles.height(t), query_rows + at, depth), panel, out, stride)
            factors = softmax.update(scores, stride, top, rows, (first + top, first_key), count)
            for _ in k.where(k.less(0, block)):
                for r in k.loop(rows):
                    row, factor = sums + (top + r) * padded_width, factors[r]
                    for c in k.vectors(padded_width, unroll=4):
                        row[c] = row[c] * factor
            for number in k.loop(padded_width // value_tile.panel):
                for t in k.loop(start, end):
                    at, panel = place(t), values + number * count * value_tile.panel
                    out = sums + (at * padded_width + number * value_tile.panel)
                    weights = Rows(tiles.height(t), score_rows + (at - top), count)
                    call_microkernel(k, value_tile, weights, panel, out, padded_width, onto=block)

    for i in k.loop(place(last_tile)):
        row, total = sums + i * padded_width, softmax.total(i)
        for _ in k.where(total.ne(total)) if head.guarded else ():
            _weigh_by_zeros(head, row)
        scale = head.scale(total)
        for c in k.vectors(width, unroll=4):
            head.y.store((*head.index, first + i, c), row[c] * scale)


def _weigh_by_zeros(head: _Head, row: Pointer) -> None:
    """The sums for a row of the softmax that counts as zeros. They are NaN where a value is not finite."""
    k = head.k
    for c in k.vectors(head.v.shape[-1]):
        row[c] = 0
        for key in k.loop(head.length):
            row[c] = k.fma(head.read(head.v, key, c), 0, row[c])
