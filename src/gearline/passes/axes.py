"""Follows an index, such as a batch's row or a text's position, through the operators that keep its values apart.

An operator *carries* an axis if each position of the result along it reads only that position of the input.
`independent_rows.py` proves with this that rows do not meet, and `pack_tokens.py` that tokens do not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gearline.graph import dims
from gearline.graph.core import Node, Value
from gearline.graph.dims import Dim, Shape, Symbol
from gearline.graph.dtypes import BOOL, I32, I64
from gearline.ops.base import Movement
from gearline.ops.check import Checked
from gearline.ops.couple import Couple
from gearline.ops.cross_entropy import CrossEntropy
from gearline.ops.cumulate import Cumulate
from gearline.ops.elementwise import Map
from gearline.ops.forest import Forest
from gearline.ops.gather import Gather, Pick
from gearline.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose, Windows, replaced
from gearline.ops.preprocess import Preprocess
from gearline.ops.products import Conv, MatMul
from gearline.ops.reduce import Norm, Reduce, Softmax
from gearline.ops.scatter import Scatter
from gearline.ops.sort import Argsort, TopK
from gearline.ops.symbols import Iota, contents

_DEEPEST = 16  # operators in the formula of an element


class Place(NamedTuple):
    """Where an index lies in a tensor. A reshape may have merged it with others: `outer` counts those before it."""

    axis: int
    outer: Dim = 1


def carried(node: Node, position: int, axis: int) -> int | None:
    """The axis of the result that this axis of an input becomes, or None if the node mixes or moves its positions."""
    op, rank = node.op, node.inputs[position].rank
    aligned = axis + node.outputs[0].rank - rank
    match op:
        case Map() | Checked() | Expand():
            return aligned
        case Transpose():
            return op.order.index(axis)
        case Slice():
            kept = (op.starts[axis], op.steps[axis]) == (0, 1)
        case Pad():
            kept = op.before[axis] == op.after[axis] == 0
        case Concat() | Cumulate() | TopK():
            kept = axis != op.axis
        case Reduce():
            kept = axis not in op.axes
        case Norm() | Softmax() | CrossEntropy():
            kept = axis < rank - 1
        case Argsort():
            kept = axis < rank - 2
        case Conv() | Forest() | Couple() | Preprocess():
            kept = position == axis == 0
        case Scatter():
            kept = position < 2 and axis < op.batch
        case Gather() if position:
            return op.axis + axis
        case Gather() | Windows():
            return axis if axis < op.axis else aligned if axis > op.axis else None
        case Pick() if position:
            return aligned - (node.inputs[0].rank - len(node.inputs) + 1)
        case Pick():
            return aligned if axis >= len(node.inputs) - 1 else None
        case MatMul():
            return aligned if axis != rank - 1 - position else None
        case _:  # a backend's form of a product has that kind too, and weights in a layout of its own
            return aligned if op.kind == "matmul" and position == 0 and axis != rank - 1 else None
    return axis if kept else None


def follow(
    node: Node, position: int, place: Place, length: Dim, shape_of: Callable[[Value], Shape] = lambda x: x.shape
) -> Place | None:
    """The place in the node's result of an index of this length, which has `place` in an input. None if it is lost."""
    old, new = shape_of(node.inputs[position]), shape_of(node.outputs[0])
    if isinstance(node.op, Reshape):
        return _reshaped(place, length, old, new)
    axis = carried(node, position, place.axis)
    return None if axis is None or new[axis] != old[place.axis] else Place(axis, place.outer)


@functools.lru_cache(maxsize=1024)
def _reshaped(place: Place, length: Dim, old: Shape, new: Shape) -> Place | None:
    outer: Dim | None = dims.product(old[: place.axis]) * place.outer
    for axis, total in enumerate(new):
        if outer is None:
            break
        if total != 0 and dims.exact_quotient(total, outer * length) is not None:
            return Place(axis, outer)
        outer = dims.exact_quotient(outer, total)
    return None


def joined_part(x: Value) -> Value | None:
    """The input of a concatenation that the slice `x` takes out again, as GatherND does with its indices."""
    if (cut := x.made_by(Slice)) and (joined := cut[1][0].made_by(Concat)):
        for part, start in zip(joined[1], joined[0].starts(joined[1]), strict=False):
            if cut[0] == Slice(replaced((0,) * x.rank, joined[0].axis, start), (1,) * x.rank, part.shape):
                return part
    return None


def any_index(shape: Shape) -> Shape:
    """An index of new symbols, which stands for any element of this shape."""
    return tuple(0 if length == 1 else Symbol(f"i{axis}", below=length).dim for axis, length in enumerate(shape))


def formula(x: Value, index: Sequence[Dim]) -> Dim | None:
    """An element of a tensor of integers or bool, if it follows from its index and the graph's dims alone."""

    @functools.cache
    def element(x: Value, index: Shape, room: int) -> Dim | None:
        if x.dtype not in (I64, I32, BOOL) or not room:
            return None
        if (known := contents(x)) is not None:
            item = known.item() if known.size == 1 else None
            return int(item) if isinstance(item, int) else item
        if x.made_by(Iota):
            return index[0]
        if part := joined_part(x):
            return element(part, index, room - 1)
        if moved := x.made_by(Movement):
            (source,) = moved[1]
            return element(source, moved[0].source(index, source.shape), room - 1)
        if not (mapped := x.made_by(Map)):
            return None
        operands = []
        for y in mapped[1]:
            own = tuple(0 if n == 1 else i for i, n in zip(index[x.rank - y.rank :], y.shape, strict=True))
            if (operand := element(y, own, room - 1)) is None:
                return None
            operands.append(np.array(operand, object))
        result = mapped[0].evaluate_dims(*operands)
        return None if result is None else result.item()

    return element(x, tuple(index), _DEEPEST)
