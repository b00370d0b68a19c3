"""Changes of layout that must reach memory are made a square of vectors at a time, and not by gathering elements."""

from __future__ import annotations

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import BOOL
from gearline.ops.base import Access, Anchor
from gearline.ops.block_transpose import BlockTranspose
from gearline.ops.gather import Gather, Pick
from gearline.ops.movement import Pad, Reshape, Transpose, Windows
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_FEWEST_ELEMENTS = 1 << 12


def _reads_rows_often(node: Node) -> bool:
    """Whether a node takes whole rows of its first input, and about half of them or more."""
    if not isinstance(op := node.op, Windows | Gather | Pick):
        return False
    x, last_indexed = node.inputs[0], len(node.inputs) - 2 if isinstance(op, Pick) else op.axis
    return last_indexed < x.rank - 1 and 2 * dims.typical(node.output.size) >= dims.typical(x.size)


def block_transposes(graph: Graph, settings: Settings) -> None:
    read_often = {node.inputs[0] for node in graph.nodes if _reads_rows_often(node)}
    in_rows = read_often.union(graph.outputs)
    for node in reversed(graph.nodes):
        if isinstance(node.op, Anchor):
            in_rows.update(x for i, x in enumerate(node.inputs) if node.op.access(i) in (Access.ROWS, Access.DENSE))
        elif isinstance(node.op, Reshape | Pad) and node.output in in_rows:
            in_rows.add(node.inputs[0])

    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Transpose) or node.output not in in_rows or node.inputs[0].data is not None:
            return None
        (x,), order, lanes = node.inputs, node.op.order, settings.target.lanes
        if (padding := x.made_by(Pad)) and b.uses[x] == 1 and node.output in read_often:  # its reader can pad
            op, (inner, fill) = padding
            moved = _by_squares(b, inner, order, lanes)
            return moved and b.emit(
                Pad(*(tuple(each[i] for i in order) for each in (op.before, op.after))), moved, fill
            )
        return _by_squares(b, x, order, lanes)

    rewrite(graph, rule)


def _by_squares(b: Rewriter, x: Value, order: tuple[int, ...], lanes: int) -> Value | None:
    """Only a rotation of the last axes is a transpose of matrices that are contiguous on both sides."""
    batch = next((axis for axis, source in enumerate(order) if axis != source), x.rank - 1)
    cut = order[batch]
    if cut == batch or order[batch:] != (*range(cut, x.rank), *range(batch, cut)) or x.dtype == BOOL:
        return None
    rows, columns = dims.product(x.shape[batch:cut]), dims.product(x.shape[cut:])
    if min(map(dims.typical, (rows, columns))) < lanes or dims.typical(x.size) < _FEWEST_ELEMENTS:
        return None
    matrices = b.emit(BlockTranspose(), b.reshape(x, (*x.shape[:batch], rows, columns)))
    return b.reshape(matrices, [x.shape[axis] for axis in order])
