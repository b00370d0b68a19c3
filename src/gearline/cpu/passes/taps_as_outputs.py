"""Widens a convolution whose groups have one vector of outputs at most, which would load a pixel for each multiply-add.

Each tap along the width gets outputs of its own. Those are then moved to their places and added up.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from gearline.cpu.passes.select_kernels import SMALL_GROUP, is_finite
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value, constant
from gearline.graph.dtypes import F32
from gearline.ops.movement import numbers, placed
from gearline.ops.products import Conv
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_MOST_TAPS = 7
_SHORTEST_SUM = 40  # that is left for each new output. It must repay the adding up.


def taps_as_outputs(graph: Graph, settings: Settings) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(op := node.op, Conv) or not _suits(op, node, settings.target.lanes):
            return None
        (x, w), y = node.inputs, node.output
        dense = 2 * dims.typical(x.shape[-2]) <= 3 * dims.typical(y.shape[-2])  # every pixel now meets every tap
        if w.data is None or not settings.choices.alike_in_all_gears(("taps", node.origin), dense):
            return None
        if not is_finite(w):  # the padding along the width is not multiplied
            return None
        *outer, taps, depth, outputs = w.data.shape
        each, start, gap = outputs // op.groups, op.before[-1], op.dilations[-1]
        by_tap = np.moveaxis(w.data.reshape(*outer, taps, depth, op.groups, each), len(outer), -2)
        op = replace(op, before=(*op.before[:-1], 0), after=(*op.after[:-1], 0))
        wide = b.emit(op, x, constant(by_tap.reshape(*outer, 1, depth, taps * outputs)))
        wide = b.reshape(wide, (*wide.shape[:-1], op.groups, taps * each))
        terms = (b.slice(wide, x.rank, tap * each, each) for tap in range(taps))
        moved = (placed(b, term, x.rank - 2, start - tap * gap, 1, y.shape[-2]) for tap, term in enumerate(terms))
        return b.reshape(functools.reduce(b.add, moved), y.shape)

    rewrite(graph, rule)


def _suits(op: Conv, node: Node, lanes: int) -> bool:
    x, w = node.inputs
    if not x.dtype == w.dtype == F32 or not dims.is_static(*w.shape) or op.strides[-1] != 1:
        return False
    *outer, taps, depth, outputs = numbers(w.shape)
    deep = depth > SMALL_GROUP and math.prod(outer) * depth >= _SHORTEST_SUM * (1 + (taps == 2))
    return deep and 1 < taps <= _MOST_TAPS and 1 < outputs // op.groups <= lanes
