"""Computes before broadcasting, and not after. Exporters spread a mask over all queries first, and then convert it."""

from __future__ import annotations

from gearline.graph.core import Node, Value
from gearline.graph.dtypes import BOOL
from gearline.ops.build import GraphBuilder
from gearline.ops.elementwise import Map
from gearline.ops.movement import Expand, Transpose
from gearline.ops.reduce import Reduce
from gearline.passes.axes import any_index, formula
from gearline.passes.rewrite import Rewriter, number, rule_pass


@rule_pass
def broadcasts(b: Rewriter, node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, Map | Transpose | Reduce | Expand):
        return None
    y, inputs = node.output, [unspread(x) for x in node.inputs]
    compares = isinstance(op, Map) and op.function in ("less", "less_equal")
    if compares and isinstance(truth := formula(y, any_index(y.shape)), int):  # as whether a position is at least 0
        return b.full(y.shape, truth, BOOL)
    if inputs == node.inputs:
        return None
    if op == Map("and", BOOL) and len(open_tests := [x for x in inputs if not number(x)]) == 1:
        return b.expand(open_tests[0], y.shape)
    if isinstance(op, Transpose | Reduce):
        inputs = [with_rank(b, inputs[0], y.rank)]
        if isinstance(op, Reduce) and any(inputs[0].shape[i] != node.inputs[0].shape[i] for i in op.axes):
            return None
    return b.expand(b.emit(op, *inputs), y.shape)


def unspread(x: Value) -> Value:
    """What `x` is a broadcast of, or else `x`. A length that only a run knows to be 1 does not count."""
    if not (made := x.made_by(Expand)):
        return x
    (source,) = made[1]
    lengths = zip(source.shape[::-1], x.shape[::-1], strict=False)
    return source if all(have in (1, want) for have, want in lengths) else x


def with_rank(b: GraphBuilder, x: Value, rank: int) -> Value:
    return b.unsqueeze(x, *range(rank - x.rank))
