"""Fused attention, as in FlashAttention: the matrix of scores is never stored.

Keys are taken in *blocks* of `KEYS`, counted from the first. For each query a block gives a *peak* (its largest score),
a *total* (of the weights, relative to that peak) and the weighted sums of its values. These are joined in the blocks'
order. A masked key adds zeros, and a masked block joins with a factor of 0. So a query's bits depend neither on the
other queries, nor on masked keys at the end, nor on whether masked keys are skipped, nor on which thread took a block.

A chunk has the keys of one head, or one block of them, and a run of *rows*: the queries of all heads that share those
keys. It takes a *strip* of rows at a time through a block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gearline.codegen import maths
from gearline.codegen.builder import CACHE_LINE, THREADS, Builder
from gearline.codegen.tensors import Sink, Source, Stored, broadcast_index
from gearline.codegen.values import Pointer, Val, Variable
from gearline.cpu.kernels.attention_products import Head, InPlace, Matrix, Packed, Span
from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.rows import exponentials, fold_row
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, I32, I64
from gearline.ops.attention import WIDEST_MARGIN, Attention

KEYS = 256
_STRIP = 4  # register tiles of rows
_CHUNKS_A_THREAD = 4
_MOST_PREFETCHED = 128  # elements of a query, a key or a value
LOWEST = float(np.finfo(F32).min)  # the peak of no keys. It is finite, so that a block of masked keys makes no NaN
_VANISHING = 256  # a score this far below the peak leaves no trace, whatever its value


def attention(op: Attention, k: Builder, inputs: Sequence[Source], outputs: Sequence[Sink]) -> None:
    (y,) = outputs
    for row, _, sums, _, total in _chunk(op, k, inputs, y.shape[:-1], 1).results():
        store_normalised(k, y, row, sums, total, guarded=op.guarded)


def attention_parts(op: Attention, k: Builder, inputs: Sequence[Source], y: Sink, statistics: Sink) -> None:
    for row, part, sums, peak, total in _chunk(op, k, inputs, y.shape[:-2], y.shape[-2]).results():
        statistics.store((*row, part, 0), peak)
        statistics.store((*row, part, 1), total)
        for c in k.vectors(y.shape[-1], unroll=4):
            y.store((*row, part, c), sums[c])


def join_parts(k: Builder, x: Stored, statistics: Stored, y: Sink, *, guarded: bool) -> None:
    *rows, parts, width = x.shape
    sums = k.scratch(F32, width)
    for row in k.grid(rows, parts * (width // 2 + 40)):
        peak, total = (k.variable(statistics.load((*row, 0, n))) for n in range(2))
        for c in k.vectors(width, unroll=4):
            sums[c] = x.load((*row, 0, c))
        for part in k.loop(1, parts):
            join = _Join.of(peak.get(), total.get(), *(statistics.load((*row, part, n)) for n in range(2)))
            peak.set(join.peak)
            total.set(join.total)
            _join_sums(k, sums, join.old, x.at((*row, part, 0)), join.new, width)
        store_normalised(k, y, row, sums, total.get(), guarded=guarded)


class _Join(NamedTuple):
    """The peak and total of the keys so far and one more block, and the factors that the sums of each then take."""

    peak: Val
    total: Val
    old: Val
    new: Val

    @classmethod
    def of(cls, old_peak: Val, old_total: Val, new_peak: Val, new_total: Val) -> _Join:
        peak = old_peak.k.larger(new_peak, old_peak)
        old, new = (maths.exp_nonpositive(each - peak) for each in (old_peak, new_peak))
        return cls(peak, peak.k.fma(old_total, old, new_total * new), old, new)


def _join_sums(k: Builder, sums: Pointer, old: Val, more: Pointer, new: Val, width: Dim) -> None:
    for c in k.vectors(width, unroll=4):
        sums[c] = k.fma(sums[c], old, more[c] * new)


def store_normalised(k: Builder, y: Sink, row: Shape, sums: Pointer, total: Val, *, guarded: bool) -> None:
    """If all keys are masked the total is 0, which makes NaN unless `guarded`."""
    scale = k.select(total > 0, 1 / total, 0) if guarded else 1 / total
    for c in k.vectors(y.shape[-1], unroll=4):
        y.store((*row, c), sums[c] * scale + 0)  # the addition gives all zeros one sign


class Share(NamedTuple):
    """One thread's piece of an attention: some rows of a head, and one of the `parts` of its keys."""

    head: Shape
    rows: Span
    most_rows: Dim
    part: Dim
    parts: Dim  # one, or one for each block

    @classmethod
    def of(cls, op: Attention, k: Builder, shape: Shape, parts: Dim, row_length: Dim) -> Share:
        """Cuts the kernel into chunks, for queries of this `shape`. A query and its sums take `row_length` floats."""
        *batch, queries = shape
        batch[-1:] = [heads // op.group for heads in batch[-1:]]
        tile, rows = Tile.choose(k.target, k.target.panel), queries * op.group
        tiles, tile_bytes = dims.ceildiv(rows, tile.rows), tile.rows * dims.typical(row_length) * F32.itemsize
        tallest = max(k.target.l2_bytes // 4 // max(tile_bytes, 1), _STRIP)
        wanted = dims.ceildiv(THREADS * _CHUNKS_A_THREAD, dims.maximum(dims.product(batch) * parts, 1))
        runs = dims.maximum(dims.ceildiv(tiles, tallest), dims.minimum(wanted, tiles // _STRIP))
        *index, part, run = k.chunk(*batch, parts, runs)
        index[-1:] = [group * op.group for group in index[-1:]]
        # Under a causal mask later queries take longer, and long chunks should not be the last.
        first, stop = (dims.minimum(t * tile.rows, rows) for t in k.part(tiles, runs, runs - 1 - run))
        own = Span(held(k, first), held(k, stop - first))
        return cls(tuple(index), own, dims.minimum(tiles, tallest) * tile.rows, part, parts)


def held(k: Builder, dim: Dim) -> Dim:
    """A length or position as one symbol, which keeps the algebra of the indices that use it small."""
    return dim if dims.is_static(dim) else k.index(k.integer(dim), 0)


def _chunk(op: Attention, k: Builder, inputs: Sequence[Source], shape: Shape, parts: Dim) -> Chunk:
    _, keys, values, *_ = inputs
    return Chunk(op, k, inputs, Share.of(op, k, shape, parts, keys.shape[-1] + values.shape[-1]), keys.shape[-2])


class Chunk:
    """Computes a share of an attention. `most_keys` bounds their number, and is known before the kernel starts."""

    def __init__(self, op: Attention, k: Builder, inputs: Sequence[Source], share: Share, most_keys: Dim) -> None:
        self._q, keys, values, *extras = inputs
        self._op, self._k, self._adjust = op, k, op.chain.kernel(extras)
        self._rows, self._part, self._parts = share.rows, share.part, share.parts
        self._visible = extras[-1] if op.gain is not None else None
        self._kept = extras[op.chain.extras] if op.drops else None
        tile, queries = Tile.choose(k.target, k.target.panel), self._q.shape[-2]
        self._strip, self._panel = _STRIP * tile.rows, tile.panel
        self._head = head = Head(k, share.head, keys, values)
        self._packed = Packed(head, tile, self._strip, dims.minimum(most_keys, KEYS))
        self._in_place = InPlace(head, op.group)
        # Only a model whose keys are not just its queries' can be decoding.
        self._few = k.less(queries * op.group, 2 * self._in_place.height + 1 if queries != head.length else 0)
        most, lanes = share.most_rows, k.target.lanes
        self._queries, self._sums = self._matrix(most, dims.round_up(head.depth, lanes)), self._matrix(most, head.width)
        self._peaks, self._totals = k.scratch(F32, most), k.scratch(F32, most)

    def results(self) -> Iterator[tuple[Shape, Dim, Pointer, Val, Val]]:
        """Computes the chunk, and then loops over its rows. Gives each one's index, part, sums, peak and total."""
        k, head, rows = self._k, self._head, self._rows.length
        self._begin()
        skips = self._may_skip()
        first, stop = self._keys_of(Span(0, rows), skips)
        if self._parts != 1:
            first, stop = first + self._part * KEYS, dims.select(-self._parts + 1, stop, (self._part + 1) * KEYS)
        for number in k.loop(first // KEYS, dims.ceildiv(stop := held(k, dims.minimum(stop, head.length)), KEYS)):
            block = self._overlap(Span(number * KEYS, KEYS), first, stop)
            for _ in k.where(k.negated(self._few)):
                self._packed.pack(block)
            for top in k.loop(0, rows, self._strip):
                strip = Span(top, held(k, dims.minimum(rows - top, self._strip)))
                keys = self._overlap(block, *self._keys_of(strip, skips)) if self._visible else block
                for _ in k.where(k.less(0, keys.length)):
                    self._attend(strip, block, keys)
        for r in k.loop(rows):
            yield self._index(r), self._part, self._sums.row(r), self._peaks[r], self._totals[r]

    def _overlap(self, keys: Span, first: Dim, stop: Dim) -> Span:
        first, stop = held(self._k, dims.maximum(keys.first, first)), dims.minimum(keys.first + keys.length, stop)
        return Span(first, held(self._k, dims.maximum(stop - first, 0)))

    def _matrix(self, rows: Dim, stride: Dim) -> Matrix:
        return Matrix(self._k.scratch(F32, rows * stride), stride)

    def _index(self, row: Dim) -> Shape:
        """The leading axes and the query of one of the chunk's rows."""
        row, index, group = self._rows.first + row, self._head.index, self._op.group
        return *index[:-1], *(first + row % group for first in index[-1:]), row // group

    def _begin(self) -> None:
        k, head = self._k, self._head
        for r in k.loop(self._rows.length):
            self._peaks[r] = LOWEST
            self._totals[r] = k.less(head.length, 1).to(F32)  # no keys at all give zeros
            for c in k.vectors(head.width, unroll=4):
                self._sums.row(r)[c] = 0
            for d in k.vectors(head.depth, unroll=4):
                value = k.or_else(k.spread(self._q.load(broadcast_index((*self._index(r), d), self._q.shape))), 0)
                with k.unmasked():
                    self._queries.row(r)[d] = value

    def _attend(self, strip: Span, block: Span, keys: Span) -> None:
        """Joins these keys of a block to what a strip has so far. Each stage is a loop, so that its rows overlap."""
        k, head, few, (top, rows) = self._k, self._head, self._few, strip
        scores, sums = self._matrix(self._strip, KEYS + 16), self._matrix(self._strip, self._packed.padded_width)
        peaks, totals, old, new = (k.local(F32, self._strip) for _ in range(4))
        queries = self._queries._replace(start=self._queries.row(top))
        for _ in k.where(few):
            self._in_place.score(queries, rows, keys, scores)
        for _ in k.where(k.negated(few)):
            self._packed.score(queries, rows, block, keys, scores)
        for r in k.loop(rows):
            peaks[r] = self._adjusted_peak(scores.row(r), self._index(top + r), keys)
        for r in k.loop(rows):
            self._prefetch_next_head(self._index(top + r))
            totals[r] = total = k.across(exponentials(k, scores.row(r), keys.length, peaks[r]), Val.__add__)
            for _ in k.where(total.ne(total)) if self._op.guarded else ():  # zeros, which still show an infinite value
                peaks[r] = LOWEST
                for key in k.vectors(KEYS):
                    scores.row(r)[key] = 0
            if self._kept:
                for key in k.vectors(keys.length):
                    kept = self._kept.load(broadcast_index((*self._index(top + r), keys.first + key), self._kept.shape))
                    scores.row(r)[key] = k.select(kept, scores.row(r)[key], 0)
        for r in k.vectors(rows):
            join = _Join.of(self._peaks[top + r], self._totals[top + r], peaks[r], totals[r])
            self._peaks[top + r], self._totals[top + r], old[r], new[r] = join
        for _ in k.where(few):
            self._in_place.weigh(scores, rows, keys, sums)
        for _ in k.where(k.negated(few)):
            self._packed.weigh(scores, rows, block, keys, sums)
        for r in k.loop(rows):
            _join_sums(k, self._sums.row(top + r), old[r], sums.row(r), new[r], head.width)

    def _prefetch_next_head(self, row: Shape) -> None:
        """A head has a few cache lines of each token, too far apart for the processor to see what comes next."""
        head, line = self._head, CACHE_LINE // F32.itemsize
        if len(row) < 2 or self._op.group > 1 or self._q.shape[-2] != head.length or head.keys_are_columns:
            return
        for x in self._q, head.keys, head.values:
            for start in range(0, min(dims.typical(x.shape[-1]), _MOST_PREFETCHED), line):
                x.prefetch(broadcast_index((*row[:-2], row[-2] + 1, row[-1], start), x.shape))

    def _adjusted_peak(self, scores: Pointer, row: Shape, keys: Span) -> Val:
        """Takes a row of scores through the chain in place, and gives the largest."""
        k = self._k

        def adjusted(i: Dim) -> Val:
            score = self._adjust((*row, keys.first + i), raw := scores[i])
            if score is not raw:
                with k.unmasked():
                    scores[i] = score
            return score

        return fold_row(k, keys.length, F32, LOWEST, k.larger, adjusted)

    def _visible_keys(self, row: Dim, field: int) -> Val:
        assert self._visible
        return self._visible.load(broadcast_index((*self._index(row), field), self._visible.shape))

    def _keys_of(self, rows: Span, skips: Val) -> tuple[Dim, Dim]:
        """The start, at a panel, and the end of the keys that these rows need."""
        k, length = self._k, self._head.length
        if not self._visible:
            return 0, length
        first, stop = (k.variable(k.select(skips, k.integer(a), k.integer(b))) for a, b in ((length, 0), (0, length)))
        with k.when(skips):
            for r in k.loop(rows.first, rows.first + rows.length):
                first.set(k.smaller(first, self._visible_keys(r, 0)))
                stop.set(k.larger(stop, self._visible_keys(r, 1)))
        return k.index(first.get(), 0) // self._panel * self._panel, k.index(stop.get(), 0)

    def _may_skip(self) -> Val:
        """Whether some keys are hidden, and leaving them out is sure to change nothing.

        It would if one of them or of their values were not finite, or if a score could make up for a finite mask. A
        score is at most `sum |query| * max |key|`. That takes a look at all keys, which only many queries repay.
        """
        k, head, lanes = self._k, self._head, self._k.target.lanes
        skips = k.variable(k.less(0, 0))
        if not self._visible or self._op.gain is None:
            return skips.get()

        def larger_size(most: Variable, x: Val) -> None:
            most.set(k.larger(most, k.or_else(x.view(I32) & 0x7FFFFFFF, 0)))  # as bits, NaN is the largest

        def largest(most: Variable) -> Val:
            return k.across(most.get(), k.larger).view(F32)

        narrowest, margin = k.variable(k.integer(head.length)), k.variable(k.constant(WIDEST_MARGIN, I64))
        for r in k.loop(self._rows.length):
            narrowest.set(k.smaller(narrowest, self._visible_keys(r, 1) - self._visible_keys(r, 0)))
            margin.set(k.smaller(margin, self._visible_keys(r, 2)))
        worthwhile = narrowest.get() <= k.integer(head.length - self._panel)
        for _ in k.where(k.all_of(k.negated(self._few), k.less(self._parts, 2), worthwhile)):
            queries, keys, values = (k.variable(k.constant(0, I32, lanes)) for _ in range(3))
            for r in k.loop(self._rows.length):
                row = self._queries.row(r)
                size = fold_row(k, head.depth, F32, 0, Val.__add__, lambda d: k.intrinsic("fabs", row[d]))
                larger_size(queries, size)
            if head.keys_are_columns:
                for d in k.loop(head.depth):
                    for key in k.vectors(head.length):
                        larger_size(keys, head.read(head.keys, key, d))
            for key in k.loop(head.length):
                for d in () if head.keys_are_columns else k.vectors(head.depth):
                    larger_size(keys, head.read(head.keys, key, d))
                for c in k.vectors(head.width):
                    larger_size(values, head.read(head.values, key, c))
            reach = largest(queries) * largest(keys) * (2 * self._op.gain)
            skips.set((reach + _VANISHING < margin.get().to(F32)) & (largest(values) < math.inf))
        return skips.get()
