"""Operators that only move elements. Their attributes may be symbolic, and guards keep them in range."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.values import Val
from gearline.graph import dims
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import Array
from gearline.kernels.tensors import Index, Source, reshape_groups, reshaped_index
from gearline.ops.base import Indexed, Movement

__all__ = [
    "Concat",
    "Expand",
    "Pad",
    "Reshape",
    "Slice",
    "Transpose",
    "Windows",
    "numbers",
    "replaced",
    "reshape_groups",
]


def numbers(shape: Sequence[Dim]) -> tuple[int, ...]:
    return tuple(map(dims.static, shape))


def replaced(shape: Sequence[Dim], axis: int, *lengths: Dim) -> Shape:
    """A shape or an index with one axis replaced by any number of others."""
    return *shape[:axis], *lengths, *shape[axis + 1 :]


@dataclass(frozen=True)
class Reshape(Movement):
    shape: Shape

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.dtype, self.shape)]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [x.reshape(numbers(self.shape))]

    def source(self, index: Index, shape: Shape) -> Shape:
        return reshaped_index(index, self.shape, shape)


@dataclass(frozen=True)
class Transpose(Movement):
    order: tuple[int, ...]

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in range(len(self.order)))

    def infer(self, x: Value) -> Sequence[Type]:
        if sorted(self.order) != list(range(x.rank)):
            raise ShapeError(f"{list(self.order)} is not an order of the axes of {list(x.shape)}")
        return [Type(x.dtype, tuple(x.shape[axis] for axis in self.order))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [x.transpose(self.order)]

    def source(self, index: Index, shape: Shape) -> Shape:
        return tuple(index[axis] for axis in self.inverse)


@dataclass(frozen=True)
class Slice(Movement):
    """Element `i` of an axis is the input's element `start + i * step`."""

    starts: Shape
    steps: Shape
    shape: Shape

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.dtype, self.shape)]

    def evaluate(self, x: Array) -> Sequence[Array]:
        from_starts = x[(*(slice(a, None, step) for a, step in zip(self.starts, self.steps, strict=True)), ...)]
        return [from_starts[(*map(slice, self.shape), ...)]]

    def source(self, index: Index, shape: Shape) -> Shape:
        return tuple(start + i * step for start, i, step in zip(self.starts, index, self.steps, strict=True))


@dataclass(frozen=True)
class Expand(Movement):
    """Broadcasts. A symbolic length that is not the result's is, at run time, either equal to it or 1."""

    shape: Shape

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.dtype, self.shape)]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [np.broadcast_to(x, numbers(self.shape))]

    def source(self, index: Index, shape: Shape) -> Shape:
        new = len(self.shape) - len(shape)
        axes = zip(index[new:], shape, self.shape[new:], strict=True)
        return tuple(i if have == want else i * dims.minimum(have - 1, 1) for i, have, want in axes)

    def rereads(self, position: int, result: Type, *inputs: Value) -> bool:
        return True


@dataclass(frozen=True)
class Windows(Movement):
    """Sliding windows: `[..., n, ...]` becomes `[..., count, size, ...]`, holding `x[i * stride + j * dilation]`."""

    axis: int
    count: Dim
    size: Dim
    stride: Dim = 1
    dilation: Dim = 1

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.dtype, replaced(x.shape, self.axis, self.count, self.size))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        count, size, stride, dilation = numbers((self.count, self.size, self.stride, self.dilation))
        return [x.take(np.arange(count)[:, None] * stride + np.arange(size) * dilation, self.axis)]

    def source(self, index: Index, shape: Shape) -> Shape:
        i, j = index[self.axis : self.axis + 2]
        return *index[: self.axis], i * self.stride + j * self.dilation, *index[self.axis + 2 :]

    def rereads(self, position: int, result: Type, *inputs: Value) -> bool:
        return not dims.at_most(self.size, self.stride)


@dataclass(frozen=True)
class Pad(Indexed):
    """Surrounds its first input with its second, a scalar. A negative amount crops."""

    before: Shape
    after: Shape

    def infer(self, x: Value, fill: Value) -> Sequence[Type]:
        if fill.type != Type(x.dtype, ()):
            raise ShapeError(f"the padding value must be a scalar of type {x.dtype.name}, but is {fill.type}")
        return [Type(x.dtype, tuple(a + n + b for a, n, b in zip(self.before, x.shape, self.after, strict=True)))]

    def evaluate(self, x: Array, fill: Array) -> Sequence[Array]:
        axes = list(zip(numbers(self.before), x.shape, numbers(self.after), strict=True))
        result = np.full([a + n + b for a, n, b in axes], fill, x.dtype)
        kept = [(a, max(-a, 0), max(n + min(b, 0), -a, 0)) for a, n, b in axes]
        result[tuple(slice(a + start, a + stop) for a, start, stop in kept)] = x[
            tuple(slice(*span) for _, *span in kept)
        ]
        return [result]

    def evaluate_dims(self, *inputs: Array) -> Array | None:
        return self.evaluate(*inputs)[0]

    def rereads(self, position: int, result: Type, *inputs: Value) -> bool:
        return position == 1

    def element(self, k: Builder, result: Type, index: Index, x: Source, fill: Source) -> Val:
        inner = [i - before for i, before in zip(index, self.before, strict=True)]
        tests = [k.less(-1, i) for i, before in zip(inner, self.before, strict=True) if before != 0]
        tests += [k.less(i, n) for i, n, after in zip(inner, x.shape, self.after, strict=True) if after != 0]
        return k.choose(k.all_of(*tests), lambda: x.load(inner), lambda: fill.load(()))


@dataclass(frozen=True)
class Concat(Indexed):
    axis: int

    def infer(self, *inputs: Value) -> Sequence[Type]:
        if len({(x.dtype, replaced(x.shape, self.axis)) for x in inputs}) > 1:
            types = ", ".join(str(x.type) for x in inputs)
            raise ShapeError(f"the inputs may differ only along axis {self.axis}, but are {types}")
        return [Type(inputs[0].dtype, replaced(inputs[0].shape, self.axis, self.starts(inputs)[-1]))]

    def starts(self, inputs: Sequence[Value] | Sequence[Source]) -> list[Dim]:
        """Where each input begins, and where the last ends."""
        return [0, *itertools.accumulate(x.shape[self.axis] for x in inputs)]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return [np.concatenate(inputs, self.axis)]

    def evaluate_dims(self, *inputs: Array) -> Array | None:
        return self.evaluate(*inputs)[0]

    def rereads(self, position: int, result: Type, *inputs: Value) -> bool:
        return False

    def element(self, k: Builder, result: Type, index: Index, *inputs: Source) -> Val:
        starts, i = self.starts(inputs), index[self.axis]

        def among(first: int, stop: int) -> Val:
            if stop - first == 1:
                return inputs[first].load(replaced(index, self.axis, i - starts[first]))
            middle = (first + stop) // 2
            return k.choose(k.less(i, starts[middle]), lambda: among(first, middle), lambda: among(middle, stop))

        return among(0, len(inputs))
