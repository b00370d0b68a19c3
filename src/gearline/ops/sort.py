"""Stable sorts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from gearline.graph import dims
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F64, I64, Array, is_float, is_integer
from gearline.ops.base import Access, Anchor, Backward, Differentiable
from gearline.ops.movement import replaced
from gearline.ops.scatter import Scatter

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder


@dataclass(frozen=True)
class Argsort(Anchor):
    """For integers of shape `[..., n, width]`: the positions of the first `count` of the `n` rows in ascending order.

    Rows compare as words do in a dictionary, and equal ones keep their order. `count` must not exceed `n`.
    It takes `O(n log count)` comparisons.
    """

    count: Dim

    def infer(self, keys: Value) -> Sequence[Type]:
        if not is_integer(keys.dtype) or keys.rank < 2:
            raise ShapeError(f"the keys must be integers with at least two axes, but are {keys.type}")
        return [Type(I64, (*keys.shape[:-2], self.count))]

    def evaluate(self, keys: Array) -> Sequence[Array]:
        columns = np.moveaxis(keys, -1, 0)[::-1]
        order = np.lexsort(columns) if len(columns) else np.indices(keys.shape[:-1])[-1]
        return [order[..., : dims.static(self.count)].astype(I64)]

    def access(self, position: int) -> Access:
        return Access.STRIDED


@dataclass(frozen=True)
class TopK(Anchor, Differentiable):
    """The `count` largest or smallest elements along an axis, in order, or with `positions` where they are.

    Equal ones keep their order, though a zero may stand for one of the other sign. NaN is the largest. It takes `count`
    comparisons for each element, so it is for many short lists. `count` must not exceed their length, nor that 2^31.
    """

    axis: int
    count: int
    largest: bool
    positions: bool = False

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(I64 if self.positions else x.dtype, replaced(x.shape, self.axis, self.count))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        ranks = np.unique(x.astype(F64) if is_float(x.dtype) else x, return_inverse=True)[1].reshape(x.shape)
        order = np.argsort(-ranks if self.largest else ranks, self.axis, kind="stable")
        order = order.take(range(self.count), self.axis).astype(I64)
        return [order if self.positions else np.take_along_axis(x, order, self.axis)]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        (x,) = at.inputs
        indices = [b.iota(length, axis, x.rank) for axis, length in enumerate(x.shape)]
        indices[self.axis] = b.emit(replace(self, positions=True), x)
        return b.emit(Scatter(), b.full(x.shape, 0, x.dtype), at.dy, *indices)
