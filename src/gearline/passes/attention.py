"""Fuses `softmax(f(q @ k)) @ v`, where `f` is any chain of elementwise steps: a scale, a mask, a cap."""

from __future__ import annotations

from gearline.graph.core import Graph, Node, Value
from gearline.graph.listeners import decline
from gearline.ops.attention import Attention
from gearline.ops.products import MatMul
from gearline.ops.reduce import Softmax
from gearline.passes.chains import chain_from, obstacle
from gearline.passes.rewrite import Rewriter, Settings, number, operands, rewrite


def attention(graph: Graph, settings: Settings) -> None:
    rewrite(graph, _rule)


def _rule(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, MatMul):
        return None
    weights, v = node.inputs
    # Exporters guard against rows that are masked entirely with where(isnan(p), 0, p).
    guard = operands(weights, "where")
    guarded = bool(guard) and operands(guard[0], "isnan") == [guard[2]] and number(guard[1]) == 0
    if guarded:
        weights = guard[2]
    softmax = weights.made_by(Softmax)
    if not softmax or softmax[0].log:
        return None
    if b.uses[node.inputs[0]] != 1 or (guarded and (b.uses[guard[0]], b.uses[weights]) != (1, 2)):
        reason = "its result is needed elsewhere too, so the whole matrix of weights must be stored"
    elif weights.type != node.inputs[0].type or weights.shape[:-1] != node.output.shape[:-1]:
        reason = "its result is broadcast on the way to the product with the values"
    elif found := chain_from(b, MatMul, softmax[1][0]):
        q, k = found.start.inputs
        b.absorb(*found.values, weights)
        k, v = b.cast(b.move_axis(k, -1, -2), q.dtype), b.cast(v, q.dtype)
        return b.emit(Attention(found.chain, guarded), q, k, v, *found.extras)
    else:
        reason = obstacle(b, MatMul, softmax[1][0], "a matrix product")
    decline("attention", weights.producer, reason)
    return None
