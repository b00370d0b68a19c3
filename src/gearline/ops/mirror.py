"""A transpose that is carried out in memory, for the operands of the products in a backward graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gearline.codegen.builder import Builder
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dtypes import Array
from gearline.kernels.tensors import Sink, Stored
from gearline.ops.base import Access, Anchor, Backward, Differentiable
from gearline.ops.movement import Transpose

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder

_BLOCK = 64  # rows and columns: whole cache lines of both tensors, and few enough of them to stay in the cache


def is_mirrored(x: Value) -> bool:
    """Whether `x` is a view whose last axis but one is the last in memory."""
    moved = x.made_by(Transpose)
    return moved is not None and moved[0].order[-2] == x.rank - 1


def mirrored(b: GraphBuilder, x: Value) -> Value:
    """`x` with its last two axes swapped, and the new last one contiguous."""
    return b.move_axis(x, -1, -2) if is_mirrored(x) or 1 in x.shape[-2:] else b.emit(Mirror(), x)


@dataclass(frozen=True)
class Mirror(Anchor, Differentiable):
    """Swaps the last two axes, a square of vectors at a time. The copy of a `Transpose` would gather each element."""

    def access(self, position: int) -> Access:
        return Access.ROWS

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.dtype, (*x.shape[:-2], x.shape[-1], x.shape[-2]))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [x.swapaxes(-1, -2)]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        return mirrored(b, at.dy)

    def lower(self, k: Builder, inputs: Sequence[Stored], outputs: Sequence[Sink]) -> None:
        (x,), (y,), lanes = inputs, outputs, k.target.lanes
        *batch, rows, columns = x.shape
        cost = 6 * dims.minimum(rows, _BLOCK) * dims.minimum(columns, _BLOCK) // lanes
        for *outer, down, across in k.grid((*batch, dims.ceildiv(rows, _BLOCK), dims.ceildiv(columns, _BLOCK)), cost):
            top, left = down * _BLOCK, across * _BLOCK
            height, width = dims.minimum(rows - top, _BLOCK), dims.minimum(columns - left, _BLOCK)
            bottom, right = top + height // lanes * lanes, left + width // lanes * lanes  # of the whole squares
            for column in k.loop(left, right, lanes):
                for row in k.loop(top, bottom, lanes):
                    square = k.transpose([x.load((*outer, row + i, column + k.lane)) for i in range(lanes)])
                    for i, vector in enumerate(square):
                        y.store((*outer, column + i, row + k.lane), vector)
            for _ in k.where(k.less(bottom + right, top + height + left + width)):
                for column in k.loop(left, left + width):
                    for row in k.vectors(dims.select(column - right, top, bottom), top + height):
                        y.store((*outer, column, row), x.load((*outer, row, column)))
