"""The backward pass of fused attention. It computes the weights again, so the forward pass keeps nothing for it.

A chunk is one head, and takes a *strip* of queries at a time through all keys. With the weights `p`, the gradient `g`
of the result and that of the weights, `dp = g @ v'`, the scores have the gradient `ds = p * (dp - sum(p * dp))`. Then

    dq = ds @ k        dk' += q' @ ds        dv' += g' @ p

The last two are summed transposed, so that `ds` and `p` serve as panels as they are. Panels of keys at either end,
whose weights are 0 for the whole strip, as under a causal mask, are left out of all products but the first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from gearline.codegen.builder import CACHE_LINE, Builder
from gearline.codegen.tensors import Sink, Source, broadcast_index
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.attention import LOWEST, held
from gearline.cpu.kernels.attention_products import Head, Matrix, Packed, Span
from gearline.cpu.kernels.gemm import panel_columns
from gearline.cpu.kernels.microkernel import Rows, Tile, call_microkernel
from gearline.cpu.kernels.rows import exponentials, fold_row
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, I32, I64, Array, working
from gearline.ops.attention import Attention, AttentionGradient, by_token
from gearline.ops.elementwise import Map

Store = Callable[[int, Shape, Val], None]  # takes an element of the gradient of the queries, keys or values

_STRIP = 64
_MOST_PREFETCHED = 128  # elements of a token


def attention_gradient(op: AttentionGradient, k: Builder, inputs: Sequence[Source], outputs: Sequence[Sink]) -> None:
    dy, _, keys, *_ = inputs
    head = k.chunk(*dy.shape[:-2])
    head_gradients(op.attention, k, inputs, head, keys.shape[-2], lambda n, at, x: outputs[n].store(by_token(at), x))


def head_gradients(
    op: Attention, k: Builder, inputs: Sequence[Source], head: Shape, most_keys: Dim, store: Store
) -> None:
    """`most_keys` bounds their number, and is known before the kernel starts."""
    _Backward(op, k, inputs, head, most_keys).run(store)


class _Backward:
    def __init__(self, op: Attention, k: Builder, inputs: Sequence[Source], index: Shape, most_keys: Dim) -> None:
        self._dy, self._q, keys, values, *self._extras = inputs
        self._op, self._k, self._index, self._tokens = op, k, index, inputs[:4]
        self._tile = tile = Tile.choose(k.target, k.target.panel)
        self._all = Span(0, keys.shape[-2])
        self._keys, self._values = (Packed(Head(k, index, x, x), tile, _STRIP, most_keys) for x in (keys, values))
        self._room = dims.round_up(most_keys, tile.panel) + 16  # so that rows fall into different cache sets

    def _matrix(self, rows: Dim, stride: Dim) -> Matrix:
        """Whole squares of vectors, so that it can be transposed."""
        rows, stride = (dims.round_up(n, self._k.target.lanes) for n in (rows, stride))
        return Matrix(self._k.scratch(F32, rows * stride), stride)

    def run(self, store: Store) -> None:
        k, everything, queries = self._k, self._all, self._dy.shape[-2]
        depth, width = self._q.shape[-1], self._dy.shape[-1]
        dk, dv = (self._matrix(n, self._room) for n in (depth, width))
        for total, height in (dk, depth), (dv, width):
            for row in k.loop(height):
                for key in k.vectors(dims.round_up(everything.length, self._tile.panel)):
                    total.row(row)[key] = 0
        self._keys.pack(everything)
        self._values.pack(everything)
        scores, weights, slopes = (self._matrix(_STRIP, self._room) for _ in range(3))
        dq = self._matrix(_STRIP, self._keys.padded_width)
        for top in k.loop(0, queries, _STRIP):
            strip = Span(top, held(k, dims.minimum(queries - top, _STRIP)))
            q, g = self._fetch(self._q, strip), self._fetch(self._dy, strip)
            self._keys.score(q, strip.length, everything, everything, scores)
            live = self._softmax(strip, scores, weights)
            own = slopes._replace(start=slopes.start + live.first)
            self._values.score(g, strip.length, everything, live, own)
            ds, p = self._back_to_scores(strip, live, scores, weights, slopes)
            self._keys.weigh(own, strip.length, everything, live, dq)
            self._store(functools.partial(store, 0), dq, strip, depth)
            self._add_product(dk, q, strip.length, depth, ds, live)
            self._add_product(dv, g, strip.length, width, p, live)
        for n, (total, length) in enumerate(((dk, depth), (dv, width)), 1):
            for first in k.loop(0, everything.length, _STRIP):
                keys = Span(first, held(k, dims.minimum(everything.length - first, _STRIP)))
                rows = self._matrix(_STRIP, length)
                self._transpose(total._replace(start=total.start + first), length, keys.length, rows)
                self._store(functools.partial(store, n), rows, keys, length)

    def _fetch(self, x: Source, strip: Span) -> Matrix:
        k, rows = self._k, self._matrix(_STRIP, x.shape[-1])
        for r in k.loop(strip.length):
            for c in k.vectors(x.shape[-1], unroll=4):
                rows.row(r)[c] = x.load(broadcast_index((*self._index, strip.first + r, c), x.shape))
        return rows

    def _store(self, store: Callable[[Shape, Val], None], x: Matrix, rows: Span, columns: Dim) -> None:
        for r in self._k.loop(rows.length):
            for c in self._k.vectors(columns, unroll=4):
                store((*self._index, rows.first + r, c), x.row(r)[c])

    def _transpose(self, x: Matrix, rows: Dim, columns: Dim, y: Matrix) -> None:
        k, lanes = self._k, self._k.target.lanes
        for top in k.loop(0, rows, lanes):
            for left in k.loop(0, columns, lanes):
                for i, vector in enumerate(k.transpose([x.row(top + i)[left + k.lane] for i in range(lanes)])):
                    y.row(left + i)[top + k.lane] = vector

    def _prefetch_next_head(self, token: Dim) -> None:
        """A head has a few cache lines of each token, too far apart for the processor to see what comes next."""
        for x in self._tokens if self._index else ():
            for start in range(0, min(dims.typical(x.shape[-1]), _MOST_PREFETCHED), CACHE_LINE // F32.itemsize):
                x.prefetch(broadcast_index((*self._index[:-1], self._index[-1] + 1, token, start), x.shape))

    def _extras_at(self, query: Dim, key: Dim) -> list[Val]:
        return [x.load(broadcast_index((*self._index, query, key), x.shape)) for x in self._extras]

    def _softmax(self, strip: Span, scores: Matrix, weights: Matrix) -> Span:
        """Gives the keys from the first to the last panel in which some weight is not 0."""
        k, length, panel = self._k, self._all.length, self._tile.panel
        seen, peaks, totals = k.scratch(I32, self._room), k.local(F32, _STRIP), k.local(F32, _STRIP)
        for key in k.vectors(dims.round_up(length, panel)):
            seen[key] = 0
        for r in k.loop(strip.length):

            def adjusted(key: Dim) -> Val:
                score = self._op.chain.apply(scores.row(r)[key], self._extras_at(strip.first + r, key), Map.apply)
                with k.unmasked():
                    weights.row(r)[key] = score
                return score

            peaks[r] = fold_row(k, length, F32, LOWEST, k.larger, adjusted)
        for r in k.loop(strip.length):
            self._prefetch_next_head(strip.first + r)
            totals[r] = k.across(exponentials(k, weights.row(r), length, peaks[r]), Val.__add__)
        for r in k.loop(strip.length):
            total = totals[r]
            for key in k.vectors(length):
                p = weights.row(r)[key] * (1 / total)
                weights.row(r)[key] = p = k.select(total > 0, p, 0) if self._op.guarded else p
                seen[key] = seen[key] | p.view(I32)
        first, stop = k.variable(k.integer(length)), k.variable(k.integer(0))
        for start in k.loop(0, length, panel):
            bits = functools.reduce(Val.__or__, (seen[start + i + k.lane] for i in range(0, panel, k.target.lanes)))
            with k.when(k.any(bits.ne(0))):
                first.set(k.smaller(first, k.integer(start)))
                stop.set(k.integer(dims.minimum(start + panel, length)))
        start = k.index(k.smaller(first, stop), 0) // panel * panel
        return Span(start, held(k, k.index(stop.get(), 0) - start))

    def _back_to_scores(
        self, strip: Span, live: Span, scores: Matrix, weights: Matrix, slopes: Matrix
    ) -> tuple[Pointer, Pointer]:
        """Turns `dp` into `ds`, in place. Gives the panels of `ds`, and those of the weights that dropout has kept."""
        k, op, tile, dtypes = self._k, self._op, self._tile, [x.dtype for x in self._extras]
        ds_panels, p_panels = (k.scratch(F32, _STRIP * self._room) for _ in range(2))
        means = k.local(F32, _STRIP)

        def number_of(x: Array) -> Val:
            return k.constant(x.item(), working(x.dtype))

        def kept(r: Dim, key: Dim) -> Val:
            p = weights.row(r)[key]
            return k.select(self._extras_at(strip.first + r, key)[-1], p, 0) if op.drops else p

        for r in k.loop(strip.length):
            means[r] = fold_row(
                k, live.length, F32, 0, Val.__add__, lambda i: kept(r, live.first + i) * slopes.row(r)[live.first + i]
            )
        for r in k.loop(strip.length):
            mean = means[r]
            for number in k.loop(dims.ceildiv(live.length, tile.panel)):
                for column in panel_columns(k, tile, number, live.length, unroll=False):
                    key, place = live.first + number * tile.panel + column, (number * _STRIP + r) * tile.panel + column
                    p_panels[place] = p = kept(r, key)
                    slope = p * slopes.row(r)[key] - weights.row(r)[key] * mean
                    operands = scores.row(r)[key], slope, *self._extras_at(strip.first + r, key)
                    slope = op.chain.gradient(operands, dtypes, Map.apply, number_of)
                    slopes.row(r)[key] = ds_panels[place] = slope
        return ds_panels, p_panels

    def _add_product(self, total: Matrix, x: Matrix, rows: Dim, columns: Dim, panels: Pointer, live: Span) -> None:
        """`total += x' @ panels`."""
        k, tile = self._k, self._tile
        self._transpose(x, rows, columns, turned := self._matrix(columns, _STRIP))
        table = k.scratch(I64, columns)
        for c in k.loop(columns):
            table[c] = k.address(turned.row(c))
        for number in k.loop(dims.ceildiv(live.length, tile.panel)):
            for c in k.loop(0, columns, tile.rows):
                left, out = Rows(dims.minimum(columns - c, tile.rows), table + c, rows), total.row(c) + live.first
                panel = panels + number * _STRIP * tile.panel
                call_microkernel(k, tile, left, panel, out + number * tile.panel, total.stride, onto=1)
