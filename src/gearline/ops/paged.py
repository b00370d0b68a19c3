"""Attention on a paged cache, as in vLLM. `program/steps.py` has the terms, and `compiler/steps.py` makes these.

Both operators take one layer's bytes of all pages, as a view of the pool.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, F32, I8, Array, DType
from gearline.ops.attention import Attention
from gearline.ops.base import Access, Anchor
from gearline.program.steps import PAGE

LARGEST_CODE = 127


@dataclass(frozen=True)
class PageFormat:
    """One layer's part of a page. Each head has its keys, `[depth, PAGE]`, and then its values, `[PAGE, width]`.

    Keys are columns, so that one query meets a vector of them with no transpose. With int8, float32 scales follow:
    one for each key, and one for each value.
    """

    dtype: DType
    heads: int
    depth: int
    width: int

    @property
    def values_at(self) -> int:
        return self.depth * PAGE * self.dtype.itemsize

    @property
    def scales_at(self) -> int:
        return (self.depth + self.width) * PAGE * self.dtype.itemsize

    @property
    def head_bytes(self) -> int:
        return self.scales_at + (2 * PAGE * F32.itemsize if self.dtype == I8 else 0)

    def views(self, pool: Array) -> list[tuple[Array, Array | None]]:
        """For keys and for values: the elements, `[pages, PAGE, heads, n]`, and the scales if there are any."""
        heads = pool.reshape(len(pool), self.heads, self.head_bytes)
        keys, values, scales = np.split(heads, [self.values_at, self.scales_at], -1)
        keys = keys.view(self.dtype).reshape(*heads.shape[:2], self.depth, PAGE).transpose(0, 3, 1, 2)
        values = values.view(self.dtype).reshape(*heads.shape[:2], PAGE, self.width).transpose(0, 2, 1, 3)
        if self.dtype != I8:
            return [(keys, None), (values, None)]
        scales = scales.view(F32).reshape(*heads.shape[:2], 2, PAGE, 1).transpose(2, 0, 3, 1, 4)
        return [(keys, scales[0]), (values, scales[1])]


@dataclass(frozen=True)
class StorePages(Anchor):
    """Writes keys and values, each `[rows, heads, n]`, to their slots in the pool, which is the first input.

    The result says nothing. An attention reads it, and so runs later.
    """

    kind = "store_pages"
    pure = False
    takes_epilogue = False

    format: PageFormat

    def access(self, position: int) -> Access:
        return (Access.ROWS, Access.OFTEN, Access.ONCE, Access.ONCE)[position]

    def infer(self, pool: Value, slots: Value, keys: Value, values: Value) -> Sequence[Type]:
        return [Type(BOOL, keys.shape[:2])]

    def evaluate(self, pool: Array, slots: Array, keys: Array, values: Array) -> Sequence[Array]:
        place = np.divmod(slots, PAGE)
        for x, (elements, scales) in zip((keys, values), self.format.views(pool), strict=True):
            if scales is not None:
                scales[place] = scale = abs(x).max(-1, keepdims=True) / F32.type(LARGEST_CODE)
                x = np.rint(x / np.maximum(scale, np.finfo(F32).tiny))
            elements[place] = x
        return [np.ones(keys.shape[:2], BOOL)]

    def flops(self, pool: Value, slots: Value, keys: Value, values: Value) -> Dim:
        return keys.size + values.size


@dataclass(frozen=True)
class PagedAttention(Anchor):
    """Attention of queries `[rows, heads, depth]`, each span's on the keys and values in its own pages.

    Next come the pool, the result of `StorePages`, the spans, their pages and their lengths. The chain's extras
    follow, which broadcast to `[rows, heads, keys]`, and last its `VisibleKeys`. Keys outside of those are not read.
    """

    kind = "attention"

    attention: Attention
    format: PageFormat
    longest: Dim  # rows of one span

    def access(self, position: int) -> Access:
        return Access.ONCE if position == 0 else Access.ROWS if position < 6 else Access.OFTEN

    def infer(self, q: Value, *others: Value) -> Sequence[Type]:
        return [Type(F32, (*q.shape[:2], self.format.width))]

    def evaluate(
        self, q: Array, pool: Array, stored: Array, spans: Array, pages: Array, lengths: Array, *extras: Array
    ) -> Sequence[Array]:
        result = np.zeros((*q.shape[:2], self.format.width), F32)
        for (start, end), own, length in zip(itertools.pairwise(spans), pages, lengths, strict=True):
            cached = (x[own] * (F32.type(1) if s is None else s[own]) for x, s in self.format.views(pool))
            k, v = (np.concatenate(x.astype(F32))[:length].repeat(self.attention.group, 1) for x in cached)
            masks = (np.broadcast_to(x, (*q.shape[:2], pages.shape[1] * PAGE)) for x in extras[:-1])
            operands = q[start:end], k, v, *(x[start:end, :, :length] for x in masks)
            result[start:end] = self.attention.evaluate(*(x.swapaxes(0, 1) for x in operands))[0].swapaxes(0, 1)
        return [result]

    def most_keys(self, q: Value, pool: Value, stored: Value, spans: Value, pages: Value, *others: Value) -> Dim:
        return pages.shape[1] * PAGE

    def flops(self, q: Value, *others: Value) -> Dim:
        """As if all spans filled the table of pages."""
        return 2 * q.shape[0] * q.shape[1] * self.most_keys(q, *others) * (self.format.depth + self.format.width)
