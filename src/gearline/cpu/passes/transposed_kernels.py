"""Brings the weights of convolutions from a file's layout, outputs first, by squares of vectors and not by gathers.

It is for weights in training, which are transposed in each step. Their gradients then go back the same way.
"""

from __future__ import annotations

from gearline.graph import dims
from gearline.graph.core import Node, Value
from gearline.ops.block_transpose import BlockTranspose
from gearline.ops.movement import Transpose
from gearline.ops.products import Conv
from gearline.passes.rewrite import Rewriter, rule_pass

_FEWEST_ELEMENTS = 1 << 14


@rule_pass
def transposed_kernels(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Conv) or not (moved := (w := node.inputs[1]).made_by(Transpose)):
        return None
    if moved[0].order != (*range(2, w.rank), 1, 0) or dims.typical(w.size) < _FEWEST_ELEMENTS:
        return None
    outputs, *rest = (stored := moved[1][0]).shape
    matrix = b.emit(BlockTranspose(), b.reshape(stored, (outputs, dims.product(rest))))
    return b.emit(node.op, node.inputs[0], b.move_axis(b.reshape(matrix, (*rest, outputs)), 0, -2))
