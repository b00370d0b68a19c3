"""Operators that only move elements. Their attributes may be symbolic, and guards keep them in range."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Source, reshaped_index
from gearline.codegen.values import Val
from gearline.graph import dims
from gearline.graph.core import Node, ShapeError, Type, Value
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import BOOL, Array
from gearline.ops.base import Backward, Differentiable, Indexed, Movement

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder


def numbers(shape: Sequence[Dim]) -> tuple[int, ...]:
    return tuple(map(dims.static, shape))


def replaced(shape: Sequence[Dim], axis: int, *lengths: Dim) -> Shape:
    """A shape or an index with one axis replaced by any number of others."""
    return *shape[:axis], *lengths, *shape[axis + 1 :]


def reversed_along(b: GraphBuilder, x: Value, axis: int) -> Value:
    return x if x.shape[axis] == 1 else b.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def placed(b: GraphBuilder, x: Value, axis: int, start: Dim, step: Dim, length: Dim) -> Value:
    """Spreads `x` into zeros of this length along an axis: element `i` goes to `start + i * step`, if in range."""
    count, nothing = x.shape[axis], (0,) * x.rank
    if step == 1 or count == 1:
        return b.pad(x, replaced(nothing, axis, start), replaced(nothing, axis, length - start - count))
    # Each place looks up its element, or a zero after the last, so nothing is scattered.
    offset = b.sub(b.iota(length), start)
    source = b.div(offset, step)
    exists = b.map("and", b.equal(b.mul(source, step), offset), b.less(-1, source))
    source = b.where(exists, b.map("min", source, count), count)
    return b.gather(b.pad(x, nothing, replaced(nothing, axis, 1)), source, axis)


@dataclass(frozen=True)
class Reshape(Movement, Differentiable):
    shape: Shape

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.dtype, self.shape)]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [x.reshape(numbers(self.shape))]

    def source(self, index: Index, shape: Shape) -> Shape:
        return reshaped_index(index, self.shape, shape)

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        return b.emit(Reshape(at.inputs[0].shape), at.dy)


@dataclass(frozen=True)
class Unfoldable(Movement):
    """A view of a constant as it is, which keeps the passes from computing anything from it ahead."""

    pure = False

    def infer(self, x: Value) -> Sequence[Type]:
        return [x.tensor]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [x]

    def source(self, index: Index, shape: Shape) -> Shape:
        return tuple(index)


@dataclass(frozen=True)
class Transpose(Movement, Differentiable):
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

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        return b.transpose(at.dy, self.inverse)


@dataclass(frozen=True)
class Slice(Movement, Differentiable):
    """A strided slice: element `i` of an axis is the input's element `start + i * step`."""

    starts: Shape
    steps: Shape
    shape: Shape

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.dtype, self.shape)]

    def evaluate(self, x: Array) -> Sequence[Array]:
        if 0 in self.shape:  # it reads nothing, so its other lengths may exceed the input's
            return [np.empty(numbers(self.shape), x.dtype)]
        onwards: Any = *(slice(a, None, step) for a, step in zip(self.starts, self.steps, strict=True)), ...
        kept: Any = *map(slice, self.shape), ...
        return [x[onwards][kept]]

    def source(self, index: Index, shape: Shape) -> Shape:
        return tuple(start + i * step for start, i, step in zip(self.starts, index, self.steps, strict=True))

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        dx = at.dy
        for axis, place in enumerate(zip(self.starts, self.steps, at.inputs[0].shape, strict=True)):
            dx = placed(b, dx, axis, *place)
        return dx


@dataclass(frozen=True)
class Expand(Movement, Differentiable):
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

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        dx, shape = at.dy, at.inputs[0].shape
        for axis, have in enumerate(shape, dx.rank - len(shape)):
            if have not in (1, self.shape[axis]):  # only a run knows whether it stretches
                dx = b.where(b.equal(have, 1), b.reduce("add", dx, [axis]), placed(b, dx, axis, 0, 1, have))
        return dx

    def rereads(self, position: int, result: Type, *inputs: Value) -> bool:
        return True


@dataclass(frozen=True)
class Windows(Movement, Differentiable):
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

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        """Each element gathers from the windows that cover it.

        With a window cut into `layers` blocks of the stride's length, block q of the input is block m of window q - m,
        for all m. Those lie on a diagonal, and the diagonals are themselves windows over the blocks laid end to end.
        """
        axis, stride, shape = self.axis, self.stride, at.inputs[0].shape
        layers = dims.maximum(dims.ceildiv((self.size - 1) * self.dilation + 1, stride), 1)
        dx, blocks = placed(b, at.dy, axis + 1, 0, self.dilation, layers * stride), self.count + layers - 1
        if layers != 1:
            total = blocks + layers - 1
            dx = b.reshape(placed(b, dx, axis, layers - 1, 1, total), replaced(shape, axis, total * layers, stride))
            dx = placed(b, dx, axis, 1 - layers, 1, total * layers)
            dx = b.reduce("add", b.emit(Windows(axis, blocks, layers, layers, layers - 1), dx), [axis + 1])
        return placed(b, b.reshape(dx, replaced(shape, axis, blocks * stride)), axis, 0, 1, shape[axis])

    def rereads(self, position: int, result: Type, *inputs: Value) -> bool:
        return not dims.at_most(self.size, self.stride)


@dataclass(frozen=True)
class Pad(Indexed, Differentiable):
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

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        x = at.inputs[0]
        if position == 1:
            return b.where(b.pad(b.full(x.shape, 0, BOOL), self.before, self.after, 1), at.dy, 0)
        if all(dims.at_most(0, amount) for amount in (*self.before, *self.after)):
            return b.emit(Slice(self.before, (1,) * x.rank, x.shape), at.dy)  # which can be a view
        return b.pad(at.dy, [-amount for amount in self.before], [-amount for amount in self.after])

    def element(self, k: Builder, result: Type, index: Index, x: Source, fill: Source) -> Val:
        inner = [i - before for i, before in zip(index, self.before, strict=True)]
        tests = [k.less(-1, i) for i, before in zip(inner, self.before, strict=True) if before != 0]
        tests += [k.less(i, n) for i, n, after in zip(inner, x.shape, self.after, strict=True) if after != 0]
        return k.choose(k.all_of(*tests), lambda: x.load(inner), lambda: fill.load(()))


@dataclass(frozen=True)
class Concat(Indexed, Differentiable):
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

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        return b.slice(at.dy, self.axis, self.starts(at.inputs)[position], at.inputs[position].shape[self.axis])

    def element(self, k: Builder, result: Type, index: Index, *inputs: Source) -> Val:
        starts, i = self.starts(inputs), index[self.axis]

        def among(first: int, stop: int) -> Val:
            if stop - first == 1:
                return inputs[first].load(replaced(index, self.axis, i - starts[first]))
            middle = (first + stop) // 2
            return k.choose(k.less(i, starts[middle]), lambda: among(first, middle), lambda: among(middle, stop))

        return among(0, len(inputs))


def joined_parts(x: Value, axis: int, within: Container[Node] | None = None) -> list[Value]:
    """The parts that nested concatenations along this axis make `x` of. `within` limits those to some nodes."""
    parts, pending = [], [x]
    while pending:
        node = (part := pending.pop()).producer
        if node and isinstance(node.op, Concat) and node.op.axis == axis and (within is None or node in within):
            pending += reversed(node.inputs)
        else:
            parts.append(part)
    return parts
