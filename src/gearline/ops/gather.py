"""Reads at indices that come from data. Each index is checked, and a negative one counts from the end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.values import Val
from gearline.errors import InvalidInput
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I64, Array, is_integer
from gearline.kernels.tensors import Index, Source, broadcast_index
from gearline.ops.base import Indexed
from gearline.ops.elementwise import broadcast_shapes
from gearline.ops.movement import replaced


def require_integers(*indices: Value) -> None:
    for x in indices:
        if not is_integer(x.dtype):
            raise ShapeError(f"indices must be integers, but are {x.dtype.name}")


def checked_index(k: Builder, value: Val, axis: int, length: Dim) -> Dim:
    """A position along an axis, which is safe to use in all active lanes."""
    given, limit = value.to(I64), k.integer(length)
    position = k.select(given < 0, given + limit, given)
    inside = (position >= 0) & (position < limit)
    k.check(inside, given, "index ", None, f" is out of range for axis {axis}, which has length ", length)
    return k.index(position, 0, below=length)


def checked_indices(indices: Array, axis: int, length: int) -> Array:
    """`checked_index` for arrays."""
    given = indices.astype(I64)
    if (wrong := given[(given < -length) | (given >= length)]).size:
        raise InvalidInput(f"index {wrong[0]} is out of range for axis {axis}, which has length {length}")
    return np.where(given < 0, given + length, given)


@dataclass(frozen=True)
class Gather(Indexed):
    """`numpy.take`."""

    axis: int

    def infer(self, x: Value, indices: Value) -> Sequence[Type]:
        require_integers(indices)
        return [Type(x.dtype, replaced(x.shape, self.axis, *indices.shape))]

    def evaluate(self, x: Array, indices: Array) -> Sequence[Array]:
        return [np.asarray(x.take(checked_indices(indices, self.axis, x.shape[self.axis]), self.axis), x.dtype)]

    def evaluate_dims(self, x: Array, indices: Array) -> Array | None:
        return self.evaluate(x, indices)[0] if all(isinstance(i, int) for i in indices.flat) else None

    def rereads(self, position: int, result: Type, *inputs: Value) -> bool:
        return position == 0 or inputs[0].size != inputs[0].shape[self.axis]

    def element(self, k: Builder, result: Type, index: Index, x: Source, indices: Source) -> Val:
        stop = self.axis + len(indices.shape)
        position = checked_index(k, indices.load(index[self.axis : stop]), self.axis, x.shape[self.axis])
        return x.load((*index[: self.axis], position, *index[stop:]))


@dataclass(frozen=True)
class Pick(Indexed):
    """`x[i, j, ...]` as in NumPy: an index tensor for each leading axis of `x`. The index tensors broadcast."""

    def infer(self, x: Value, *indices: Value) -> Sequence[Type]:
        require_integers(*indices)
        return [Type(x.dtype, broadcast_shapes(*(i.shape for i in indices)) + x.shape[len(indices) :])]

    def evaluate(self, x: Array, *indices: Array) -> Sequence[Array]:
        spread = np.broadcast_arrays(*indices)
        return [np.asarray(x[tuple(checked_indices(i, axis, x.shape[axis]) for axis, i in enumerate(spread))], x.dtype)]

    def element(self, k: Builder, result: Type, index: Index, x: Source, *indices: Source) -> Val:
        outer = len(index) - len(x.shape) + len(indices)
        values = [i.load(broadcast_index(index[:outer], i.shape)) for i in indices]
        return x.load((*(checked_index(k, i, axis, x.shape[axis]) for axis, i in enumerate(values)), *index[outer:]))
