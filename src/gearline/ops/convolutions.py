"""The gradients of a convolution, and its transpose, written as convolutions and products for the fast kernels."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from gearline.graph import dims
from gearline.graph.core import Value
from gearline.graph.dims import Shape
from gearline.ops.block_transpose import swap_last_axes
from gearline.ops.movement import Windows, placed, replaced, reversed_along

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder
    from gearline.ops.products import Conv

_LARGE_IMAGE = 256  # pixels


def transposed(b: GraphBuilder, op: Conv, y: Value, w: Value, image: Shape, bias: Value | None = None) -> Value:
    """The transposed convolution: takes a result of `op` back to an input with this image. It ignores `op.after`.

    Along an axis of stride s, x[q*s + p] is the sum over j of y[q - j] * w[j*s + p]. For each phase p that is a
    convolution over q with every s-th tap, reversed. So the phases become output channels, and are then interleaved.
    No inserted zeros are multiplied.
    """
    rank, channels, groups, strides = len(image), w.shape[-2], op.groups, op.strides
    w = _phase_weights(b, op, w)
    dilations = tuple(dilation if stride == 1 else 1 for stride, dilation in zip(strides, op.dilations, strict=True))
    reaches = [(taps - 1) * dilation for taps, dilation in zip(w.shape, dilations, strict=False)]
    firsts = [dims.minimum(start // s, reach) for start, s, reach in zip(op.before, strides, reaches, strict=True)]
    before = tuple(reach - first for reach, first in zip(reaches, firsts, strict=True))
    after = tuple(
        dims.maximum(dims.ceildiv(start + length, s) - count, 0)
        for start, length, s, count in zip(op.before, image, strides, y.shape[1:-1], strict=True)
    )
    x = b.emit(replace(op, strides=(1,) * rank, dilations=dilations, before=before, after=after), y, w)
    if bias is not None:
        by_phase = b.expand(b.reshape(bias, (groups, 1, channels)), (groups, dims.product(strides), channels))
        x = b.add(x, b.reshape(by_phase, x.shape[-1:]))
    whole = [count * stride for count, stride in zip(x.shape[1:-1], strides, strict=True)]
    if (rank > 1 or groups > 1) and max(strides) > 1:
        x = b.reshape(x, (*x.shape[:-1], groups, *strides, channels))
        paired = (axis for i in range(rank) for axis in (1 + i, rank + 2 + i))
        x = b.transpose(x, (0, *paired, rank + 1, x.rank - 1))
    x = b.reshape(x, (x.shape[0], *whole, groups * channels))
    for axis, (start, length, first, stride) in enumerate(zip(op.before, image, firsts, strides, strict=True), 1):
        x = b.slice(x, axis, start - first * stride, length)
    return x


def _phase_weights(b: GraphBuilder, op: Conv, w: Value) -> Value:
    """`[*kernel, channels, groups * outputs]` as `[*taps, outputs, groups * phases * channels]`."""
    n, channels, outputs = len(op.strides), w.shape[-2], w.shape[-1] // op.groups
    for axis, stride, dilation in zip(range(0, 2 * n, 2), op.strides, op.dilations, strict=True):
        step = dilation if stride > 1 else 1
        taps = dims.ceildiv((w.shape[axis] - 1) * step + 1, stride)
        w = b.reshape(placed(b, w, axis, 0, step, taps * stride), replaced(w.shape, axis, taps, stride))
        w = reversed_along(b, w, axis)
    w = b.reshape(w, (*w.shape[:-1], op.groups, outputs))
    w = b.transpose(w, (*range(0, 2 * n, 2), 2 * n + 2, 2 * n + 1, *range(1, 2 * n, 2), 2 * n))
    return b.reshape(w, (*w.shape[: n + 1], op.groups * dims.product(op.strides) * channels))


def _is_depthwise(op: Conv, weights: Shape) -> bool:
    return op.groups > 1 and weights[-2:] == (1, op.groups)


def input_gradient(b: GraphBuilder, op: Conv, dy: Value, w: Value, image: Shape) -> Value:
    if _is_depthwise(op, w.shape):
        # With phases it would not be depthwise any more. That kernel is faster, even with zeros between the pixels.
        for axis, stride in enumerate(op.strides, 1):
            dy = placed(b, dy, axis, 0, stride, dy.shape[axis] * stride)
        op = replace(op, strides=(1,) * len(image))
    return transposed(b, op, dy, w, image)


def weight_gradient(b: GraphBuilder, op: Conv, x: Value, dy: Value, weights: Shape) -> Value:
    """The sum over all pixels of `dy` times the patch of `x` that the pixel saw.

    The patches are the second operand of the product, so that packing them is their only copy.
    """
    *kernel, channels, outputs = weights
    n, (batch, *image, _) = len(kernel), dy.shape
    x = b.pad(x, (0, *op.before, 0), (0, *op.after, 0))
    for i in range(n):
        x = b.emit(Windows(2 * i + 1, image[i], kernel[i], op.strides[i], op.dilations[i]), x)
    pixels, taps = range(1, 2 * n, 2), range(2, 2 * n + 1, 2)
    if _is_depthwise(op, weights):  # a product would have one row; these sums have the channels in their lanes
        by_image = b.reduce("add", b.mul(x, b.unsqueeze(dy, *taps)), pixels)
        return b.reshape(b.reduce("add", by_image, [0]), weights)

    # Large images get a product each, which keeps the panels in the cache and gives threads more to share.
    area = dims.product(image)
    parts, rows = (batch, area) if dims.typical(area) >= _LARGE_IMAGE else (1, batch * area)
    x = b.transpose(b.reshape(x, (*x.shape[:-1], op.groups, channels)), (2 * n + 1, 0, *pixels, *taps, 2 * n + 2))
    patches = b.reshape(x, (op.groups, parts, rows, dims.product(kernel) * channels))
    columns = swap_last_axes(b, b.move_axis(b.reshape(dy, (parts, rows, op.groups, outputs // op.groups)), 2, 0))
    total = b.reduce("add", b.matmul(columns, patches), [] if parts == 1 else [1])
    return b.move_axis(b.reshape(total, (outputs, *kernel, channels)), 0, -1)
