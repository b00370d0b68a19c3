"""Operators that change the memory of a graph's input. They are for the main graph only."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.codegen.tensors import Index
from gearline.graph import dims
from gearline.graph.core import Op, ShapeError, Type, Value
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import Array
from gearline.ops.base import Movement
from gearline.ops.movement import numbers


@dataclass(frozen=True)
class Strided(Movement):
    """A strided view: the element at `index` is the input's at row-major position `offset + dot(index, strides)`."""

    offset: Dim
    strides: Shape
    shape: Shape

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.dtype, self.shape)]

    def positions(self) -> Array:
        index = np.indices(numbers(self.shape))
        return np.asarray(dims.static(self.offset) + np.tensordot(np.array(self.strides, np.intp), index, 1))

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [np.asarray(x.take(self.positions()))]

    def source(self, index: Index, shape: Shape) -> Shape:
        return dims.unravel(self.offset + dims.dot(index, self.strides), shape)


@dataclass(frozen=True)
class Write(Op):
    """Stores `x` at `place` in `buffer`, which is an input or an earlier write's result. Its result is that memory.

    The elements at `place` may change at any time after `x` starts to be computed, so nothing else may want them.
    """

    effects = True

    place: Strided

    def infer(self, buffer: Value, x: Value) -> Sequence[Type]:
        if x.type != Type(buffer.dtype, self.place.shape):
            raise ShapeError(f"{x.type} does not fit {self.place} of {buffer.type}")
        return [buffer.tensor]

    def evaluate(self, buffer: Array, x: Array) -> Sequence[Array]:
        result = buffer.copy()
        result.put(self.place.positions(), x)
        return [result]


@dataclass(frozen=True)
class Overwrite(Op):
    """Leaves `new` in the memory of the input `old` when the run ends. All nodes still read the old value.

    Nothing is overwritten until every guard and check has passed. Where `new` is an elementwise result of the graph's
    last nodes, and no later node reads `old`, it is computed straight into place. Otherwise it is copied there.
    """

    effects = True

    def infer(self, old: Value, new: Value) -> Sequence[Type]:
        if old.type != new.type or old.producer or old.data is not None:
            raise ShapeError(f"{new.type} cannot overwrite {old!r}, which must be an input of that type")
        return []

    def evaluate(self, old: Array, new: Array) -> Sequence[Array]:
        return []
