"""Computes convolutions channels first where their outputs would leave most lanes empty, or their input lies so."""

from __future__ import annotations

import math

from gearline.cpu.kernels.planar import MOST_OUTPUTS, box_sides, halos
from gearline.cpu.ops.packed import Planar
from gearline.cpu.passes.denormals import flushed
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import F32
from gearline.ops.movement import Transpose, numbers
from gearline.ops.products import Conv
from gearline.passes.layout import layout
from gearline.passes.movements import movements
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_NARROWEST = 12  # pixels in a row
_MOST_TAPS = 25  # of a grouped convolution. With more, two changes of layout cost less than unaligned loads.
_MOST_WASTE = 2  # pixels of a plane for each result


def planar(graph: Graph, settings: Settings) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(op := node.op, Conv) or not _suits(b, op, node):
            return None
        x, w = node.inputs
        w = b.reshape(flushed(b, w, settings), (*w.shape[:-1], op.groups, w.shape[-1] // op.groups))
        w = b.move_axis(b.move_axis(w, -3, 0), -2, 0)
        return b.move_axis(b.emit(Planar(op), b.move_axis(x, -1, 1), w), 1, -1)

    rewrite(graph, rule)
    if any(isinstance(node.op, Planar) for node in graph.nodes):
        layout(graph, settings)  # so that what follows each is its epilogue
        movements(graph, settings)


def _suits(b: Rewriter, op: Conv, node: Node) -> bool:
    (x, w), y = node.inputs, node.output
    if not x.dtype == w.dtype == F32 or not dims.is_static(*w.shape) or w.size == 0:
        return False
    *kernel, _, outputs = numbers(w.shape)
    if outputs > op.groups * MOST_OUTPUTS or dims.typical(y.shape[-2]) < _NARROWEST:
        return False
    sides, taps = box_sides(y.shape[1:-1]), math.prod(kernel)
    plane = math.prod(side + halo for side, halo in zip(sides[-2:], halos(op, tuple(kernel))[-2:], strict=True))
    if plane > _MOST_WASTE * math.prod(sides) or math.prod(op.strides) > 2 * taps:
        return False
    moved = x.made_by(Transpose)
    if moved and moved[0].order == (0, *range(2, x.rank), 1):
        return op.groups == 1 or (taps <= _MOST_TAPS and b.uses[x] == 1)
    return op.groups == 1 and taps > 1
