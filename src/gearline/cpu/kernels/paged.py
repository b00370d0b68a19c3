"""The kernels of `ops/paged.py`. The arithmetic is that of `attention.py`, with its order of sums.

Spans, lengths and the numbers of pages come from the caller, and are clamped so that no read leaves its buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gearline.codegen import maths
from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Sink, Source, Stored, broadcast_index
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.attention import KEYS, Chunk, Share, store_normalised
from gearline.cpu.kernels.attention_products import Span
from gearline.cpu.kernels.rows import fold_row
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import BOOL, F32, I8, I32, DType
from gearline.ops.attention import Attention
from gearline.ops.indices import checked_index
from gearline.ops.paged import LARGEST_CODE, PagedAttention, PageFormat, StorePages
from gearline.program.steps import PAGE


def store_pages(op: StorePages, k: Builder, inputs: Sequence[Any], outputs: Sequence[Stored]) -> None:
    (pool, slots, keys, values), form = inputs, op.format
    for row, head in k.grid(keys.shape[:2], 4 * form.depth + form.width):
        slot = checked_index(k, slots.load((row,)), 0, pool.shape[0] * PAGE)
        start, place = pool.at((slot // PAGE, head * form.head_bytes)), slot % PAGE
        column = start.view(form.dtype) + place
        staged = k.local(form.dtype, form.depth)  # a vector would be scattered one lane at a time, with a test for each
        scales = (start + form.scales_at).view(F32) + place
        _encode(k, lambda d: keys.load((row, head, d)), form.depth, staged, scales)
        for d in k.loop(form.depth):
            column[d * PAGE] = staged[d]
        own = (start + form.values_at).view(form.dtype) + place * form.width
        _encode(k, lambda c: values.load((row, head, c)), form.width, own, scales + PAGE)
        outputs[0].store((row, head), k.constant(True, BOOL))


def _encode(k: Builder, read: Callable[[Dim], Val], length: int, target: Pointer, scale: Pointer) -> None:
    row = k.local(F32, length) if target.dtype == I8 else target
    for i in k.vectors(length, unroll=2):
        row[i] = read(i)
    if target.dtype == I8:
        scale[0] = step = (
            fold_row(k, length, F32, 0, maths.maximum, lambda i: k.intrinsic("fabs", row[i])) / LARGEST_CODE
        )
        for i in k.vectors(length):
            target[i] = k.intrinsic("rint", row[i] / k.larger(step, float(np.finfo(F32).tiny))).to(I32).to(I8)


@dataclass(frozen=True)
class _View:
    """A tensor as one span sees it: `[1, heads, queries or keys, n]`."""

    shape: Shape
    load: Callable[[Index], Val]
    dtype: DType = F32
    in_columns: bool = False

    def merges(self, outer: int, inner: int) -> bool:
        return self.in_columns

    def prefetch(self, index: Index) -> None:
        """`_Pages` does its own."""


def _clamped(k: Builder, value: Val, most: Dim) -> Dim:
    return k.index(k.smaller(k.larger(value, 0), k.integer(most)), 0, below=most + 1)


class _Pages:
    """The keys and values of one head of one span. Its loads are `invariant`, so that they leave the inner loops.

    Pages are too short and too scattered for the processor's prefetchers. So reading a block's keys prefetches its
    values, and reading those prefetches the next block's keys.
    """

    def __init__(self, k: Builder, form: PageFormat, pool: Stored, table: Stored, span: Dim, head: Dim) -> None:
        self._k, self._form, self._pool, self._table, self._span, self._head = k, form, pool, table, span, head

    def key(self, index: Index) -> Val:
        """A vector of keys starts at a multiple of the lanes, so all of it lies in one page and can be read."""
        k, form = self._k, self._form
        start, place = self._find(index[-2] - k.lane)
        k.prefetch((start + form.values_at).view(form.dtype) + (index[-1] * PAGE + place), level=2)
        with k.unmasked():
            return self._decoded((start.view(form.dtype) + place)[index[-1] * PAGE + k.lane], start, place + k.lane)

    def value(self, index: Index) -> Val:
        k, form, (start, place) = self._k, self._form, self._find(index[-2])
        later, _ = self._find(index[-2] + KEYS)
        k.prefetch(later.view(form.dtype) + (place * form.width + index[-1] - k.lane), level=2)
        row = (start + form.values_at).view(form.dtype) + place * form.width
        return self._decoded(row[index[-1]], start, PAGE + place)

    def _find(self, key: Dim) -> tuple[Pointer, Dim]:
        """The start of the head in the page of a key, and the key's place in it."""
        k, number = self._k, self._k.integer(key)
        column = _clamped(k, number >> (PAGE.bit_length() - 1), self._table.shape[1] - 1)
        page = _clamped(k, k.invariant(self._table.at((self._span, column))), self._pool.shape[0] - 1)
        return self._pool.at((page, self._head * self._form.head_bytes)), k.index(number & (PAGE - 1), 0, below=PAGE)

    def _decoded(self, x: Val, start: Pointer, scale: Dim) -> Val:
        return x.to(F32) * (start + self._form.scales_at).view(F32)[scale] if x.dtype == I8 else x


class _PagedChunk(Chunk):
    """Skips all hidden keys with no proof that they add nothing, which would have to read them."""

    def __init__(self, op: Attention, k: Builder, inputs: Sequence[Source], share: Share, most_keys: Dim) -> None:
        super().__init__(op, k, inputs, share._replace(parts=1), most_keys)
        self._own_keys = share.part * KEYS, dims.select(1 - share.parts, most_keys, (share.part + 1) * KEYS)

    def _may_skip(self) -> Val:
        return self._k.less(0, 1)

    def _keys_of(self, rows: Span, skips: Val) -> tuple[Dim, Dim]:
        (first, stop), k = super()._keys_of(rows, skips), self._k
        first, stop = dims.maximum(first, self._own_keys[0]), dims.minimum(stop, self._own_keys[1])
        return k.index(k.integer(first), 0), k.index(k.integer(stop), 0)


def _results(
    op: PagedAttention, k: Builder, inputs: Sequence[Any], parts: Dim
) -> Iterator[tuple[Shape, Dim, Pointer, Val, Val]]:
    """As `Chunk.results`. Chunks are cut for the longest span, so those of a shorter one may be empty."""
    q, pool, _, spans, table, lengths, *extras = inputs
    (total, heads, _), form, most_keys = q.shape, op.format, table.shape[1] * PAGE
    inner = replace(op.attention, gain=1)  # which says that the last input is `VisibleKeys`
    share = Share.of(inner, k, (table.shape[0], heads, op.longest), parts, form.depth + form.width)
    span, head = share.head
    start = _clamped(k, spans.load((span,)), total)
    count = _clamped(k, spans.load((span + 1,)) - k.integer(start), total - start)
    length = _clamped(k, lengths.load((span,)), most_keys)
    rows = Span(share.rows.first, _clamped(k, k.integer(count * inner.group - share.rows.first), share.rows.length))

    def own_rows(x: Source) -> Source:
        def load(index: Index) -> Val:
            return x.load(broadcast_index((start + index[2], index[1], index[3]), x.shape))

        return _View((1, heads, count, x.shape[2]), load, x.dtype)

    for _ in k.where(k.less(0, rows.length)):
        pages = _Pages(k, form, pool, table, span, head // inner.group)
        keys = _View((1, heads, length, form.depth), pages.key, in_columns=True)
        own = own_rows(q), keys, _View((1, heads, length, form.width), pages.value), *map(own_rows, extras)
        for index, *result in _PagedChunk(inner, k, own, share._replace(rows=rows), most_keys).results():
            yield (start + index[2], index[1]), *result  # type: ignore[misc]


def paged_attention(op: PagedAttention, k: Builder, inputs: Sequence[Source], outputs: Sequence[Sink]) -> None:
    for row, _, sums, _, total in _results(op, k, inputs, 1):
        store_normalised(k, outputs[0], row, sums, total, guarded=op.attention.guarded)


def paged_parts(op: PagedAttention, k: Builder, inputs: Sequence[Source], y: Sink, statistics: Sink) -> None:
    for row, part, sums, peak, total in _results(op, k, inputs, y.shape[-2]):
        statistics.store((*row, part, 0), peak)
        statistics.store((*row, part, 1), total)
        for c in k.vectors(y.shape[-1], unroll=4):
            y.store((*row, part, c), sums[c])
