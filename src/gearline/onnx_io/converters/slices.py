"""Operators that cut, pad or mask a tensor by position."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim, Symbol
from gearline.graph.dtypes import I64
from gearline.onnx_io.converters.indexing import require_nonnegative
from gearline.onnx_io.converters.shapes import distinct_axes
from gearline.onnx_io.registry import Context, Ints, converts
from gearline.ops.movement import replaced

_INT32_ENDS = ((1 << 31) - 1, 1 - (1 << 31), -(1 << 31))


def _unbounded(b: Context, position: Dim, length: Dim) -> Dim:
    """int32's limits mean "to the end". Taken as numbers, they would leave a minimum in all later shapes."""
    if position not in _INT32_ENDS or dims.is_static(length):
        return position
    b.require(_INT32_ENDS[0] - 1 - length, "an axis that is sliced to int32's limit is too long, with ", length)
    return position * dims.LONGEST


def _clamped(position: Dim, length: Dim, low: Dim, high: Dim) -> Dim:
    """A position that may count from the end, moved to between `low` and `high`. `high` wins."""
    if dims.at_most(dims.LONGEST, position) or dims.at_most(position, -dims.LONGEST):
        return high if dims.at_most(0, position) else dims.minimum(low, high)
    return dims.minimum(dims.maximum(dims.select(position, position, position + length), low), high)


def _sliced(b: Context, x: Value, axis: int, start: Dim, stop: Dim, step: Dim) -> Value:
    b.require(dims.maximum(step, -step) - 1, "a step must not be 0")
    start, stop = (_unbounded(b, position, x.shape[axis]) for position in (start, stop))
    # Lengths that earlier guards keep from 0 stand in as positive symbols, with which `n - 1` needs no clamping.
    symbols = dims.symbols_of(x.shape[axis], start, stop)
    positive = {s: Symbol(s.name, 1, s.high) for s in symbols if s.low == 0 and b.proves(s.dim - 1)}
    n, start, stop = (
        dims.substitute(dim, {old: new.dim for old, new in positive.items()}) for dim in (x.shape[axis], start, stop)
    )
    step = dims.minimum(dims.maximum(step, -dims.LONGEST), dims.LONGEST)
    backward = dims.select(step, 0, 1)
    first = _clamped(start, n, 0, n - backward)
    span = _clamped(stop, n, -backward, n - backward) - first
    count = dims.ceildiv(dims.select(step, span, -span), dims.maximum(step, -step))
    back = {new: old.dim for old, new in positive.items()}
    return b.slice(x, axis, dims.substitute(first, back), dims.substitute(dims.maximum(count, 0), back), step)


@converts("Slice")
def slice_(
    b: Context, x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    firsts, stops = b.lengths(starts), b.lengths(ends)
    chosen = distinct_axes(b, range(len(firsts)) if axes is None else axes, x.rank)
    strides = b.lengths([1] * len(firsts) if steps is None else steps)
    if len(set(counts := [len(items) for items in (firsts, stops, chosen, strides)])) > 1:
        raise ShapeError(f"starts, ends, axes and steps must have one length, but have {counts}")
    for axis, start, stop, step in zip(chosen, firsts, stops, strides, strict=True):
        x = _sliced(b, x, axis, start, stop, step)
    return x


@converts("Split")
def split(
    b: Context, x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    count, whole = len(b.wanted), x.shape[b.axis(axis, x.rank)]
    if split is not None and num_outputs is not None:
        raise ShapeError("only one of split and num_outputs may be given")
    if split is not None:
        lengths = b.lengths(split)
    elif b.opset < 18:
        b.require(-(whole % count), "the length ", whole, f" cannot be split into {count} equal parts")
        lengths = [whole // count] * count
    else:
        part, others = dims.ceildiv(whole, count), (count if num_outputs is None else num_outputs) - 1
        lengths = [part] * others + [whole - part * others]
    if len(lengths) != count:
        raise ShapeError(f"there are {count} outputs, but {len(lengths)} parts")
    return b.split(x, axis, [b.length(length, "the length of a part") for length in lengths])


def _zero(b: Context, x: Value) -> Value:
    return b.constant(np.zeros((), x.dtype))


def _continued(b: Context, x: Value, axis: int, before: Dim, after: Dim, mode: str) -> Value:
    """Pads an axis with its own elements. Negative amounts crop it first."""
    head, tail = dims.maximum(-before, 0), dims.maximum(-after, 0)
    n = b.length(x.shape[axis] - head - tail, "a cropped length")
    x = b.slice(x, axis, head, n)
    before, after = dims.maximum(before, 0), dims.maximum(after, 0)
    if before + after == 0:
        return x
    b.require(dims.maximum(n - 1, -before - after), f"an empty axis cannot be padded in the mode {mode!r}")

    def taken(start: Dim, count: Dim) -> Value:
        position = b.add(b.iota(count), start)
        if mode == "edge":
            position = b.clip(position, 0, n - 1)
        elif mode == "wrap":
            position = b.map("mod", position, n)
        else:
            period = dims.maximum(2 * n - 2, 1)
            position = b.map("mod", position, period)
            position = b.map("min", position, b.sub(period, position))
        return b.gather(x, position, axis)

    if axis < x.rank - 1:
        return taken(-before, before + n + after)
    # Along the last axis a gather fetches each element alone, so only the margins use one.
    left, right = ([taken(start, count)] if count != 0 else [] for start, count in ((-before, before), (n, after)))
    return b.concat([*left, x, *right], axis)


@converts("Pad")
def pad(
    b: Context,
    x: Value,
    pads: Ints,
    constant_value: Value | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
    value: float | None = None,
) -> Value:
    b.choice("mode", mode, "constant", "reflect", "edge", "wrap")
    chosen = distinct_axes(b, range(x.rank) if axes is None else axes, x.rank)
    if len(amounts := b.lengths(pads)) != 2 * len(chosen):
        raise ShapeError(f"pads must have two numbers for each of {len(chosen)} axes, but has {len(amounts)}")
    before, after = (
        [half[chosen.index(axis)] if axis in chosen else 0 for axis in range(x.rank)]
        for half in (amounts[: len(chosen)], amounts[len(chosen) :])
    )
    if mode != "constant":
        for axis in chosen:
            x = _continued(b, x, axis, before[axis], after[axis], mode)
        return x
    if constant_value is not None and constant_value.size != 0:
        return b.pad(x, before, after, b.scalar(constant_value))
    return b.pad(x, before, after, _zero(b, x) if value is None else value)


@converts("CenterCropPad")
def centre_crop_pad(b: Context, x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    chosen = distinct_axes(b, range(x.rank) if axes is None else axes, x.rank)
    if len(lengths := b.lengths(shape)) != len(chosen):
        raise ShapeError(f"shape must have a length for each of {len(chosen)} axes, but has {len(lengths)}")
    before: dims.Shape = (0,) * x.rank
    after = before
    for axis, length in zip(chosen, lengths, strict=True):
        extra = b.length(length) - x.shape[axis]
        half = dims.select(extra, extra // 2, -(-extra // 2))
        before, after = replaced(before, axis, half), replaced(after, axis, extra - half)
    return b.pad(x, before, after, _zero(b, x))


@converts("Trilu")
def triangle(b: Context, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    if x.rank < 2:
        raise ShapeError(f"the input must have at least two axes, but is {x.type}")
    diagonal = b.sub(b.iota(x.shape[-1], 1, 2), b.iota(x.shape[-2], 0, 2))
    edge = 0 if k is None else b.scalar(k)
    return b.where(b.less(diagonal, edge) if upper else b.less(edge, diagonal), _zero(b, x), x)


@converts("ReverseSequence")
def reverse_sequence(b: Context, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    b.choice("(batch_axis, time_axis)", (batch_axis, time_axis), (0, 1), (1, 0))
    if x.rank < 2:
        raise ShapeError(f"the input must have at least two axes, but is {x.type}")
    count = b.fit(b.cast(lengths, I64), [x.shape[batch_axis]], "the number of lengths and the batch size")
    count, time = b.unsqueeze(count, time_axis), b.iota(x.shape[time_axis], time_axis, 2)
    require_nonnegative(b, count, "a sequence's length")  # one that is too large gives an index that is out of range
    source = b.where(b.less(time, count), b.sub(b.sub(count, 1), time), time)
    batch = b.iota(x.shape[batch_axis], batch_axis, 2)
    return b.pick(x, *((batch, source) if time_axis else (source, batch)))
