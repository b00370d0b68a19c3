"""The QOperator family of com.microsoft: operators that take bytes with a scale and a zero point, and give such bytes.

ONNX Runtime adds the result's zero point before rounding in some of them, and after it in others. That decides where
ties go, which are common where one scale is a multiple of another, so each converter keeps that order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import F32, I8, I64, U8, DType
from gearline.onnx_io.converters.convolutions import convolve
from gearline.onnx_io.converters.operands import check_min_rank, check_rank, swap_last
from gearline.onnx_io.converters.pools import max_pool, window_sums
from gearline.onnx_io.converters.quantisation import MICROSOFT, matmul_integer, qlinear_conv, rounded, spread
from gearline.onnx_io.converters.reductions import as_rows, softmax_along
from gearline.onnx_io.converters.windows import place_windows
from gearline.onnx_io.registry import Context, converts, passes_on


@dataclass(frozen=True)
class Grid:
    """The numbers `(code - zero) * scale` that a tensor's bytes stand for. Both parameters are float32 scalars."""

    dtype: DType
    scale: Value
    zero: Value

    @classmethod
    def of(cls, b: Context, codes: Value, scale: Value, zero: Value | None) -> Grid:
        """For bytes of the type of `codes`."""
        if codes.dtype not in (U8, I8):
            raise ShapeError(f"a quantised operand must be uint8 or int8, but is {codes.type}")
        if zero is not None and zero.dtype != codes.dtype:
            raise ShapeError(f"a zero point must be {codes.dtype.name} like its codes, but is {zero.type}")
        if scale.dtype != F32:
            raise ShapeError(f"a scale must be float32, but is {scale.type}")
        return cls(codes.dtype, b.scalar(scale), b.constant(0, F32) if zero is None else b.cast(b.scalar(zero), F32))

    def steps(self, b: Context, codes: Value) -> Value:
        if codes.dtype != self.dtype:
            raise ShapeError(f"the operands must have one type, but are {self.dtype.name} and {codes.dtype.name}")
        return b.sub(b.cast(codes, F32), self.zero)

    def decoded(self, b: Context, codes: Value) -> Value:
        return b.mul(self.steps(b, codes), self.scale)

    def encoded(self, b: Context, x: Value) -> Value:
        return rounded(b, b.div(x, self.scale), self.zero, self.dtype)


@converts("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def qlinear_binary(
    b: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y: Value,
    y_scale: Value,
    y_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    left, right, result = Grid.of(b, x, x_scale, x_zero), Grid.of(b, x, y_scale, y_zero), Grid.of(b, x, scale, zero)
    x, y = left.steps(b, x), right.steps(b, y)
    if b.op_type == "QLinearAdd":
        steps = b.add(b.mul(x, b.div(left.scale, result.scale)), b.mul(y, b.div(right.scale, result.scale)))
    else:
        steps = b.mul(b.mul(x, y), b.div(b.mul(left.scale, right.scale), result.scale))
    return rounded(b, b.add(steps, result.zero), None, result.dtype)


@converts("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    b: Context, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None
) -> Value:
    return Grid.of(b, x, scale, zero).encoded(b, b.map("sigmoid", Grid.of(b, x, x_scale, x_zero).decoded(b, x)))


@converts("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    b: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    real = Grid.of(b, x, x_scale, x_zero).decoded(b, x)
    return Grid.of(b, x, scale, zero).encoded(b, b.where(b.less(real, 0), b.mul(real, alpha), real))


@converts("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    b: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    real, result = Grid.of(b, x, x_scale, x_zero).decoded(b, x), Grid.of(b, x, scale, zero)
    if opset < 13:
        real, axis = as_rows(b, real, axis), -1
    shares = softmax_along(b, real, axis, log=False)
    levels = b.map("floor", b.div(1, result.scale))  # ONNX Runtime's stand-in for the reciprocal
    return rounded(b, b.mul(b.reshape(shares, x.shape), levels), result.zero, result.dtype)


def _requantised(b: Context, x: Value, scale: Value, zero: Value | None, result: Grid) -> Value:
    source = Grid.of(b, x, scale, zero)
    pairs = (source.scale.data, result.scale.data), (source.zero.data, result.zero.data)
    if x.dtype != result.dtype:
        raise ShapeError(f"the operands must be {result.dtype.name} like the result, but one is {x.type}")
    if all(old is not None and old == new for old, new in pairs):
        return x
    return result.encoded(b, source.decoded(b, x))


@converts("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(b: Context, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    if not inputs or len(inputs) % 3:
        raise ShapeError(f"each part must have a scale and a zero point, but they are {len(inputs)} inputs in all")
    result = Grid.of(b, zero, scale, zero)
    parts = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    return b.concat([_requantised(b, *part, result) for part in parts], axis)


@converts("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    b: Context,
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    result = Grid.of(b, zero, scale, zero)
    return b.where(condition, _requantised(b, x, x_scale, x_zero, result), _requantised(b, y, y_scale, y_zero, result))


def _image_means(b: Context, x: Value, source: Grid, result: Grid) -> Value:
    """Of a channels-last image, with its axes kept. The sums are integers, and so exact."""
    area = dims.product(x.shape[1:-1])
    total = b.reduce("add", b.sub(b.cast(x, I64), b.cast(source.zero, I64)), range(1, x.rank - 1))
    factor = b.div(source.scale, b.mul(result.scale, area))
    return rounded(b, b.mul(b.cast(total, F32), factor), result.zero, result.dtype)


@converts("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(
    b: Context, x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: int = 0
) -> Value:
    check_min_rank("the input", x, 3)
    channels = -1 if channels_last else 1
    means = _image_means(b, b.move_axis(x, channels, -1), Grid.of(b, x, x_scale, x_zero), Grid.of(b, x, scale, zero))
    return b.move_axis(means, -1, channels)


@converts("QLinearAveragePool", domain=MICROSOFT)
@passes_on(place_windows)
def qlinear_average_pool(
    b: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    channels_last: int = 0,
    count_include_pad: int = 0,
    **placement: Any,
) -> Value:
    check_min_rank("the input", x, 3)
    source, result = Grid.of(b, x, x_scale, x_zero), Grid.of(b, x, scale, zero)
    x = b.move_axis(x, channels := -1 if channels_last else 1, -1)
    image = x.shape[1:-1]
    windows = place_windows(b, image, kernel_shape, partial=True, **placement)
    unpadded = all((w.before, w.after, w.overhang) == (0, 0, 0) for w in windows)
    if unpadded and image == tuple(kernel_shape):  # ONNX Runtime takes this for a global pool
        return b.move_axis(_image_means(b, x, source, result), -1, channels)
    total = window_sums(b, source.decoded(b, x), windows)
    # Unlike in AveragePool, what ceil_mode adds counts as padding too.
    if count_include_pad or unpadded:
        mean = b.div(total, dims.product(kernel_shape))
    else:
        mean = b.div(total, window_sums(b, b.full((1, *image, 1), 1, F32), windows))
    return b.move_axis(rounded(b, b.add(b.div(mean, result.scale), result.zero), None, result.dtype), -1, channels)


@converts("NhwcMaxPool", domain=MICROSOFT)
@passes_on(max_pool, place_windows)
def nhwc_max_pool(b: Context, x: Value, **attributes: Any) -> Value:
    check_min_rank("the input", x, 3)
    return b.move_axis(max_pool(b, b.move_axis(x, -1, 1), **attributes)[0], 1, -1)


@converts("QLinearConv", domain=MICROSOFT)
@passes_on(convolve, place_windows)
def qlinear_conv_in_either_layout(
    b: Context, x: Value, *inputs: Value, channels_last: int = 0, **attributes: Any
) -> Value:
    check_min_rank("the input", x, 3)
    channels = -1 if channels_last else 1
    return b.move_axis(qlinear_conv(b, b.move_axis(x, channels, 1), *inputs, **attributes), 1, channels)


@converts("QGemm", domain=MICROSOFT)
def qgemm(
    b: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Value:
    check_rank("A", x, 2)
    check_rank("B", w, 2)
    x, w = swap_last(b, x) if transA else x, swap_last(b, w) if transB else w
    total = matmul_integer(b, x, w, b.scalar(x_zero), spread(b, w_zero, w, 1))
    if bias is not None:
        total = b.add(total, b.broadcastable(bias, total.shape))
    factor = b.mul(b.mul(b.scalar(x_scale), alpha), spread(b, w_scale, total, 1))
    steps = b.mul(b.cast(total, F32), factor if scale is None else b.div(factor, b.scalar(scale)))
    return steps if zero is None else rounded(b, steps, b.scalar(zero), zero.dtype)
