"""Operators that ONNX never adopted or has dropped. Old files have them, and ONNX Runtime runs them."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.graph.core import ShapeError, Value
from gearline.onnx_io.converters.elementwise import softplus
from gearline.onnx_io.converters.operands import check_rank, shaped, wide_floats
from gearline.onnx_io.converters.slices import slice_
from gearline.onnx_io.converters.windows import per_axis
from gearline.onnx_io.registry import Context, converts


@converts("MemcpyFromHost", "MemcpyToHost")
def memcpy(b: Context, x: Value) -> Value:
    return x


@converts("Affine")
def affine(b: Context, x: Value, *, alpha: float = 1, beta: float = 0) -> Value:
    return b.cast(b.add(b.mul(wide_floats(b, x), alpha), beta), x.dtype)


@converts("Scale")
def scaled(b: Context, x: Value, *, scale: float = 1) -> Value:
    return b.cast(b.mul(wide_floats(b, x), scale), x.dtype)


@converts("ScaledTanh")
def scaled_tanh(b: Context, x: Value, *, alpha: float, beta: float) -> Value:
    return b.cast(b.mul(b.map("tanh", b.mul(wide_floats(b, x), beta)), alpha), x.dtype)


@converts("ParametricSoftplus")
def parametric_softplus(b: Context, x: Value, *, alpha: float, beta: float) -> Value:
    return b.cast(b.mul(softplus(b, b.mul(wide_floats(b, x), beta)), alpha), x.dtype)


@converts("ImageScaler")
def image_scaler(b: Context, x: Value, *, bias: Sequence[float] = (), scale: float = 1) -> Value:
    check_rank("the input", x, 4)
    y = b.mul(wide_floats(b, x), scale)
    if bias:
        y = shaped(b, "the input", y, (x.shape[0], len(bias), *x.shape[2:]))
        y = b.add(y, b.unsqueeze(b.constant(bias, y.dtype), 1, 2))
    return b.cast(y, x.dtype)


@converts("Crop")
def crop(b: Context, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`border` is left, top, right and bottom. `scale` is the result's height and width, and overrides the last two."""
    check_rank("the input", x, 4)
    left, top, right, bottom = per_axis("border", border, 4, 0)
    sizes = per_axis("scale", scale, 2, 0) if scale else None
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        length = x.shape[axis]
        count = b.length(length - before - after, "the length within the borders") if sizes is None else sizes[axis - 2]
        b.require(length - before - count, "the crop ends at ", before + count, ", but the image at ", length)
        x = b.slice(x, axis, before, count)
    return x


@converts("DynamicSlice")
def dynamic_slice(b: Context, x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    if any(given is not None and given.dtype.kind != "i" for given in (starts, ends, axes)):
        raise ShapeError("starts, ends and axes must be signed integers")
    return slice_(b, x, starts, ends, axes)
