"""Fuses `softmax(f(q @ k)) @ v`, where `f` is any chain of elementwise steps: a scale, a mask, a cap."""

from __future__ import annotations

from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import F32
from gearline.ops.attention import Attention
from gearline.ops.elementwise import Map
from gearline.ops.products import MatMul
from gearline.ops.reduce import Softmax
from gearline.passes.rewrite import Rewriter, Settings, number, operands, rewrite

_MOST_STEPS = 8


def attention(graph: Graph, settings: Settings) -> None:
    rewrite(graph, _rule)


def _steps_from_product(b: Rewriter, scores: Value, room: int) -> list[tuple[Value, int]] | None:
    """The values from the product to `scores`, each with the position at which it reads the one before."""
    if b.uses[scores] != 1 or scores.dtype != F32:
        return None
    if scores.made_by(MatMul):
        return [(scores, 0)]
    for position, x in enumerate(made[1] if room and (made := scores.made_by(Map)) else ()):
        if x.type == scores.type and (earlier := _steps_from_product(b, x, room - 1)):
            return [*earlier, (scores, position)]
    return None


def _rule(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, MatMul) or b.uses[node.inputs[0]] != 1:
        return None
    weights, v = node.inputs
    # Exporters guard against rows that are masked entirely with where(isnan(p), 0, p).
    guard = operands(weights, "where")
    guarded = bool(guard) and operands(guard[0], "isnan") == [guard[2]] and number(guard[1]) == 0
    if guarded:
        if (b.uses[guard[0]], b.uses[guard[2]]) != (1, 2) or guard[2].type != weights.type:
            return None
        weights = guard[2]
    softmax = weights.made_by(Softmax)
    if not softmax or softmax[0].log or weights.shape[:-1] != node.output.shape[:-1]:
        return None
    if not (chain := _steps_from_product(b, softmax[1][0], _MOST_STEPS)):
        return None
    (product, _), *later = chain
    assert product.producer
    q, k = product.producer.inputs
    steps, extras = [], []
    for value, position in later:
        assert value.producer and isinstance(value.producer.op, Map)
        steps.append((value.producer.op, position, len(value.producer.inputs) - 1))
        extras += [x for i, x in enumerate(value.producer.inputs) if i != position]
    b.absorb(*(value for value, _ in chain), weights)
    return b.emit(Attention(tuple(steps), guarded), q, b.move_axis(k, -1, -2), v, *extras)
