"""Keeps one copy of a large frozen matrix that both passes of a training step multiply by.

Folding would pack it twice, once for each. Packing it in each step, as a weight in training is, takes a few percent of
the time and half of the memory. Matrices that `narrow_weights` will store in 16 bits are left alone.
"""

from __future__ import annotations

import numpy as np

from gearline.casting import astype
from gearline.graph.core import Graph, Node, Value, constant
from gearline.graph.dtypes import BF16, F16, F32, Array
from gearline.ops.block_transpose import BlockTranspose, swap_last_axes
from gearline.ops.movement import Unfoldable
from gearline.ops.products import MatMul
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_LARGE = 1 << 16  # elements


def stored_once(graph: Graph, settings: Settings) -> None:
    """Runs while the transposes of constants are not folded yet."""
    rounds, views = settings.precision.products == "bf16", dict[Value, Value]()
    swapped = {node.inputs[0] for node in graph.nodes if isinstance(node.op, BlockTranspose)}

    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, MatMul):
            return None
        x, given = node.inputs
        w = made[1][0] if (made := given.made_by(BlockTranspose)) else given
        if w not in swapped or w.data is None or w.dtype != F32 or w.rank != 2 or w.data.size < _LARGE:
            return None
        if w not in views:
            if not rounds and _looks_narrow(w.data):
                return None
            turned = w.data.T.flags.c_contiguous
            data = w.data.T if turned else w.data
            stored = b.emit(Unfoldable(), constant(astype(data, BF16) if rounds else data))
            views[w] = b.move_axis(stored, 0, 1) if turned else stored
        return b.emit(node.op, x, swap_last_axes(b, views[w]) if made else views[w])

    rewrite(graph, rule)


def _looks_narrow(w: Array) -> bool:
    with np.errstate(over="ignore"):
        return any(np.array_equal(astype(astype(w[0], dtype), F32), w[0]) for dtype in (BF16, F16))
