"""Operators that choose elements by their values: by being nonzero, largest or distinct."""

from __future__ import annotations

import math

import numpy as np

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import BOOL, F32, F64, I32, I64, U8, U32, highest, is_float
from gearline.onnx_io.converters.casts import widened
from gearline.onnx_io.converters.indexing import along_axis
from gearline.onnx_io.converters.operands import stack
from gearline.onnx_io.converters.reductions import as_rows
from gearline.onnx_io.registry import Context, converts
from gearline.ops.compact import BLOCK, Compact
from gearline.ops.cumulate import Cumulate
from gearline.ops.movement import replaced
from gearline.ops.non_max_suppression import NonMaxSuppression
from gearline.ops.scatter import Scatter
from gearline.ops.sort import Argsort, TopK

_FEW, _SHORT = 128, 512  # lists are sorted side by side for so few results, and so few elements for each 16 of those
_HANDFUL, _LONGEST = 10, 4096  # and for so few results, with up to so many elements
_SHORT_ROW, _FEWEST_LISTS = 384, 8


def _flat(b: Context, x: Value) -> Value:
    return b.reshape(x, [x.size])


def _ranks(b: Context, mask: Value) -> Value:
    """For each element of a vector that is true, how many before it are."""
    return b.sub(b.emit(Cumulate("add", 0), b.cast(mask, I64)), 1)


def _positions(b: Context, mask: Value) -> Value:
    """The row-major positions of the elements that are true."""
    if mask.data is not None:
        return b.constant(np.flatnonzero(mask.data), I64)
    mask = _flat(b, mask)
    whole, sums = mask.size // BLOCK, []
    for start, shape in (0, (whole, BLOCK)), (whole * BLOCK, (1, mask.size - whole * BLOCK)):
        blocks = b.reshape(b.slice(mask, 0, start, dims.product(shape)), shape)
        sums.append(b.cast(b.reduce("add", b.cast(blocks, I32), [1], keep=False), I64))
    running = b.emit(Cumulate("add", 0), b.concat([b.constant([0], I64), *sums], 0))
    (count,) = b.dims(b.slice(running, 0, whole + 1, 1), low=0, high=int(dims.bounds(mask.size)[1]))
    return b.emit(Compact(count), mask, b.slice(running, 0, 0, whole + 1))


def _coordinates(b: Context, positions: Value, shape: dims.Shape) -> list[Value]:
    parts = []
    for length in reversed(shape[1:]):
        outer = positions if length == 1 else b.div(positions, length)
        parts.append(b.sub(positions, b.mul(outer, length)))
        positions = outer
    return [positions, *reversed(parts)]


@converts("NonZero")
def nonzero(b: Context, x: Value) -> Value:
    positions = _positions(b, b.cast(x, BOOL))
    if not x.rank:
        return b.full([0, positions.size], 0, I64)
    return stack(b, _coordinates(b, positions, x.shape), 0)


@converts("Compress")
def compress(b: Context, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if condition.rank != 1 or condition.dtype != BOOL:
        raise ShapeError(f"the condition must be a vector of bool, but is {condition.type}")
    return b.gather(_flat(b, x) if axis is None else x, _positions(b, condition), axis or 0)


def _has_short_keys(x: Value, axis: int) -> bool:
    """Whether an element's key and its place along the axis fit one int64."""
    return x.dtype.itemsize <= 4 and x.dtype != U32 and dims.at_most(x.shape[axis], 1 << 32)


def _greatest(b: Context, keys: Value, axis: int, *, last: bool = False) -> Value:
    """Where the first or last of the greatest short keys is, by one reduction."""
    low, ranks = (1 << 32) - 1, b.iota(keys.shape[axis], axis, keys.rank)
    both = b.map("or", b.map("shift_left", b.cast(keys, I64), 32), ranks if last else b.sub(low, ranks))
    found = b.map("and", b.reduce("max", both, [axis]), low)
    return found if last else b.sub(low, found)


def first_extreme(b: Context, x: Value, axis: int, *, largest: bool, last: bool = False) -> Value:
    """Where the largest or smallest element is, with the axis kept. A NaN is both, as in NumPy."""
    length = x.shape[axis]
    if _has_short_keys(x, axis):
        keys = _keys(b, x if largest else b.map("neg" if is_float(x.dtype) else "not", x))
        return _greatest(b, keys, axis, last=last)
    hit = b.equal(x, b.reduce("max" if largest else "min", x, [axis]))
    if is_float(x.dtype):
        hit = b.map("or", hit, b.map("isnan", x))
    narrow = I32 if dims.at_most(length, (1 << 31) - 1) else I64
    places = b.where(hit, b.cast(b.iota(length, axis, x.rank), narrow), 0 if last else highest(narrow))
    return b.cast(b.reduce("max" if last else "min", places, [axis]), I64)


@converts("ArgMax", "ArgMin")
def arg_extreme(b: Context, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    axis = b.axis(axis, x.rank)
    b.require(x.shape[axis] - 1, f"axis {axis} must not be empty")
    place = first_extreme(b, x, axis, largest=b.op_type == "ArgMax", last=bool(select_last_index))
    return place if keepdims else b.squeeze(place, axis)


@converts("Hardmax")
def hardmax(b: Context, x: Value, *, axis: int | None = None) -> Value:
    axis = b.axis((1 if b.opset < 13 else -1) if axis is None else axis, x.rank)
    rows = as_rows(b, x, axis) if b.opset < 13 else x
    hit = b.equal(first_extreme(b, rows, axis, largest=True), b.iota(rows.shape[axis], axis, rows.rank))
    return b.reshape(b.cast(hit, x.dtype), x.shape)


def _keys(b: Context, x: Value) -> Value:
    """Integers in the order of the elements. Both zeros are equal, and so are all NaNs, which come last."""
    if not is_float(x.dtype):
        return b.cast(x, U8) if x.dtype == BOOL else x
    integer, x = I64 if x.dtype == F64 else I32, widened(b, x)
    size = b.bitcast(b.map("abs", x), integer)
    return b.where(b.map("isnan", x), highest(integer), b.where(b.less(x, 0), b.map("neg", size), size))


def _order(b: Context, x: Value, count: dims.Dim, *, descending: bool = False) -> Value:
    """The positions along the last axis of its first `count` elements in sorted order."""
    keys = _keys(b, x)
    return b.emit(Argsort(count), b.unsqueeze(b.map("not", keys) if descending else keys, -1))


def _are_short_lists(x: Value, axis: int, count: int) -> bool:
    lists = dims.product(replaced(x.shape, axis, 1))
    if dims.product(x.shape[axis + 1 :]) == 1:  # a contiguous row is soon searched, and for one element reduced
        fewest, longest = 2, _SHORT_ROW + 16 * count
    else:
        fewest, longest = 1, _LONGEST if count <= _HANDFUL else _SHORT * max(count, 16) // 16
    return dims.at_most(x.shape[axis], longest) and fewest <= count <= _FEW and dims.typical(lists) >= _FEWEST_LISTS


@converts("TopK")
def top_k(b: Context, x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    axis = b.axis(axis, x.rank)
    (given,) = b.lengths(b.scalar(k) if isinstance(k, Value) else [k])
    count = b.length(given, "k")
    b.require(x.shape[axis] - count, "k must be at most the length ", x.shape[axis], ", but is ", count)
    if isinstance(count, int) and _are_short_lists(x, axis, count):
        return [b.emit(TopK(axis, count, bool(largest), positions), x) for positions in (False, True)]
    if count == 1 and _has_short_keys(x, axis):
        places = _greatest(b, _keys(b, x) if largest else b.map("not", _keys(b, x)), axis)
    else:
        places = b.move_axis(_order(b, b.move_axis(x, axis, -1), count, descending=bool(largest)), -1, axis)
    return [b.pick(x, *along_axis(b, x, places, axis)), places]


def _inverse(b: Context, order: Value) -> Value:
    return b.emit(Scatter(), b.full(order.shape, 0, I64), b.iota(order.size), order)


@converts("Unique")
def unique(b: Context, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    b.choice("sorted", sorted, 0, 1)
    x, axis = (_flat(b, x), 0) if axis is None else (x, axis)
    items = b.move_axis(x, axis, 0)
    n = items.shape[0]
    keys = _keys(b, b.reshape(items, [n, dims.product(items.shape[1:])]))
    order = b.emit(Argsort(n), keys)

    # In sorted order, each group of equal items begins with the one that came first.
    previous = b.gather(order, b.sub(b.iota(n), 1), 0)
    repeats = b.reduce("min", b.equal(b.gather(keys, order, 0), b.gather(keys, previous, 0)), [1], keep=False)
    begins = b.map("or", b.map("not", repeats), b.equal(b.iota(n), 0))
    starts = _positions(b, begins)
    firsts, groups = b.gather(order, starts, 0), b.gather(_ranks(b, begins), _inverse(b, order), 0)
    counts = b.sub(b.slice(b.pad(starts, [0], [1], n), 0, 1, starts.size), starts)
    if not sorted:
        arrival = _order(b, firsts, firsts.size)
        firsts, counts = b.gather(firsts, arrival, 0), b.gather(counts, arrival, 0)
        groups = b.gather(_inverse(b, arrival), groups, 0)
    return [b.gather(x, firsts, axis), firsts, groups, counts]


def _corners(b: Context, boxes: Value, *, centred: bool) -> Value:
    """Boxes as their low corner and then their high one. One with a negative width or height overlaps nothing."""
    first, second = b.split(boxes, -1, [2, 2])
    if centred:
        return b.concat([b.sub(first, b.mul(second, 0.5)), b.add(first, b.mul(second, 0.5))], -1)
    return b.concat([b.map("min", first, second), b.map("max", first, second)], -1)


@converts("NonMaxSuppression")
def non_max_suppression(
    b: Context,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    b.choice("center_point_box", center_point_box, 0, 1)
    if scores.rank != 3:
        raise ShapeError(f"the scores must have three axes, but are {scores.type}")
    batch, _, n = scores.shape
    boxes = _corners(b, b.fit(boxes, [batch, n, 4], "the lengths of boxes and scores"), centred=bool(center_point_box))
    limit, allowed, least = (
        b.constant(default, dtype) if x is None or x.size == 0 else b.scalar(x)
        for x, default, dtype in ((most, 0, I64), (iou_threshold, 0, F32), (score_threshold, -math.inf, F32))
    )
    count = n if limit.data is None else dims.minimum(n, min(max(int(limit.data), 0), dims.LONGEST))
    inclusive = score_threshold is None or score_threshold.size == 0
    order = b.emit(NonMaxSuppression(count, inclusive), boxes, scores, least, allowed, limit)
    image, label, rank = _coordinates(b, _positions(b, b.less(-1, order)), order.shape)
    return stack(b, [image, label, b.pick(order, image, label, rank)], 1)
