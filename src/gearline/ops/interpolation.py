"""Reading an image between its pixels: the filters, and the taps that they weigh."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal

from gearline.graph.core import Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, F64, I64, DType, highest, is_integer, lowest
from gearline.ops.build import GraphBuilder

Boundary = Literal["zeros", "border", "reflection", "reflection_at_centres"]

RADIUS = {"linear": 1, "cubic": 2}  # the distance at which a filter's weight has fallen to 0


def filter_weight(b: GraphBuilder, mode: str, offset: Value, cubic_a: float = -0.75) -> Value:
    """The weight of a pixel this far from the point: a triangle, or Keys' cubic."""
    d = b.map("min", b.map("abs", offset), RADIUS[mode])
    if mode == "linear":
        return b.sub(1, d)
    near = b.add(b.mul(b.mul(b.sub(b.mul(d, cubic_a + 2), cubic_a + 3), d), d), 1)
    far = b.mul(b.mul(b.sub(d, 1), cubic_a), b.mul(b.sub(d, 2), b.sub(d, 2)))
    return b.where(b.less(d, 1), near, far)


def clamped_index(b: GraphBuilder, pixel: Value, length: Dim) -> Value:
    """The index nearest to a whole number. It is in range, even for NaN, unless the axis is empty."""
    return b.clip(b.cast(b.clip(pixel, 0, length), I64), 0, length - 1)


def _reflected(b: GraphBuilder, position: Value, length: Dim, boundary: Boundary) -> Value:
    low, width = (-0.5, length) if boundary == "reflection" else (0, length - 1)
    period = b.map("max", b.mul(b.value(width, position.dtype), 2), 1)
    shifted = b.sub(position, low)
    return b.add(b.map("abs", b.sub(shifted, b.mul(b.map("round", b.div(shifted, period)), period))), low)


def _index(b: GraphBuilder, pixel: Value, length: Dim, boundary: Boundary) -> Value:
    if boundary == "zeros":
        inside = b.map("and", b.less(-1, pixel), b.less(pixel, length))
        return b.where(inside, b.cast(pixel, I64), length)
    return clamped_index(b, pixel if boundary == "border" else _reflected(b, pixel, length, boundary), length)


def weighted_taps(
    b: GraphBuilder, images: Value, which: Value, positions: Sequence[Value], mode: str, boundary: Boundary
) -> Value:
    """The terms of the interpolation of `[images, *image, channels]` at some points, as `[*taps, *points, channels]`.

    `which` is the image of each point. `positions` has its coordinate on each axis, in pixels. They all broadcast.
    """
    count, rank = len(positions), max(position.rank for position in positions)
    indices, weights = [], []
    for axis, (position, length) in enumerate(zip(positions, images.shape[1:-1], strict=True)):
        position = b.reshape(position, (*[1] * (count + rank - position.rank), *position.shape))
        if boundary in ("zeros", "border"):
            position = b.clip(position, -3, length + 2)  # further out nothing changes, and infinities give NaN
        else:
            position = _reflected(b, position, length, boundary)
        if mode == "nearest":
            pixel = b.map("round", position)
        else:
            tap = b.sub(b.iota(2 * RADIUS[mode], axis, position.rank), RADIUS[mode] - 1)
            pixel = b.add(b.map("floor", position), b.cast(tap, position.dtype))
            weights.append(b.cast(filter_weight(b, mode, b.sub(pixel, position)), images.dtype))
        indices.append(_index(b, pixel, length, boundary))
    if boundary == "zeros":
        # Taps outside read a border of zeros. A weight of 0 would not silence an infinity.
        images = b.pad(images, [0] * images.rank, (0, *[1] * count, 0))
    taps = b.pick(images, which, *indices)
    return b.mul(taps, b.unsqueeze(functools.reduce(b.mul, weights), -1)) if weights else taps


def interpolate(
    b: GraphBuilder, images: Value, which: Value, positions: Sequence[Value], mode: str, boundary: Boundary
) -> Value:
    """The sum of `weighted_taps`: `[*points, channels]`."""
    taps = weighted_taps(b, images, which, positions, mode, boundary)
    axes = range(len(positions))
    return b.squeeze(taps, *axes) if mode == "nearest" else b.reduce("add", taps, axes, keep=False)


def interpolable(b: GraphBuilder, x: Value) -> Value:
    """`x` as floats that hold its elements."""
    return b.cast(x, F64 if x.dtype == F64 or (is_integer(x.dtype) and x.dtype.itemsize > 2) else F32)


def restored(b: GraphBuilder, y: Value, dtype: DType) -> Value:
    """Undoes `interpolable`. Integers are rounded, and saturate, because a cubic overshoots."""
    if is_integer(dtype):
        y = b.clip(b.map("round", y), lowest(dtype), min(highest(dtype), math.nextafter(highest(dtype) + 1, 0)))
    return b.cast(y, dtype)
