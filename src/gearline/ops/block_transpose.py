"""A transpose that is carried out in memory, for the operands of the products in a backward graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gearline.graph.core import Type, Value
from gearline.graph.dtypes import Array
from gearline.ops.base import Access, Anchor, Backward, Differentiable
from gearline.ops.movement import Transpose

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder


def is_transposed_view(x: Value) -> bool:
    """Whether `x` is a view whose last axis but one is the last in memory."""
    moved = x.made_by(Transpose)
    return moved is not None and moved[0].order[-2] == x.rank - 1


def swap_last_axes(b: GraphBuilder, x: Value) -> Value:
    """`x` with its last two axes swapped, and the new last one contiguous."""
    return b.move_axis(x, -1, -2) if is_transposed_view(x) or 1 in x.shape[-2:] else b.emit(BlockTranspose(), x)


@dataclass(frozen=True)
class BlockTranspose(Anchor, Differentiable):
    """Swaps the last two axes, a square of vectors at a time. The copy of a `Transpose` would gather each element."""

    kind = "mirror"

    def access(self, position: int) -> Access:
        return Access.ROWS

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.dtype, (*x.shape[:-2], x.shape[-1], x.shape[-2]))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [x.swapaxes(-1, -2)]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        return swap_last_axes(b, at.dy)
