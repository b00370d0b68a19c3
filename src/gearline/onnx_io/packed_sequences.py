"""Sequences whose length only a run knows, as two tensors that machine code can hold.

`data` has the elements of all items, one item after the other. `table` has a row for each item: its start in `data`,
and then its lengths. So the items must have one rank. An append concatenates to both, which a loop does in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I64, DType
from gearline.onnx_io.registry import Context, NotNative
from gearline.onnx_io.subgraphs import Round, loop

Lengths: TypeAlias = "tuple[Dim | None, ...]"  # for each axis, the length that all items are known to have


@dataclass(frozen=True)
class Packed:
    data: Value
    table: Value
    lengths: Lengths

    @property
    def count(self) -> Dim:
        return self.table.shape[0]

    @property
    def shape(self) -> list[Dim] | None:
        """The shape of all items, if they have one."""
        known = [n for n in self.lengths if n is not None]
        return known if len(known) == len(self.lengths) else None


def common(one: Lengths, other: Lengths) -> Lengths:
    if len(one) != len(other):
        raise NotNative(f"a sequence has items of the ranks {len(one)} and {len(other)}")
    return tuple(a if a == b else None for a, b in zip(one, other, strict=True))


def empty(b: Context, dtype: DType, lengths: Lengths) -> Packed:
    return Packed(b.constant(np.zeros(0, dtype)), b.constant(np.zeros((0, 1 + len(lengths)), I64)), lengths)


def pack(b: Context, items: Sequence[Value]) -> Packed:
    """There must be at least one item."""
    lengths: Lengths = items[0].shape
    start: Dim = 0
    rows = []
    for x in items:
        lengths = common(lengths, x.shape)
        rows.append([start, *x.shape])
        start += x.size
    return Packed(b.concat([b.reshape(x, [x.size]) for x in items], 0), b.sizes(np.array(rows, object)), lengths)


def item_at(b: Context, sequence: Packed, position: Dim) -> Value:
    """The position must be in range."""
    if (shape := sequence.shape) is not None:
        start = position * dims.product(shape)
    else:
        start, *found = b.dims(b.slice(sequence.table, 0, position, 1), low=0)
        shape = [n if known is None else known for n, known in zip(found, sequence.lengths, strict=True)]
    return b.reshape(b.slice(sequence.data, 0, start, dims.product(shape)), shape)


def append(b: Context, sequence: Packed, item: Value) -> Packed:
    lengths = common(sequence.lengths, item.shape)
    row = b.sizes(np.array([[sequence.data.size, *item.shape]], object))
    data = b.concat([sequence.data, b.reshape(item, [item.size])], 0)
    return Packed(data, b.concat([sequence.table, row], 0), lengths)


def spliced(b: Context, sequence: Packed, first: Dim, removed: int, item: Value | None) -> Packed:
    """The sequence without `removed` items from `first` on, and with `item` in their place."""
    data, table, rest = sequence.data, sequence.table, first + removed
    starts = b.concat([b.squeeze(b.slice(table, 1, 0, 1), 1), b.sizes([data.size])], 0)
    cut, resume = (b.dims(b.slice(starts, 0, position, 1), low=0)[0] for position in (first, rest))
    head = replace(sequence, data=b.slice(data, 0, 0, cut), table=b.slice(table, 0, 0, first))
    head = head if item is None else append(b, head, item)
    shift = b.sizes([head.data.size - resume, *[0] * len(head.lengths)])
    rows = b.add(b.slice(table, 0, rest, dims.maximum(sequence.count - rest, 0)), shift)
    tail = b.slice(data, 0, resume, dims.maximum(data.size - resume, 0))
    return Packed(b.concat([head.data, tail], 0), b.concat([head.table, rows], 0), head.lengths)


def concatenated(b: Context, sequence: Packed, axis: int, *, new_axis: bool) -> Value:
    b.require(sequence.count - 1, "the sequence is empty")
    axis = b.axis(axis, len(sequence.lengths) + new_axis)
    if (shape := sequence.shape) is not None:
        stacked = b.move_axis(b.reshape(sequence.data, [sequence.count, *shape]), 0, axis)
        return b.reshape(stacked, stacked.shape if new_axis else _scaled(shape, axis, sequence.count))

    def rows(inner: Context, position: Dim) -> Value:
        item = item_at(inner, sequence, position)
        return inner.unsqueeze(item, 0) if new_axis else inner.move_axis(item, axis, 0)

    def step(inner: Context, position: Dim, carried: list[Value]) -> Round:
        more = rows(inner, position)
        more = inner.fit(more, (more.shape[0], *others), "the lengths of the axes that are not joined")
        return Round([inner.concat([carried[0], more], 0)])

    others = rows(b, 0).shape[1:]
    (joined,), _ = loop(b, sequence.count, [b.full([0, *others], 0, sequence.data.dtype)], step)
    return b.move_axis(joined, 0, axis)


def _scaled(shape: Sequence[Dim], axis: int, factor: Dim) -> list[Dim]:
    return [n * factor if i == axis else n for i, n in enumerate(shape)]


def slices(b: Context, x: Value, axis: int, *, keep: bool) -> Packed:
    """An item for each position on the axis."""
    count, shape = x.shape[axis], [*x.shape[:axis], *[1] * keep, *x.shape[axis + 1 :]]
    starts = b.mul(b.iota(count, 0, 2), b.sizes([dims.product(shape), *[0] * len(shape)]))
    return Packed(b.reshape(b.move_axis(x, axis, 0), [x.size]), b.add(starts, b.sizes([0, *shape])), tuple(shape))


def split(b: Context, x: Value, axis: int, parts: Value) -> Packed:
    """`parts` is a vector of the items' lengths on the axis."""
    if parts.rank != 1:
        raise ShapeError(f"split must be a scalar or a vector, but is {parts.type}")
    whole, lengths = x.shape[axis], tuple(None if i == axis else n for i, n in enumerate(x.shape))

    def step(inner: Context, position: Dim, carried: list[Value]) -> Round:
        (start,) = inner.dims(carried[2], low=0)
        length = inner.length(inner.dims(inner.slice(parts, 0, position, 1))[0], "a part's length")
        inner.require(whole - start - length, "the sum of the parts must be ", whole, ", but is more")
        longer = append(inner, Packed(carried[0], carried[1], lengths), inner.slice(x, axis, start, length))
        return Round([longer.data, longer.table, inner.sizes(start + length)])

    none = empty(b, x.dtype, lengths)
    (data, table, end), _ = loop(b, parts.size, [none.data, none.table, b.sizes(0)], step)
    b.same(b.dims(end)[0], whole, "the sum of the parts and the whole")
    return Packed(data, table, lengths)
