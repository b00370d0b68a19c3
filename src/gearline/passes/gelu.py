"""Recognises `x * 0.5 * (1 + erf(x / sqrt(2)))`, with its factors in any order."""

from __future__ import annotations

import itertools
import math

from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import F32
from gearline.passes.rewrite import Rewriter, Settings, either_way, number, operands, rewrite


def gelu(graph: Graph, settings: Settings) -> None:
    rewrite(graph, _rule)


def _is(value: Value, wanted: float) -> bool:
    return math.isclose(number(value) or 0, wanted, rel_tol=2e-7)


def _is_step(step: Value, x: Value) -> bool:
    """Whether this is `1 + erf(x / sqrt(2))`."""
    for erf, one in either_way(step, "add"):
        if number(one) == 1 and (argument := operands(erf, "erf")):
            quotient = operands(argument[0], "div")
            divided = bool(quotient) and quotient[0] is x and _is(quotient[1], math.sqrt(2))
            return divided or any(a is x and _is(c, math.sqrt(0.5)) for a, c in either_way(argument[0], "mul"))
    return False


def _rule(b: Rewriter, node: Node) -> Value | None:
    for inner, last in either_way(node.output, "mul") if len(node.outputs) == 1 else ():
        for x, half, step in itertools.permutations([*pair, last]) if (pair := operands(inner, "mul")) else ():
            if number(half) == 0.5 and x.type == node.output.type and x.dtype == F32 and _is_step(step, x):
                b.absorb(step, inner)
                return b.map("gelu", x)
    return None
