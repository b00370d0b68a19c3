"""Takes out casts to integers and back that change nothing, as between a quantised layer and a reader of floats."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from gearline.cpu.ops.packed import Depthwise, SmallGroups
from gearline.graph.core import Node, Value
from gearline.graph.dtypes import F32, highest, is_integer, lowest
from gearline.ops.elementwise import FUNCTIONS, Map
from gearline.ops.movement import numbers
from gearline.passes.rewrite import Rewriter, operands, rule_pass

_DEEPEST = 16
_EXACT, _LARGEST = 2.0**24, 2.0**100


class _Range(NamedTuple):
    """Bounds on floats that are all finite."""

    low: float
    high: float
    whole: bool
    may_be_minus_zero: bool = False


@rule_pass
def round_trips(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Map) or node.op.function != "cast" or node.output.dtype != F32:
        return None
    (x,), low, high = node.inputs, -_EXACT, _EXACT
    while is_integer(x.dtype) and b.uses[x] == 1 and (source := operands(x, "cast")):
        low, high, (x,) = max(low, lowest(x.dtype)), min(high, highest(x.dtype)), source
    found = _range(x, _DEEPEST) if x is not node.inputs[0] else None
    return (
        x if found and found.whole and not found.may_be_minus_zero and low <= found.low <= found.high <= high else None
    )


def _range(x: Value, room: int) -> _Range | None:
    if x.dtype != F32 or x.size == 0 or not room:
        return None
    if (data := x.data) is not None:
        whole, minus_zero = (data == np.rint(data)).all(), np.signbit(data[data == 0]).any()
        found = _Range(float(data.min()), float(data.max()), bool(whole), bool(minus_zero))
    elif (source := operands(x, "cast")) and is_integer(source[0].dtype):
        found = _Range(lowest(source[0].dtype), highest(source[0].dtype), whole=True)
    elif x.producer and (computed := _computed(x.producer, room - 1)):
        found = computed
    else:
        return None
    return found if -_LARGEST < found.low <= found.high < _LARGEST else None


def _computed(node: Node, room: int) -> _Range | None:
    function = node.op.function if isinstance(node.op, Map) else None
    is_sum = isinstance(node.op, Depthwise | SmallGroups) and node.inputs[1].data is not None
    if not is_sum and function not in ("add", "sub", "mul", "div", "max", "min", "round"):
        return None
    parts = [part for x in node.inputs if (part := _range(x, room))]
    if len(parts) < len(node.inputs) or (function == "div" and parts[1].low <= 0):
        return None
    whole, minus_zeros = all(part.whole for part in parts), [part.may_be_minus_zero for part in parts]
    if function is None:
        bound = math.prod(numbers(node.inputs[1].shape[:-1])) * math.prod(max(-part.low, part.high) for part in parts)
        return _Range(-bound, bound, whole and bound <= _EXACT)
    with np.errstate(over="ignore"):  # in float32, so that the bounds round as the elements do
        ends = itertools.product(*(np.array(part[:2], F32) for part in parts))
        corners = [float(FUNCTIONS[function].array(*corner)) for corner in ends]
    minus_zero = all(minus_zeros) if function == "add" else any(minus_zeros) or function not in ("max", "min")
    return _Range(min(corners), max(corners), function == "round" or (whole and function != "div"), minus_zero)
