"""Rounds the operands of a training step's products to bfloat16, where the weights are not constant.

Sums and all else stay float32, except that a convolution's result, with its bias, is stored in bfloat16 if several
nodes read it, as those of a batch norm do. The gradient of a Relu looks at the rounded copy of its result, if there is
one, so that the other need not be kept. `lower_precision` rounds the products with frozen weights.
"""

from __future__ import annotations

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import BF16, F32
from gearline.ops.base import Movement
from gearline.ops.elementwise import Map
from gearline.ops.products import Conv, MatMul
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_SHORTEST_SUM = 16  # a shorter one costs less than its rounding


def rounds_products(settings: Settings) -> bool:
    """Whether bfloat16 is asked for, and the processor multiplies it. Rounding would otherwise only cost time."""
    return settings.precision.products == "bf16" and BF16.name in settings.target.dots


def narrowed(b: Rewriter, x: Value) -> Value:
    """`x` as bfloat16. It is rounded before any movements, so that all its readers share one copy."""
    moves: list[Movement] = []
    while (moved := x.made_by(Movement)) and moved[1][0].size == x.size:
        moves.insert(0, moved[0])
        (x,) = moved[1]
    x = b.cast(x, BF16)
    for move in moves:
        x = b.emit(move, x)
    return x


def mixed_precision(graph: Graph, settings: Settings) -> None:
    results, operands = set[Value](), set[Value]()

    def stored(b: Rewriter, node: Node, y: Value) -> Value:
        if b.uses[node.output] > 1:
            return b.cast(b.cast(y, BF16), F32)
        results.add(y)
        return y

    def rule(b: Rewriter, node: Node) -> Value | None:
        if isinstance(op := node.op, Map) and len(node.inputs) == 2:
            x, other = node.inputs
            if op.function == "add" and x in results and other.size == x.shape[-1]:
                return stored(b, node, b.add(x, other))
            if op.function == "equal" and x in operands and other.size == 1 and other.data == 0:
                return b.equal(b.cast(narrowed(b, x), F32), other)
        if not isinstance(op, MatMul | Conv):
            return None
        x, w = node.inputs
        dense = w.rank == 2 if isinstance(op, MatMul) else op.groups == 1
        short = dims.at_most(dims.product(w.shape[:-1]), _SHORTEST_SUM - 1)
        if short or not dense or w.data is not None or x.dtype != F32 or w.dtype not in (F32, BF16):
            return None
        y = b.emit(op, b.cast(narrowed(b, x), F32), b.cast(w, BF16))
        operands.add(x)
        return stored(b, node, y) if isinstance(op, Conv) else y

    if rounds_products(settings):
        rewrite(graph, rule)
