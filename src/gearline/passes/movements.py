"""Joins reshapes, transposes and slices that follow each other, and removes those that move nothing."""

from __future__ import annotations

import numpy as np

from gearline.graph import dims
from gearline.graph.core import Node, Value
from gearline.ops.gather import Gather
from gearline.ops.movement import Concat, Expand, Reshape, Slice, Transpose
from gearline.passes.rewrite import Rewriter, rule_pass

_MOST_TERMS = 8  # of a start. Each slice of a chain may add one, and carrying them all along takes quadratic time.


@rule_pass
def movements(b: Rewriter, node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, Reshape | Transpose | Slice | Expand | Gather | Concat):
        return None
    x, shape = node.inputs[0], node.output.shape
    if isinstance(op, Reshape | Expand) and x.shape == shape:
        return x
    if isinstance(op, Reshape) and (inner := x.made_by(Reshape)):
        source = inner[1][0]
        return source if source.shape == shape else b.emit(op, source)
    if isinstance(op, Transpose) and (earlier := x.made_by(Transpose)):
        return b.transpose(earlier[1][0], [earlier[0].order[axis] for axis in op.order])
    if isinstance(op, Slice):
        return _slice(b, op, x)
    if isinstance(op, Gather) and (indices := _progression(node.inputs[1])):
        start = indices.start if indices.start >= 0 else x.shape[op.axis] + indices.start
        if dims.at_most(0, start) and dims.at_most(start + indices[-1] - indices.start + 1, x.shape[op.axis]):
            return b.reshape(b.slice(x, op.axis, start, len(indices), indices.step), shape)
    if isinstance(op, Concat):
        parts = [part for part in node.inputs if part.shape[op.axis] != 0]
        return b.concat(parts, op.axis) if 0 < len(parts) < len(node.inputs) else None
    return None


def _progression(indices: Value) -> range | None:
    """Constant indices as a range, if they rise in equal steps."""
    if indices.data is None or not (flat := indices.data.ravel()).size:
        return None
    first, last = int(flat[0]), int(flat[-1])
    found = range(first, last + 1, max(int(flat[min(1, flat.size - 1)]) - first, 1))
    return found if len(found) == flat.size and np.array_equal(flat, found) else None


def _slice(b: Rewriter, op: Slice, x: Value) -> Value | None:
    forward = all(step == 1 for step in op.steps)
    if forward and op.shape == x.shape and all(start == 0 for start in op.starts):
        return x
    if (inner := x.made_by(Slice)) and all(len(dims.terms_of(start)) <= _MOST_TERMS for start in inner[0].starts):
        steps = tuple(a * c for a, c in zip(inner[0].steps, op.steps, strict=True))
        return b.emit(Slice(inner[0].source(op.starts, x.shape), steps, op.shape), inner[1][0])
    if forward and (joined := x.made_by(Concat)):
        concat, parts = joined
        for part, start in zip(parts, concat.starts(parts), strict=False):
            whole_part = tuple(start if axis == concat.axis else 0 for axis in range(x.rank))
            if (op.starts, op.shape) == (whole_part, part.shape):
                return part
    return None
