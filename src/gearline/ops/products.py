"""Matrix products and convolutions, as the importer and the passes see them.

They have no lowering of their own: `cpu/passes/select_kernels.py` turns each into the form that suits its sizes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from gearline.casting import astype
from gearline.graph import dims
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import BF16, F16, F32, I16, I32, Array, DType, is_float
from gearline.ops import convolutions
from gearline.ops.base import Backward, Differentiable
from gearline.ops.block_transpose import is_transposed_view, swap_last_axes
from gearline.ops.elementwise import broadcast_shapes
from gearline.ops.movement import numbers

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder


def product_type(a: DType, b: DType) -> DType:
    """Quantised operators use int16 operands, from which zero points have been taken. Their sums are int32.

    Rows of float32 may meet 16-bit weights, which so need no float32 copy.
    """
    if a != b and not (a == F32 and b in (F16, BF16)):
        raise ShapeError(f"the operands must have one type, but are {a.name} and {b.name}")
    return I32 if a == I16 else a


def _summable(x: Array) -> Array:
    # float64 holds every sum of int16 products exactly, and has fast products.
    return x.astype(np.float64) if is_float(x.dtype) or x.dtype == I16 else x


def _narrowed(total: Array, dtype: DType) -> Array:
    return astype(total if is_float(dtype) else total.astype(np.int64), dtype)


@dataclass(frozen=True)
class MatMul(Differentiable):
    """`[..., m, k] @ [..., k, n]`. Both have at least two axes, and the leading ones broadcast."""

    may_round: bool = field(default=False, repr=False)  # whether the model lets rows meet quantised weights as int8

    def infer(self, a: Value, b: Value) -> Sequence[Type]:
        if a.shape[-1] != b.shape[-2]:
            raise ShapeError(f"the inner lengths of {list(a.shape)} and {list(b.shape)} differ")
        shape = *broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
        return [Type(product_type(a.dtype, b.dtype), shape)]

    def evaluate(self, a: Array, b: Array) -> Sequence[Array]:
        with np.errstate(all="ignore"):
            return [_narrowed(_summable(a) @ _summable(b), product_type(a.dtype, b.dtype))]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        (x, w), dy = at.inputs, at.dy
        if position == 0:
            return b.matmul(dy, swap_last_axes(b, w))
        if dims.product(w.shape[:-2]) == 1:  # weights: one product over all rows
            x, dy = (b.reshape(each, (dims.product(each.shape[:-1]), each.shape[-1])) for each in (x, dy))
        # The gradient is computed as the operand lies in memory, so that the transposes after it cancel.
        dw = (
            b.move_axis(b.matmul(swap_last_axes(b, dy), x), -1, -2)
            if is_transposed_view(w)
            else b.matmul(swap_last_axes(b, x), dy)
        )
        return b.unsqueeze(b.cast(dw, w.dtype), *range(w.rank - dw.rank))


@dataclass(frozen=True)
class Conv(Differentiable):
    """Channels last: `[batch, *image, channels]` with weights `[*kernel, channels / groups, outputs]`.

    `before` and `after` are the zero padding of each image axis, and are not negative.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    groups: int = 1

    @property
    def pads(self) -> bool:
        return any(amount != 0 for amount in (*self.before, *self.after))

    @property
    def unpadded(self) -> Conv:
        return replace(self, before=(0,) * len(self.before), after=(0,) * len(self.after))

    def is_pointwise(self, kernel: Sequence[Dim]) -> bool:
        """Whether, with this kernel, each result reads one pixel of the image. Strides may still skip some."""
        return dims.product(kernel) == 1 and not self.pads

    def lengths(self, image: Sequence[Dim], kernel: Sequence[Dim]) -> Shape:
        """The image axes of the result."""
        axes = zip(image, kernel, self.strides, self.dilations, self.before, self.after, strict=True)
        return tuple((n + a + b - (size - 1) * dilation - 1) // stride + 1 for n, size, stride, dilation, a, b in axes)

    def span(self, axis: int, size: Dim, results: Dim) -> Dim:
        """How many pixels along an image axis a kernel of this size reads for so many results."""
        return (results - 1) * self.strides[axis] + (size - 1) * self.dilations[axis] + 1

    def infer(self, x: Value, w: Value) -> Sequence[Type]:
        if x.shape[-1] != w.shape[-2] * self.groups or w.shape[-1] % self.groups != 0:
            raise ShapeError(
                f"the input has {x.shape[-1]} channels, but the weights take {w.shape[-2]} and give {w.shape[-1]}"
                f" with group = {self.groups}"
            )
        shape = x.shape[0], *self.lengths(x.shape[1:-1], w.shape[:-2]), w.shape[-1]
        return [Type(product_type(x.dtype, w.dtype), shape)]

    def taps(self, x: Array, kernel: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each tap, and the pixel that it reads for each of the result's."""
        lengths = numbers(self.lengths(x.shape[1:-1], kernel))
        padded = np.pad(_summable(x), [(0, 0), *zip(numbers(self.before), numbers(self.after), strict=True), (0, 0)])
        for tap in itertools.product(*map(range, kernel)):
            axes = zip(tap, self.dilations, lengths, self.strides, strict=True)
            yield tap, padded[(slice(None), *(slice(t * d, t * d + n * s, s) for t, d, n, s in axes))]

    def evaluate(self, x: Array, w: Array) -> Sequence[Array]:
        lengths = numbers(self.lengths(x.shape[1:-1], w.shape[:-2]))
        rows, (depth, outputs) = dims.static(dims.product((len(x), *lengths))), w.shape[-2:]
        total = np.zeros((self.groups, rows, outputs // self.groups), _summable(x[:0]).dtype)
        with np.errstate(all="ignore"):
            for tap, seen in self.taps(x, w.shape[:-2]):
                weights = _summable(w[tap]).reshape(depth, self.groups, outputs // self.groups)
                total += seen.reshape(rows, self.groups, depth).swapaxes(0, 1) @ weights.swapaxes(0, 1)
            result = total.swapaxes(0, 1).reshape(len(x), *lengths, outputs)
            return [_narrowed(result, product_type(x.dtype, w.dtype))]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        x, w = at.inputs
        if position == 0:
            return convolutions.input_gradient(b, self, at.dy, b.cast(w, x.dtype), x.shape[1:-1])
        return b.cast(b.fit(b.emit(KernelGradient(self, w.shape[:-2]), x, at.dy), w.shape), w.dtype)


@dataclass(frozen=True)
class KernelGradient(Differentiable):
    """The gradient of a convolution's weights, from its input and the gradient of its result."""

    kind = "weight_gradient"
    conv: Conv
    kernel: Shape

    def infer(self, x: Value, dy: Value) -> Sequence[Type]:
        return [Type(x.dtype, (*self.kernel, x.shape[-1] // self.conv.groups, dy.shape[-1]))]

    def evaluate(self, x: Array, dy: Array) -> Sequence[Array]:
        groups, rows, channels = self.conv.groups, math.prod(dy.shape[:-1]), x.shape[-1] // self.conv.groups
        total = np.zeros((*numbers(self.kernel), channels, dy.shape[-1]))
        by_group = _summable(dy).reshape(rows, groups, dy.shape[-1] // groups).swapaxes(0, 1)
        with np.errstate(all="ignore"):
            for tap, seen in self.conv.taps(x, numbers(self.kernel)):
                sums = seen.reshape(rows, groups, channels).transpose(1, 2, 0) @ by_group
                total[tap] = sums.swapaxes(0, 1).reshape(total.shape[-2:])
            return [astype(total, x.dtype)]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        x, dy = at.inputs
        if position == 0:
            return convolutions.input_gradient(b, self.conv, dy, at.dy, x.shape[1:-1])
        return b.emit(self.conv, x, at.dy)
