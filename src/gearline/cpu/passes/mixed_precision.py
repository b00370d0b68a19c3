"""Rounds the operands of a training step's products to bfloat16, where the weights are not constant.

Sums and all else stay float32, except that a convolution's result is stored in bfloat16 if several nodes read it, as
those of a batch norm do. `lower_precision` rounds the products with frozen weights.
"""

from __future__ import annotations

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import BF16, F32
from gearline.ops.base import Movement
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
    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(op := node.op, MatMul | Conv):
            return None
        x, w = node.inputs
        dense = w.rank == 2 if isinstance(op, MatMul) else op.groups == 1
        short = dims.at_most(dims.product(w.shape[:-1]), _SHORTEST_SUM - 1)
        if short or not dense or w.data is not None or x.dtype != F32 or w.dtype not in (F32, BF16):
            return None
        y = b.emit(op, b.cast(narrowed(b, x), F32), b.cast(w, BF16))
        return b.cast(b.cast(y, BF16), F32) if isinstance(op, Conv) and b.uses[node.output] > 1 else y

    if rounds_products(settings):
        rewrite(graph, rule)
