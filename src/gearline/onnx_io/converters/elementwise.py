"""Arithmetic, logic and activations."""

from __future__ import annotations

import functools
import math

from gearline.graph.core import Value
from gearline.graph.dtypes import F64, is_float
from gearline.onnx_io.registry import Context, converts
from gearline.ops.build import Operand

_SAME_NAME = "Add Sub Mul Div Neg Abs Sign And Or Xor Not Equal Less IsNaN Floor Ceil Round Sqrt Exp Log Tanh Erf Sigmoid Sin Cos"


@converts(*_SAME_NAME.split())
def same_name(b: Context, *operands: Value) -> Value:
    return b.map(b.op_type.lower(), *operands)


@converts("Greater", "GreaterOrEqual", "LessOrEqual")
def compare(b: Context, x: Value, y: Value) -> Value:
    function = "less" if b.op_type == "Greater" else "less_equal"
    return b.map(function, x, y) if b.op_type == "LessOrEqual" else b.map(function, y, x)


@converts("Max", "Min", "Sum")
def combine(b: Context, *operands: Value) -> Value:
    return functools.reduce(functools.partial(b.map, b.op_type.lower().replace("sum", "add")), operands)


@converts("Pow")
def power(b: Context, x: Value, y: Value) -> Value:
    dtype = F64 if is_float(y.dtype) and not is_float(x.dtype) else x.dtype
    return b.cast(b.map("pow", b.cast(x, dtype), b.cast(y, dtype)), x.dtype)


@converts("Reciprocal")
def reciprocal(b: Context, x: Value) -> Value:
    return b.div(1, x)


@converts("Where")
def where(b: Context, test: Value, x: Value, y: Value) -> Value:
    return b.where(test, x, y)


@converts("Cast")
def cast(b: Context, x: Value, *, to: int) -> Value:
    return b.cast(x, b.dtype(to))


@converts("Clip")
def clip(b: Context, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    for function, limit in (("max", min), ("min", max)):
        if limit is not None:
            x = b.map(function, x, b.scalar(limit) if isinstance(limit, Value) else limit)
    return x


@converts("Relu")
def relu(b: Context, x: Value) -> Value:
    return b.map("max", x, 0)


@converts("LeakyRelu")
def leaky_relu(b: Context, x: Value, *, alpha: float = 0.01) -> Value:
    return b.where(b.less(x, 0), b.mul(x, alpha), x)


@converts("Softplus")
def softplus(b: Context, x: Value) -> Value:
    return b.add(b.map("max", x, 0), b.map("log1p", b.map("exp", b.map("neg", b.map("abs", x)))))


@converts("Gelu")
def gelu(b: Context, x: Value, *, approximate: str = "none") -> Value:
    b.choice("approximate", approximate, "none", "tanh")
    if approximate == "none":
        return b.map("gelu", x)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
    scale = 2 * math.sqrt(2 / math.pi)
    return b.mul(x, b.map("sigmoid", b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715 * scale), scale))))
