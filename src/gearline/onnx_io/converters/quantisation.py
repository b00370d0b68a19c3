"""Linear quantisation, and the products of quantised tensors.

Integer products are exact: both operands become int16 with their zero points taken off, and the sums are int32.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import F32, I8, I16, I32, U8, DType, is_arithmetic, is_float
from gearline.onnx_io.converters.casts import convert
from gearline.onnx_io.converters.convolutions import convolve
from gearline.onnx_io.converters.operands import check_rank, repeat, shaped
from gearline.onnx_io.registry import Context, converts
from gearline.ops.movement import replaced

MICROSOFT = "com.microsoft"


def spread(b: Context, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, for the whole tensor, an axis or blocks, in a shape that broadcasts to `x`."""
    if block_size < 0:
        raise ShapeError(f"block_size must not be negative, but is {block_size}")
    if parameter.size == 1 and (parameter.rank <= 1 or not block_size):
        return b.scalar(parameter)
    axis = b.axis(axis, x.rank)
    if block_size:
        blocks = replaced(x.shape, axis, dims.ceildiv(x.shape[axis], block_size))
        parameter = repeat(b, shaped(b, "a scale or zero point", parameter, blocks), axis, block_size)
        return b.slice(parameter, axis, 0, x.shape[axis])
    check_rank("a scale or zero point without block_size", parameter, 0, 1)
    return b.broadcastable(b.reshape(parameter, (*parameter.shape, *[1] * (x.rank - axis - 1))), x.shape)


def _is_integral(dtype: DType) -> bool:
    return "int" in dtype.name


def rounded(b: Context, steps: Value, zero: Value | None, dtype: DType, *, saturate: bool = True) -> Value:
    """The codes for float32 multiples of the scale."""
    if _is_integral(dtype):
        steps = b.map("round", steps)
    if zero is not None:
        steps = b.add(steps, convert(b, zero, F32))
    if _is_integral(dtype):
        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        # float32 rounds the largest int32 up, out of the type's range.
        steps = b.clip(steps, limits.min, min(limits.max, (1 << 31) - 128))
        steps = steps if is_arithmetic(dtype) else b.cast(steps, I32)
    return convert(b, steps, dtype, saturate=saturate)


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT)
def quantize(
    b: Context,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = b.dtype(output_dtype) if output_dtype else U8 if zero is None else zero.dtype
    if zero is not None and zero.dtype != dtype:
        raise ShapeError(f"output_dtype is {dtype.name}, but the zero point is {zero.dtype.name}")
    division = b.dtype(precision) if precision else scale.dtype if is_float(scale.dtype) else F32
    if not is_float(division):
        raise ShapeError(f"precision must be a float type, but is {division.name}")
    rounding = b.explicit_cast if precision else b.cast
    x, scale = (rounding(convert(b, each, division), division) for each in (x, scale))
    steps = rounding(b.div(x, spread(b, scale, x, axis, block_size)), division)
    zero = None if zero is None else spread(b, zero, x, axis, block_size)
    return rounded(b, b.cast(steps, F32), zero, dtype, saturate=bool(saturate))


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    b: Context,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = b.dtype(output_dtype) if output_dtype else scale.dtype if is_float(scale.dtype) else F32
    if not is_float(dtype):
        raise ShapeError(f"output_dtype must be a float type, but is {dtype.name}")
    steps = convert(b, x, F32)
    if zero is not None:
        steps = b.sub(steps, spread(b, convert(b, zero, F32), x, axis, block_size))
    return b.cast(b.mul(steps, spread(b, convert(b, scale, F32), x, axis, block_size)), dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(b: Context, x: Value) -> list[Value]:
    if x.dtype != F32:
        raise ShapeError(f"the input must be float32, but is {x.type}")
    high = b.map("max", b.reduce("max", x, range(x.rank), keep=False), 0)
    low = b.map("min", b.reduce("min", x, range(x.rank), keep=False), 0)
    scale = b.where(b.equal(high, low), 1, b.div(b.sub(high, low), 255))
    zero = rounded(b, b.div(b.map("neg", low), scale), None, U8)
    return [rounded(b, b.div(x, scale), zero, U8), scale, zero]


def centred(b: Context, x: Value, zero: Value | None) -> Value:
    """The operand of a product: int16 for bytes, and float32 for float8."""
    if _is_integral(x.dtype) and x.dtype not in (I8, U8):
        raise ShapeError(f"a quantised operand must have 8 bits, but is {x.type}")
    dtype = I16 if _is_integral(x.dtype) else F32
    wide = convert(b, x, dtype)
    if zero is None or (zero.data is not None and zero.size == 1 and not zero.data.any()):
        return wide
    return b.sub(wide, b.broadcastable(convert(b, zero, dtype), x.shape))


def _per_row(b: Context, parameter: Value) -> Value:
    return (
        b.scalar(parameter) if parameter.size == 1 else b.unsqueeze(parameter, 1) if parameter.rank == 1 else parameter
    )


def _per_column(b: Context, parameter: Value) -> Value:
    return b.scalar(parameter) if parameter.size == 1 else parameter


@converts("MatMulInteger")
def matmul_integer(b: Context, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None) -> Value:
    x = centred(b, x, None if x_zero is None else _per_row(b, x_zero))
    y = centred(b, y, None if y_zero is None else _per_column(b, y_zero))
    return b.matmul(x, y) if x.dtype == y.dtype else b.matmul(b.cast(x, F32), b.cast(y, F32))


@converts("MatMulInteger16", domain=MICROSOFT)
def matmul_integer16(b: Context, x: Value, y: Value) -> Value:
    if (x.dtype, y.dtype) != (I16, I16):
        raise ShapeError(f"the operands must be int16, but are {x.type} and {y.type}")
    return b.matmul(x, y)


@converts("QLinearMatMul")
def qlinear_matmul(
    b: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    total = b.cast(matmul_integer(b, x, y, x_zero, y_zero), F32)
    unit = b.mul(_per_row(b, b.cast(x_scale, F32)), _per_column(b, b.cast(y_scale, F32)))
    factor = b.broadcastable(b.div(unit, _per_row(b, b.cast(scale, F32))), total.shape)
    return rounded(b, b.mul(total, factor), b.broadcastable(_per_row(b, zero), total.shape), zero.dtype)


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    b: Context,
    x: Value,
    y: Value,
    x_scale: Value,
    y_scale: Value,
    x_zero: Value | None = None,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    total = b.cast(matmul_integer(b, x, y, x_zero, y_zero), F32)
    # ONNX Runtime's optimiser takes the scales from a Mul, in either order. So both simply broadcast.
    unit = b.mul(_per_column(b, b.cast(x_scale, F32)), _per_column(b, b.cast(y_scale, F32)))
    total = b.mul(total, b.broadcastable(unit, total.shape))
    if bias is not None:
        total = b.add(total, b.broadcastable(b.cast(bias, F32), total.shape))
    return b.cast(total, x_scale.dtype)


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    b: Context, x: Value, y: Value, y_scale: Value, y_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize(b, x)
    return matmul_integer_to_float(b, codes, y, scale, y_scale, zero, y_zero, bias)


def _convolve_integers(
    b: Context, x: Value, w: Value, x_zero: Value | None, w_zero: Value | None, bias: Value | None, **attributes: Any
) -> Value:
    # Centring comes first, so the padding stands for the zero point, as it must.
    x = centred(b, x, None if x_zero is None else b.scalar(x_zero))
    return convolve(b, x, centred(b, w, None if w_zero is None else spread(b, w_zero, w, 0)), bias, **attributes)


@converts("ConvInteger")
def conv_integer(
    b: Context, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    return b.move_axis(_convolve_integers(b, x, w, x_zero, w_zero, None, **attributes), -1, 1)


@converts("QLinearConv")
def qlinear_conv(
    b: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    total = b.cast(_convolve_integers(b, x, w, x_zero, w_zero, bias, **attributes), F32)
    factor = b.div(b.mul(b.scalar(x_scale), spread(b, w_scale, total, -1)), b.scalar(scale))
    return b.move_axis(rounded(b, b.mul(total, factor), b.scalar(zero), zero.dtype), -1, 1)
