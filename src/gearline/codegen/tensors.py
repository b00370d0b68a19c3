"""What kernels read and write.

A kernel asks a `Source` for the element at an index, and hands results to a `Sink`. It does not know whether that
touches memory or runs other operators, which is all there is to fusion.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from gearline.codegen.values import Pointer, Val
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import DType

Index: TypeAlias = Sequence[Dim]


class Shaped(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...

    def merges(self, outer: int, inner: int) -> bool:
        """Whether one vector loop can run over both axes and stay contiguous. Axes between them have length 1."""


class Source(Shaped, Protocol):
    def load(self, index: Index) -> Val:
        """Gives the element at an index, which must be in range in all active lanes."""

    def prefetch(self, index: Index) -> None:
        """Starts to fetch the memory that an element mainly comes from. The index may be out of range."""


class Sink(Shaped, Protocol):
    def store(self, index: Index, value: Val) -> None:
        """Takes the result at an index. A kernel stores each element once."""


@dataclass(frozen=True, eq=False)
class Stored:
    """A strided tensor in memory."""

    pointer: Pointer
    shape: Shape
    strides: Shape
    read_only: bool = False

    @property
    def dtype(self) -> DType:
        return self.pointer.dtype

    def at(self, index: Index) -> Pointer:
        return self.pointer + dims.dot(index, self.strides)

    def load(self, index: Index) -> Val:
        if self.read_only and all(length == 1 for length in self.shape):
            return self.pointer.k.invariant(self.pointer)
        return self.pointer[dims.dot(index, self.strides)]

    def prefetch(self, index: Index) -> None:
        self.pointer.k.prefetch(self.at(index), level=2)

    def store(self, index: Index, value: Val) -> None:
        self.pointer[dims.dot(index, self.strides)] = value

    def merges(self, outer: int, inner: int) -> bool:
        return self.strides[outer] == self.strides[inner] * self.shape[inner]


def broadcast_index(index: Index, shape: Shape) -> Shape:
    """The index into an operand of this shape, which is broadcast as in NumPy."""
    return tuple(0 if length == 1 else i for i, length in zip(index[len(index) - len(shape) :], shape, strict=True))


def reshaped_index(index: Index, old: Shape, new: Shape) -> Shape:
    """The index in the shape `new` of the element at `index` in the shape `old`."""
    result: list[Dim] = []
    for olds, news in dims.reshape_groups(old, new):
        position = dims.dot(index[olds], dims.dense_strides(old[olds]))
        result += dims.unravel(position, new[news])
    return tuple(result)
