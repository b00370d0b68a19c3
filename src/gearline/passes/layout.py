"""Assigns layouts by pushing transposes toward the outputs, until they meet and cancel.

The importer wraps each convolution and pool in transposes to and from channels last. After this pass a network stays
channels last from its first such layer to its last. Conversions that remain are shared by `common_subexpressions`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from gearline.graph import dims
from gearline.graph.core import Node, Value
from gearline.graph.dims import reshape_groups
from gearline.ops.elementwise import Map
from gearline.ops.gather import Gather
from gearline.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from gearline.ops.products import MatMul
from gearline.ops.reduce import Reduce
from gearline.passes.rewrite import Rewriter, rule_pass

Item = TypeVar("Item")

_FURTHEST = 4  # maps between a product and what is added to it
_LONG = 8  # an axis of this length is worth being the innermost


def _transposed(b: Rewriter, x: Value, order: Sequence[int]) -> Value:
    if x.rank and (inner := x.made_by(Transpose)):
        return b.transpose(inner[1][0], [inner[0].order[axis] for axis in order])
    if sum(length != 1 for length in x.shape) <= 1:
        return b.reshape(x, [x.shape[axis] for axis in order])
    return b.transpose(x, order)


def _layout_of(x: Value) -> Transpose | None:
    """The transpose that made `x`, if it moved the last axis. Others cost nothing, as views."""
    made = x.made_by(Transpose)
    return made[0] if made and made[0].order[-1] != x.rank - 1 else None


def _follows_a_product(x: Value, room: int) -> bool:
    """Whether `x` comes through maps from a matrix product, whose epilogue they can be."""
    if x.made_by(MatMul):
        return True
    mapped = x.made_by(Map) if room else None
    return bool(mapped and any(_follows_a_product(v, room - 1) for v in mapped[1] if v.shape == x.shape))


@rule_pass
def layout(b: Rewriter, node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, Transpose | Reshape | Map | Concat | Pad | Slice | Expand | Reduce | Gather):
        return None
    x, y = node.inputs[0], node.output
    if isinstance(op, Transpose):
        return _transposed(b, x, op.order) if x.made_by(Transpose) else None
    if isinstance(op, Reshape):
        return _sink_reshape(b, made[0], x, y) if (made := x.made_by(Transpose)) else None
    deciding = (
        [v for v in node.inputs if v.shape == y.shape or isinstance(op, Concat)]
        if isinstance(op, Map | Concat)
        else [x]
    )
    if (outer := next(filter(None, map(_layout_of, deciding)), None)) is None:
        return None
    if isinstance(op, Map) and any(_follows_a_product(v, _FURTHEST) for v in deciding):
        return None  # as in adding a residual or a table of positions' biases. A norm or a softmax wants these rows.
    if len(outer.order) != y.rank:
        return None

    def moved(value: Value) -> Value:
        if value.size == 1 and not isinstance(op, Concat) and value.rank < y.rank:
            return value
        return _transposed(b, b.unsqueeze(value, *range(y.rank - value.rank)), outer.inverse)

    def inner(items: Sequence[Item]) -> tuple[Item, ...]:
        return tuple(items[axis] for axis in outer.inverse)

    if isinstance(op, Map):
        result = b.emit(op, *map(moved, node.inputs))
    elif isinstance(op, Concat):
        result = b.emit(Concat(outer.order[op.axis]), *map(moved, node.inputs))
    elif isinstance(op, Pad):
        result = b.emit(Pad(inner(op.before), inner(op.after)), moved(x), node.inputs[1])
    elif isinstance(op, Slice):
        result = b.emit(Slice(inner(op.starts), inner(op.steps), inner(op.shape)), moved(x))
    elif isinstance(op, Expand):
        result = b.emit(Expand(inner(op.shape)), moved(x))
    elif isinstance(op, Reduce):
        result = b.reduce(op.function, moved(x), [outer.order[axis] for axis in op.axes])
    else:
        result = b.emit(Gather(outer.order[op.axis]), moved(x), node.inputs[1])
    return b.emit(outer, result)


def _sink_reshape(b: Rewriter, outer: Transpose, x: Value, y: Value) -> Value | None:
    """Moves a transpose past a reshape. Each group of axes that it merges or splits goes where its last long one lay.

    If those were no neighbours, as in a pixel shuffle, a transpose stays behind that brings them together.
    """
    assert x.producer
    (source,) = x.producer.inputs
    groups: list[tuple[int, Sequence[int], Sequence[int]]] = []
    for olds, news in reshape_groups(x.shape, y.shape):
        own = [axis for axis in outer.order[olds] if source.shape[axis] != 1]
        long = [axis for axis in own if dims.typical(source.shape[axis]) >= _LONG]
        groups.append((max(long, default=min(own, default=-1)), own, range(news.start, news.stop)))
    groups.sort(key=lambda group: group[0])
    gathered, axes = [axis for _, olds, _ in groups for axis in olds], [axis for *_, news in groups for axis in news]
    apart = gathered != sorted(gathered)
    if (apart or not _layout_of(x)) and axes[-1:] in ([], [y.rank - 1]):
        return None
    if apart:
        source = b.transpose(source, [*(axis for axis in range(x.rank) if axis not in gathered), *gathered])
    return b.transpose(b.emit(Reshape(tuple(y.shape[axis] for axis in axes)), source), Transpose(tuple(axes)).inverse)
