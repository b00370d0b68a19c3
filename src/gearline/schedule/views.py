"""Values as strided windows on buffers."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from gearline.graph import dims
from gearline.graph.core import Type
from gearline.graph.dims import Dim, Shape, Symbol
from gearline.ops.base import Access, Movement
from gearline.schedule.uses import Buffer


@dataclass(frozen=True)
class View:
    """`offset` and `strides` count elements. An axis of length 1 has the stride 0."""

    buffer: Buffer
    type: Type
    offset: Dim
    strides: Shape

    @classmethod
    def dense(cls, type_: Type, buffer: Buffer | None = None) -> View:
        """All of a buffer, which is a new one unless given."""
        buffer = buffer or Buffer(dims.product(type_.shape) * type_.dtype.itemsize)
        return cls(buffer, type_, 0, _dense_strides(type_.shape))

    def through(self, op: Movement, result: Type) -> View | None:
        """The view on the result of moving this one, if strides can express it."""
        moved = _restride(op, self.type.shape, self.strides, result.shape)
        return None if moved is None else View(self.buffer, result, self.offset + moved[0], moved[1])

    def allows(self, access: Access) -> bool:
        if access == Access.DENSE:
            return self.strides == _dense_strides(self.type.shape)
        return access != Access.ROWS or self.strides[-1] == 1 or self.type.shape[-1] == 1

    @property
    def is_whole(self) -> bool:
        size = dims.product(self.type.shape) * self.type.dtype.itemsize
        return self.offset == 0 and self.buffer.size == size and self.allows(Access.DENSE)


@functools.lru_cache(maxsize=4096)
def _dense_strides(shape: Shape) -> Shape:
    return tuple(0 if length == 1 else stride for length, stride in zip(shape, dims.dense_strides(shape), strict=True))


@functools.lru_cache(maxsize=4096)
def _restride(op: Movement, shape: Shape, strides: Shape, new_shape: Shape) -> tuple[Dim, Shape] | None:
    """Moves a symbolic index, and sees whether the address comes out linear in it."""
    axes = [Symbol(f"i{axis}", below=length) for axis, length in enumerate(new_shape)]
    index = [0 if length == 1 else axis.dim for axis, length in zip(axes, new_shape, strict=True)]
    offset, new_strides = dims.dot(op.source(index, shape), strides), []
    for axis in axes:
        stride, offset = dims.split(offset, axis)
        new_strides.append(stride)
    return (offset, tuple(new_strides)) if dims.symbols_of(offset, *new_strides).isdisjoint(axes) else None
