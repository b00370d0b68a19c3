"""Computes at compile time what depends only on constants."""

from __future__ import annotations

from gearline.errors import InvalidInput
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value, constant
from gearline.ops.movement import Pad
from gearline.passes.rewrite import Rewriter, Settings, rewrite

# A result with more elements than this is folded only if its inputs have at least half as many. Larger ones, such
# as broadcasts, are cheaper to compute in the kernel that reads them than to store.
MOST_NEW_ELEMENTS = 1 << 20


def fold_constants(graph: Graph, settings: Settings) -> None:
    rewrite(graph, _fold)


def _fold(b: Rewriter, node: Node) -> list[Value] | None:
    op, arrays = node.op, [x.data for x in node.inputs if x.data is not None]
    if len(arrays) < len(node.inputs) or not op.pure or not node.outputs or not op.is_static:
        return None
    size = dims.static(sum((y.size for y in node.outputs), 0))
    growth = 64 if isinstance(op, Pad) else 2  # packing pads narrow weights to a whole panel
    if size > max(MOST_NEW_ELEMENTS, growth * sum(array.size for array in arrays)):
        return None
    try:
        return [constant(data, y.name) for data, y in zip(op.evaluate(*arrays), node.outputs, strict=True)]
    except InvalidInput:  # an index out of range, which is an error only if this node ever runs
        return None
