"""Computes only the row that is picked from a result, as a classifier picks its first token from the last layer."""

from __future__ import annotations

from collections import Counter

from gearline.graph.core import Node, Value
from gearline.ops.elementwise import Map
from gearline.ops.gather import Gather
from gearline.ops.movement import Slice, replaced
from gearline.ops.products import MatMul
from gearline.ops.reduce import Norm
from gearline.passes.rewrite import Rewriter, rule_pass


@rule_pass
def needed_rows(b: Rewriter, node: Node) -> Value | None:
    """Moves the pick to the inputs of the nodes that treat each row alone, if a product with weights is among them."""
    if (axis := _picked_axis(node)) is None:
        return None
    region = _region(b, node.inputs[0], axis)
    if not any(isinstance(inner.op, MatMul) for inner in region):
        return None
    rows: dict[Value, Value] = {}

    def row(x: Value) -> Value:
        if x not in rows and _has_rows(x, axis):
            if isinstance(node.op, Slice):
                rows[x] = b.slice(x, axis, node.op.starts[axis], 1)
            else:
                rows[x] = b.gather(x, b.reshape(node.inputs[1], [1]), axis)
        return rows.get(x, x)

    for inner in reversed(region):
        b.origin = node.origin  # an index that is out of range is still the pick's fault
        inputs = [row(inner.inputs[0]), inner.inputs[1]] if isinstance(inner.op, MatMul) else [*map(row, inner.inputs)]
        b.origin = inner.origin
        rows[inner.output] = b.emit(inner.op, *inputs)
    b.origin = node.origin
    return b.reshape(rows[node.inputs[0]], node.output.shape)


def _picked_axis(node: Node) -> int | None:
    """The axis of which the node takes one position, counted from the end. Never the last, along which rows lie."""
    if isinstance(node.op, Gather) and node.inputs[1].size == 1:
        axes = [node.op.axis]
    elif isinstance(node.op, Slice):
        whole, op = node.inputs[0].shape, node.op
        axes = [i for i in range(len(whole)) if op.shape == replaced(whole, i, 1) != whole]
        if any(i not in axes and (op.starts[i], op.steps[i]) != (0, 1) for i in range(len(whole))):
            return None
    else:
        return None
    return next((axis - node.inputs[0].rank for axis in axes if axis < node.inputs[0].rank - 1), None)


def _has_rows(x: Value, axis: int) -> bool:
    return x.rank >= -axis and x.shape[axis] != 1


def _region(b: Rewriter, picked: Value, axis: int) -> list[Node]:
    """The nodes that treat each row alone and whose results serve only the pick, each before those that it reads."""
    region, pending, reads = [], [picked], Counter[Value]()
    while pending:
        reads[x := pending.pop()] += 1
        if (node := x.producer) is None or reads[x] != b.uses[x] or not _has_rows(x, axis):
            continue
        if isinstance(node.op, MatMul) and node.inputs[1].rank == 2:
            pending.append(node.inputs[0])
        elif isinstance(node.op, Map | Norm):
            pending += node.inputs
        else:
            continue
        region.append(node)
    return region
