"""Reductions, running sums and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gearline.graph import dims
from gearline.graph.core import Value
from gearline.graph.dtypes import F64, I64, U64, is_float
from gearline.onnx_io.converters.casts import widened
from gearline.onnx_io.registry import Context, Ints, converts
from gearline.ops.cumulate import NEUTRALS, Cumulate
from gearline.ops.movement import replaced
from gearline.ops.reduce import Softmax


def as_rows(b: Context, x: Value, axis: int) -> Value:
    """With the axes from `axis` on made into one."""
    axis = b.axis(axis, x.rank)
    return b.reshape(x, [*x.shape[:axis], dims.product(x.shape[axis:])])


def _real(b: Context, x: Value) -> Value:
    return widened(b, x) if is_float(x.dtype) else b.cast(x, F64)


def sum_of_squares(b: Context, x: Value, axes: Sequence[int]) -> Value:
    return b.reduce("add", b.mul(x, x), axes)


def _mean(b: Context, x: Value, axes: Sequence[int]) -> Value:
    return b.mean(widened(b, x) if is_float(x.dtype) or x.dtype == U64 else b.cast(x, I64), axes)


def _log_sum_exp(b: Context, x: Value, axes: Sequence[int]) -> Value:
    x = _real(b, x)
    peak = b.reduce("max", x, axes)
    shift = b.where(b.less(b.map("abs", peak), math.inf), peak, 0)
    return b.add(b.map("log", b.reduce("add", b.map("exp", b.sub(x, shift)), axes)), shift)


# Each keeps the axes, and may give a wider type.
_REDUCTIONS: dict[str, Callable[[Context, Value, Sequence[int]], Value]] = {
    "ReduceSum": lambda b, x, axes: b.reduce("add", x, axes),
    "ReduceProd": lambda b, x, axes: b.reduce("mul", x, axes),
    "ReduceMax": lambda b, x, axes: b.reduce("max", x, axes),
    "ReduceMin": lambda b, x, axes: b.reduce("min", x, axes),
    "ReduceMean": _mean,
    "ReduceL1": lambda b, x, axes: b.reduce("add", b.map("abs", x), axes),
    "ReduceL2": lambda b, x, axes: b.map("sqrt", sum_of_squares(b, _real(b, x), axes)),
    "ReduceSumSquare": lambda b, x, axes: sum_of_squares(b, widened(b, x), axes),
    "ReduceLogSum": lambda b, x, axes: b.map("log", b.reduce("add", _real(b, x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@converts(*_REDUCTIONS)
def reduce(
    b: Context, x: Value, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    chosen = b.ints(() if axes is None else axes) or range(0 if noop_with_empty_axes else x.rank)
    result = b.cast(_REDUCTIONS[b.op_type](b, x, chosen), x.dtype)
    return result if keepdims else b.squeeze(result, *chosen)


@converts("CumSum", "CumProd")
def cumulate(b: Context, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    b.same(axis.size, 1, "the number of axes and 1")
    along = b.axis(b.ints(axis)[0], x.rank)
    op, n = Cumulate("add" if b.op_type == "CumSum" else "mul", along), x.shape[along]

    def ordered(x: Value) -> Value:
        return b.slice(x, along, n - 1, n, -1) if reverse else x

    x, nothing = ordered(x), (0,) * x.rank
    if exclusive:
        x = b.pad(x, replaced(nothing, along, 1), replaced(nothing, along, -1), NEUTRALS[op.function])
    return ordered(b.emit(op, x))


@converts("LogCumSumExp")
def log_cum_sum_exp(b: Context, x: Value, *, axis: int = 0) -> Value:
    return b.emit(Cumulate("logaddexp", b.axis(axis, x.rank)), x)


def softmax_along(b: Context, x: Value, axis: int, *, log: bool) -> Value:
    axis = b.axis(axis, x.rank)
    if all(length == 1 for length in x.shape[axis + 1 :]):
        return b.reshape(b.emit(Softmax(log), as_rows(b, x, axis)), x.shape)
    # The row kernel would have to gather. These reductions run their vectors along the later axes.
    wide = widened(b, x)
    shifted = b.sub(wide, b.reduce("max", wide, [axis]))
    powers = b.map("exp", shifted)
    if not log:
        return b.cast(b.div(powers, b.reduce("add", powers, [axis])), x.dtype)
    # The peak's own 1 is kept out of the sum, in which it would drown small terms.
    peaks = b.equal(shifted, 0)
    ties = b.sub(b.reduce("add", b.cast(peaks, wide.dtype), [axis]), 1)
    rest = b.add(b.reduce("add", b.where(peaks, 0, powers), [axis]), ties)
    return b.cast(b.sub(shifted, b.map("log1p", rest)), x.dtype)


@converts("Softmax", "LogSoftmax")
def softmax(b: Context, x: Value, *, axis: int | None = None) -> Value:
    log = b.op_type == "LogSoftmax"
    if b.opset < 13:
        return b.reshape(b.emit(Softmax(log), as_rows(b, x, 1 if axis is None else axis)), x.shape)
    return softmax_along(b, x, -1 if axis is None else axis, log=log)
