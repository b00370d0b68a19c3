"""Gathers: reads at indices that come from data. Each index is checked, and a negative one counts from the end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Source, broadcast_index
from gearline.codegen.values import Val
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import Array
from gearline.ops.base import Backward, Differentiable, Indexed
from gearline.ops.elementwise import broadcast_shapes
from gearline.ops.indices import checked_index, checked_indices, require_integers
from gearline.ops.movement import replaced
from gearline.ops.scatter import Scatter

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder


_COST = 16  # of reading and checking indices


def checked_position(k: Builder, indices: Source, at: Index, axis: int, length: Dim) -> Dim:
    """A checked index. Neighbouring vectors that read the same one share the check."""
    key = id(indices), tuple(at), length, k.mask
    checked = k.remember(key, lambda: k.integer(checked_index(k, indices.load(at), axis, length)))
    return k.index(checked, 0, below=length)


@dataclass(frozen=True)
class Gather(Indexed, Differentiable):
    """`numpy.take`."""

    axis: int

    @property
    def cost(self) -> int:
        return _COST

    def infer(self, x: Value, indices: Value) -> Sequence[Type]:
        require_integers(indices)
        return [Type(x.dtype, replaced(x.shape, self.axis, *indices.shape))]

    def evaluate(self, x: Array, indices: Array) -> Sequence[Array]:
        return [np.asarray(x.take(checked_indices(indices, self.axis, x.shape[self.axis]), self.axis), x.dtype)]

    def evaluate_dims(self, *inputs: Array) -> Array | None:
        x, indices = inputs
        return self.evaluate(x, indices)[0] if all(isinstance(i, int) for i in indices.flat) else None

    def rereads(self, position: int, result: Type, *inputs: Value) -> bool:
        return position == 0 or inputs[0].size != inputs[0].shape[self.axis]

    def element(self, k: Builder, result: Type, index: Index, x: Source, indices: Source) -> Val:
        stop = self.axis + len(indices.shape)
        position = checked_position(k, indices, index[self.axis : stop], self.axis, x.shape[self.axis])
        return x.load((*index[: self.axis], position, *index[stop:]))

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        x, indices = at.inputs
        return b.emit(Scatter("add", self.axis), b.full(x.shape, 0, x.dtype), at.dy, indices)


@dataclass(frozen=True)
class Pick(Indexed, Differentiable):
    """`x[i, j, ...]` as in NumPy: an index tensor for each leading axis of `x`. The index tensors broadcast."""

    @property
    def cost(self) -> int:
        return _COST

    def infer(self, x: Value, *indices: Value) -> Sequence[Type]:
        require_integers(*indices)
        return [Type(x.dtype, broadcast_shapes(*(i.shape for i in indices)) + x.shape[len(indices) :])]

    def evaluate(self, x: Array, *indices: Array) -> Sequence[Array]:
        spread = np.broadcast_arrays(*indices)
        return [np.asarray(x[tuple(checked_indices(i, axis, x.shape[axis]) for axis, i in enumerate(spread))], x.dtype)]

    def element(self, k: Builder, result: Type, index: Index, x: Source, *indices: Source) -> Val:
        outer = len(index) - len(x.shape) + len(indices)
        places = (
            checked_position(k, i, broadcast_index(index[:outer], i.shape), axis, x.shape[axis])
            for axis, i in enumerate(indices)
        )
        return x.load((*places, *index[outer:]))

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        x, *indices = at.inputs
        return b.emit(Scatter("add"), b.full(x.shape, 0, x.dtype), at.dy, *indices)
