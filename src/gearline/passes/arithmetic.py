"""Removes arithmetic and casts that change nothing, and makes simple powers cheap. NaN and -0 keep their meaning."""

from __future__ import annotations

import numpy as np

from gearline.graph.core import Node, Value
from gearline.graph.dtypes import BF16, BOOL, F32, F64, DType, is_float, is_integer
from gearline.ops.elementwise import Map
from gearline.passes.rewrite import Rewriter, number, operands, rule_pass

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "or": 0, "xor": 0}
_COMMUTES = {"add", "mul", "and", "or", "xor"}


@rule_pass
def arithmetic(b: Rewriter, node: Node) -> Value | None:
    result = _simpler(b, node.op, node.inputs) if isinstance(node.op, Map) else None
    return result and b.expand(result, node.output.shape)


def _holds_all(wide: DType, narrow: DType) -> bool:
    if BF16 in (narrow, wide):
        return narrow == BOOL or (narrow == BF16 and wide in (F32, F64))
    if is_integer(narrow) and is_float(wide):
        return narrow.itemsize < wide.itemsize
    return narrow.kind in "biuf" and wide.kind in "biuf" and bool(np.can_cast(narrow, wide, "safe"))


def _simpler(b: Rewriter, op: Map, inputs: list[Value]) -> Value | None:
    x = inputs[0]
    if op.function == "identity" or (op.function == "cast" and x.dtype == op.dtype):
        return x
    if op.function == "cast" and (inner := operands(x, "cast")) and _holds_all(x.dtype, inner[0].dtype):
        # Floats that are out of an integer type's range do not convert as integers do.
        same_route = op.dtype == inner[0].dtype or not (is_float(x.dtype) and is_integer(op.dtype))
        return b.cast(inner[0], op.dtype) if same_route else None
    if op.function == "where" and (test := number(x)) is not None:
        return inputs[1] if test else inputs[2]
    if len(inputs) != 2:
        return None
    neutral = 1 if (op.function, op.dtype) == ("and", BOOL) else _NEUTRAL.get(op.function)
    if neutral is not None and not (neutral == 0 and is_float(op.dtype)):
        for value, other in (inputs, inputs[::-1])[: 1 + (op.function in _COMMUTES)]:
            if number(other) == neutral:
                return value
    if op.function == "pow" and (exponent := number(inputs[1])) in (2, 3):
        return b.mul(x, x) if exponent == 2 else b.mul(b.mul(x, x), x)
    return None
