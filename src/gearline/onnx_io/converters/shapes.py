"""Operators that make tensors, ask for their shapes, or move their elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I64, Array
from gearline.onnx_io.registry import Context, Ints, converts


@converts("Constant")
def constant(b: Context, **attributes: object) -> Value:
    ((name, value),) = attributes.items()
    return b.constant(value, F32 if "float" in name else I64 if "int" in name else None)


@converts("Identity")
def identity(b: Context, x: Value) -> Value:
    return x


@converts("Shape")
def shape(b: Context, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.sizes(x.shape[start:end])


@converts("ConstantOfShape")
def constant_of_shape(b: Context, shape: Value, *, value: Array | None = None) -> Value:
    fill = b.constant(np.float32(0) if value is None else value.reshape(()))
    return b.expand(fill, [b.length(length) for length in b.lengths(shape)])


@converts("Range")
def range_(b: Context, start: Value, limit: Value, delta: Value) -> Value:
    (first,), (stop,), (step,) = b.lengths(start), b.lengths(limit), b.ints(delta)
    count = dims.maximum(dims.ceildiv((stop - first) * (1 if step > 0 else -1), abs(step)), 0)
    return b.cast(b.add(b.mul(b.iota(count), step), first), start.dtype)


@converts("Reshape")
def reshape(b: Context, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    lengths = b.lengths(shape)
    if not allowzero:
        lengths = [x.shape[axis] if length == 0 else length for axis, length in enumerate(lengths)]
    if -1 in lengths:
        lengths[lengths.index(-1)] = x.size // dims.product(length for length in lengths if length != -1)
    return b.reshape(x, [b.length(length) for length in lengths])


@converts("Flatten")
def flatten(b: Context, x: Value, *, axis: int = 1) -> Value:
    return b.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@converts("Squeeze")
def squeeze(b: Context, x: Value, axes: Ints | None = None) -> Value:
    return b.squeeze(
        x, *([axis for axis, length in enumerate(x.shape) if length == 1] if axes is None else b.ints(axes))
    )


@converts("Unsqueeze")
def unsqueeze(b: Context, x: Value, axes: Ints) -> Value:
    return b.unsqueeze(x, *b.ints(axes))


@converts("Transpose")
def transpose(b: Context, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return b.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@converts("Expand")
def expand(b: Context, x: Value, shape: Value) -> Value:
    return b.expand(x, b.broadcast_shape(x.shape, [b.length(length) for length in b.lengths(shape)]))


@converts("Concat")
def concat(b: Context, *parts: Value, axis: int) -> Value:
    return b.concat(parts, axis)


def _clamped(position: Dim, length: Dim, low: Dim, high: Dim) -> Dim:
    if dims.at_most(dims.LONGEST, position):
        return high
    if dims.at_most(position, -dims.LONGEST):
        return dims.minimum(low, high)
    return dims.minimum(dims.maximum(dims.select(position, position, position + length), low), high)


@converts("Slice")
def slice_(
    b: Context, x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    firsts, stops = b.lengths(starts), b.lengths(ends)
    strides = [1] * len(firsts) if steps is None else b.ints(steps)
    for axis, start, stop, step in zip(
        range(len(firsts)) if axes is None else b.ints(axes), firsts, stops, strides, strict=True
    ):
        n = x.shape[b.axis(axis, x.rank)]
        if step == 0:
            raise ShapeError("a step must not be 0")
        if step > 0:
            first = _clamped(start, n, 0, n)
            span = _clamped(stop, n, 0, n) - first
        else:
            first = _clamped(start, n, 0, n - 1)
            span = first - _clamped(stop, n, -1, n - 1)
        x = b.slice(x, axis, first, dims.maximum(dims.ceildiv(span, abs(step)), 0), step)
    return x
