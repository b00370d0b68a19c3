"""Recognises layer and RMS normalisation that an exporter has written out."""

from __future__ import annotations

from gearline.graph.core import Node, Value
from gearline.graph.dtypes import F32, F64
from gearline.graph.listeners import decline
from gearline.ops.reduce import Norm, Reduce
from gearline.passes.rewrite import Rewriter, either_way, number, operands, rule_pass


def _averaged(mean: Value) -> Value | None:
    """`x`, if this is its mean along the last axis."""
    if (quotient := operands(mean, "div")) and (made := quotient[0].made_by(Reduce)):
        op, (x,) = made
        if op == Reduce("add", (x.rank - 1,)) and number(quotient[1]) == x.shape[-1] and mean.rank == x.rank:
            return x
    return None


def _quotient(value: Value) -> tuple[Value, Value] | None:
    """`a` and `b`, if this is `a / b` or `a * (1 / b)`."""
    for a, inverse in either_way(value, "mul"):
        if (pair := operands(inverse, "div")) and number(pair[0]) == 1:
            return a, pair[1]
    pair = operands(value, "div")
    return (pair[0], pair[1]) if pair else None


@rule_pass
def norms(b: Rewriter, node: Node) -> Value | None:
    """`d / sqrt(mean(d * d) + epsilon)`, where `d` is `x - mean(x)`, or else anything."""
    if len(node.outputs) != 1 or not (quotient := _quotient(node.output)):
        return None
    deviation, root = quotient
    if not (total := operands(root, "sqrt")):
        return None
    if deviation.type != node.output.type or deviation.dtype not in (F32, F64):
        decline("norms", root.producer, f"it divides a {deviation.type}, not float32 or float64 of the result's shape")
        return None
    reason = "what is under the root is not a mean along the last axis alone, with that axis kept, plus a number"
    for variance, small in either_way(total[0], "add"):
        square, epsilon = _averaged(variance), number(small)
        if square and epsilon is None:
            reason = "its epsilon is not one constant number"
        elif square and operands(square, "mul") != [deviation, deviation]:
            reason = "the mean is not of the square of the very value that is divided"
        elif square and epsilon is not None:
            b.absorb(square, variance, total[0], root)
            if (pair := operands(deviation, "sub")) and _averaged(pair[1]) is pair[0]:
                b.absorb(pair[1], deviation)
                return b.emit(Norm(epsilon), pair[0])
            return b.emit(Norm(epsilon, centred=False), deviation)
    decline("norms", root.producer, reason)
    return None
