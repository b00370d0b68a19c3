"""Fuses `softmax(f(q @ k)) @ v`, where `f` is any chain of elementwise steps: a scale, a mask, a cap."""

from __future__ import annotations

from gearline.graph.core import Graph, Node, Value
from gearline.ops.attention import Attention
from gearline.ops.products import MatMul
from gearline.ops.reduce import Softmax
from gearline.passes.chains import chain_from
from gearline.passes.rewrite import Rewriter, Settings, number, operands, rewrite


def attention(graph: Graph, settings: Settings) -> None:
    rewrite(graph, _rule)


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
    if not (found := chain_from(b, MatMul, softmax[1][0])):
        return None
    q, k = found.start.inputs
    b.absorb(*found.values, weights)
    return b.emit(Attention(found.chain, guarded), q, b.move_axis(k, -1, -2), v, *found.extras)
