"""Changes of layout that must reach memory are made a square of vectors at a time, and not by gathering elements."""

from __future__ import annotations

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import F32
from gearline.ops.base import Access, Anchor
from gearline.ops.block_transpose import BlockTranspose
from gearline.ops.gather import Gather, Pick
from gearline.ops.movement import Pad, Reshape, Transpose, Windows
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_FEWEST_ELEMENTS = 1 << 12


def _reads_rows_often(node: Node) -> bool:
    """Whether a node takes whole rows of its first input, and most of them at least once."""
    if not isinstance(op := node.op, Windows | Gather | Pick):
        return False
    x, last_indexed = node.inputs[0], len(node.inputs) - 2 if isinstance(op, Pick) else op.axis
    return last_indexed < x.rank - 1 and dims.typical(node.output.size) >= dims.typical(x.size)


def block_transposes(graph: Graph, settings: Settings) -> None:
    in_rows = set(graph.outputs)
    for node in reversed(graph.nodes):
        if isinstance(node.op, Anchor):
            in_rows.update(x for i, x in enumerate(node.inputs) if node.op.access(i) in (Access.ROWS, Access.DENSE))
        elif _reads_rows_often(node) or (isinstance(node.op, Reshape | Pad) and node.output in in_rows):
            in_rows.add(node.inputs[0])

    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Transpose) or node.output not in in_rows or node.inputs[0].data is not None:
            return None
        (x,), order = node.inputs, node.op.order
        # Only a rotation of the last axes is a transpose of matrices that are contiguous on both sides.
        batch = next((axis for axis, source in enumerate(order) if axis != source), x.rank - 1)
        cut = order[batch]
        if cut == batch or order[batch:] != (*range(cut, x.rank), *range(batch, cut)):
            return None
        rows, columns = dims.product(x.shape[batch:cut]), dims.product(x.shape[cut:])
        small = min(map(dims.typical, (rows, columns))) < settings.target.lanes
        if small or dims.typical(x.size) < _FEWEST_ELEMENTS or x.dtype.itemsize != F32.itemsize:
            return None
        return b.reshape(b.emit(BlockTranspose(), b.reshape(x, (*x.shape[:batch], rows, columns))), node.output.shape)

    rewrite(graph, rule)
