"""Recognises `x * 0.5 * (1 + erf(x / sqrt(2)))`, with its factors in any order."""

from __future__ import annotations

import itertools
import math

from gearline.graph.core import Node, Value
from gearline.graph.dtypes import F32
from gearline.graph.listeners import decline
from gearline.passes.rewrite import Rewriter, either_way, number, operands, rule_pass


def _is(value: Value, wanted: float) -> bool:
    return math.isclose(number(value) or 0, wanted, rel_tol=2e-7)


def _erf_in(step: Value) -> Node | None:
    """The erf, if this is `1 + erf(...)`."""
    return next((x.producer for x, one in either_way(step, "add") if number(one) == 1 and operands(x, "erf")), None)


def _is_scaled(argument: Value, x: Value) -> bool:
    """Whether this is `x / sqrt(2)`."""
    quotient = operands(argument, "div")
    divided = bool(quotient) and quotient[0] is x and _is(quotient[1], math.sqrt(2))
    return divided or any(a is x and _is(c, math.sqrt(0.5)) for a, c in either_way(argument, "mul"))


@rule_pass
def gelu(b: Rewriter, node: Node) -> Value | None:
    for inner, last in either_way(node.output, "mul") if len(node.outputs) == 1 else ():
        for x, half, step in itertools.permutations([*pair, last]) if (pair := operands(inner, "mul")) else ():
            if number(half) != 0.5 or not (erf := _erf_in(step)):
                continue
            if x.type != node.output.type or x.dtype != F32:
                decline("gelu", erf, f"it works on a {x.type}, not on float32 of the result's shape")
            elif not _is_scaled(erf.inputs[0], x):
                decline("gelu", erf, "its argument is not x / sqrt(2), to the precision of float32")
            else:
                b.absorb(*erf.inputs, erf.output, step, inner)
                return b.map("gelu", x)
    return None
