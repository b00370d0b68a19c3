"""Arithmetic, logic and activations. Those left out, such as HardSwish, have a good function body."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import F32, F64, I64, DType, is_arithmetic, is_float, working
from gearline.onnx_io.converters.casts import convert, widened
from gearline.onnx_io.converters.operands import wide_floats
from gearline.onnx_io.registry import Context, converts
from gearline.ops.build import Operand
from gearline.ops.symbols import Sizes

_BY_ZERO = "an integer is divided by zero"
_MAPS = {
    **{name: name.lower() for name in (
        "Add", "Sub", "Mul", "Neg", "Abs", "Sign", "And", "Or", "Xor", "Not", "Equal", "Less", "Floor", "Ceil",
        "Round", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Sigmoid", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan",
        "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh",
    )},
    "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor", "BitwiseNot": "not", "LessOrEqual": "less_equal",
}  # fmt: skip


@converts(*_MAPS)
def one_map(b: Context, *operands: Value) -> Value:
    return b.map(_MAPS[b.op_type], *operands)


@converts("Greater", "GreaterOrEqual")
def greater(b: Context, x: Value, y: Value) -> Value:
    return b.map("less" if b.op_type == "Greater" else "less_equal", y, x)


@converts("Max", "Min")
def extreme(b: Context, *operands: Value) -> Value:
    return functools.reduce(functools.partial(b.map, b.op_type.lower()), operands)


@converts("Sum", "Mean")
def total(b: Context, *operands: Value) -> Value:
    result = functools.reduce(b.add, [widened(b, x) for x in operands])
    return b.cast(b.div(result, len(operands)) if b.op_type == "Mean" else result, operands[0].dtype)


def _divided(b: Context, function: str, x: Value, y: Value) -> Value:
    """A quotient or a remainder. Integers have none for a divisor of 0, so that is an error."""
    size = dims.product(b.broadcast_shape(x.shape, y.shape))
    if is_float(y.dtype) or size == 0:
        return b.map(function, x, y)
    if sizes := y.made_by(Sizes):  # guards leave the result an expression of dims
        for item in sizes[0].items:
            b.require(dims.maximum(item - 1, -1 - item, -size), _BY_ZERO)
    elif y.data is None or not y.data.all():
        holds = b.map("not", b.equal(y, 0))
        y = b.checked(y, holds if size == y.size else b.map("or", holds, b.equal(b.sizes(size), 0)), _BY_ZERO)
    return b.map(function, x, y)


@converts("Div")
def divide(b: Context, x: Value, y: Value) -> Value:
    return _divided(b, "div", x, y)


@converts("Mod")
def mod(b: Context, x: Value, y: Value, *, fmod: int = 0) -> Value:
    b.choice("fmod", fmod, 0, 1)
    return _divided(b, "fmod" if fmod else "mod", x, y)


@converts("BitShift")
def bit_shift(b: Context, x: Value, y: Value, *, direction: str) -> Value:
    b.choice("direction", direction, "LEFT", "RIGHT")
    return b.map(f"shift_{direction.lower()}", x, y)


def _power_type(x: Value, y: Value) -> DType:
    """A type that holds both the base and the exponent."""
    if x.dtype == y.dtype:
        return x.dtype
    if not is_float(x.dtype):
        return F64 if is_float(y.dtype) else I64
    with np.errstate(over="ignore"):
        if y.data is not None and np.array_equal(y.data.astype(x.dtype).astype(F64), y.data.astype(F64)):
            return x.dtype
    return np.promote_types(working(x.dtype), working(y.dtype))


@converts("Pow")
def power(b: Context, x: Value, y: Value) -> Value:
    dtype = _power_type(x, y)
    return b.cast(b.map("pow", b.cast(x, dtype), b.cast(y, dtype)), x.dtype)


@converts("Reciprocal")
def reciprocal(b: Context, x: Value) -> Value:
    return b.div(1, x)


@converts("Erf")
def erf(b: Context, x: Value) -> Value:
    return b.cast(b.map("erf", x if is_float(x.dtype) else b.cast(x, F64)), x.dtype)


@converts("IsNaN")
def is_nan(b: Context, x: Value) -> Value:
    return b.map("isnan", x if is_arithmetic(x.dtype) else convert(b, x, F32))


@converts("IsInf")
def is_inf(b: Context, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = x if is_float(x.dtype) else convert(b, x, F32)
    if detect_negative and detect_positive:
        return b.equal(b.map("abs", x), math.inf)
    return b.equal(x, math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@converts("Where")
def where(b: Context, test: Value, x: Value, y: Value) -> Value:
    return b.where(test, x, y)


@converts("Clip")
def clip(b: Context, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    for function, limit in (("max", min), ("min", max)):
        if limit is not None:
            x = b.map(function, x, b.scalar(limit) if isinstance(limit, Value) else limit)
    return x


@converts("Relu")
def relu(b: Context, x: Value) -> Value:
    return b.map("max", x, 0)


@converts("PRelu")
def parametric_relu(b: Context, x: Value, slope: Value) -> Value:
    return b.where(b.less(0, x), x, b.mul(x, slope))


@converts("Shrink")
def shrink(b: Context, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = widened(b, x) if is_float(x.dtype) else b.cast(x, F64)
    above = b.where(b.less(lambd, wide), b.sub(wide, bias), 0)
    return b.cast(b.where(b.less(wide, -lambd), b.add(wide, bias), above), x.dtype)


def _activation(op_type: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Registers a formula on floats, which is computed in float32 at least and rounded once."""

    def register(formula: Callable[..., Value]) -> Callable[..., Value]:
        @converts(op_type)
        @functools.wraps(formula)
        def converter(b: Context, x: Value, **attributes: object) -> Value:
            return b.cast(formula(b, wide_floats(b, x), **attributes), x.dtype)

        return converter

    return register


@_activation("LeakyRelu")
def leaky_relu(b: Context, x: Value, *, alpha: float = 0.009999999776482582) -> Value:
    return b.where(b.less(0, x), x, b.mul(x, alpha))  # so that the slope at 0 is alpha, as in PyTorch


@_activation("ThresholdedRelu")
def thresholded_relu(b: Context, x: Value, *, alpha: float = 1.0) -> Value:
    return b.where(b.less(alpha, x), x, 0)


@_activation("Elu")
def elu(b: Context, x: Value, *, alpha: float = 1.0) -> Value:
    return b.where(b.less(x, 0), b.mul(b.map("expm1", x), alpha), x)


@_activation("Selu")
def selu(b: Context, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return b.mul(elu(b, x, alpha=alpha), gamma)


@_activation("Celu")
def celu(b: Context, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 0:
        raise ShapeError("alpha must not be 0")
    return b.where(b.less(x, 0), b.mul(b.map("expm1", b.div(x, alpha)), alpha), x)


@_activation("HardSigmoid")
def hard_sigmoid(b: Context, x: Value, *, alpha: float = 0.20000000298023224, beta: float = 0.5) -> Value:
    return b.clip(b.add(b.mul(x, alpha), beta), 0, 1)


@_activation("Softsign")
def softsign(b: Context, x: Value) -> Value:
    return b.div(x, b.add(b.map("abs", x), 1))


@_activation("Softplus")
def softplus(b: Context, x: Value) -> Value:
    return b.map("logaddexp", x, 0)


@_activation("Gelu")
def gelu(b: Context, x: Value, *, approximate: str = "none") -> Value:
    b.choice("approximate", approximate, "none", "tanh")
    if approximate == "none":
        return b.map("gelu", x)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
    scale = 2 * math.sqrt(2 / math.pi)
    return b.mul(x, b.map("sigmoid", b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715 * scale), scale))))


@converts("Mish")
def mish(b: Context, x: Value) -> Value:
    """`tanh(log(1 + e))` is `n / (n + 2)` with `n = e * (e + 2)`, which takes one exponential and no cancellation."""
    wide = widened(b, x)
    e = b.map("exp", b.map("min", wide, 40))
    n = b.mul(e, b.add(e, 2))
    return b.cast(b.mul(wide, b.div(n, b.add(n, 2))), x.dtype)
