"""The patches of a convolution, its transpose and its gradients, in terms of operators that have fast kernels."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING

from gearline.graph import dims
from gearline.graph.core import Value
from gearline.graph.dims import Dim, Shape
from gearline.ops.block_transpose import swap_last_axes
from gearline.ops.movement import Windows, placed, replaced, reversed_along

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder
    from gearline.ops.products import Conv

_LARGE_IMAGE = 256  # pixels
_MOST_PHASES = 8
_FEWEST_CHANNELS = 16


def unfolded(
    b: GraphBuilder, op: Conv, x: Value, kernel: Sequence[Dim], fill: Value | float = 0, *, first: int = 1
) -> Value:
    """Pads the image whose axes begin at `first`, and makes two of each: the results, and the taps that each reads."""
    ahead, behind = (0,) * first, (0,) * (x.rank - first - len(kernel))
    counts = op.lengths(x.shape[first : first + len(kernel)], kernel)
    x = b.pad(x, (*ahead, *op.before, *behind), (*ahead, *op.after, *behind), fill)
    for i, window in enumerate(zip(counts, kernel, op.strides, op.dilations, strict=True)):
        x = b.emit(Windows(first + 2 * i, *window), x)
    return x


def overlap_add(b: GraphBuilder, terms: Iterable[tuple[Value, Sequence[Dim]]], image: Sequence[Dim]) -> Value:
    """Adds up tensors `[batch, channels, *lengths]`, each from its own corner of an image, to which they are cut."""

    def moved(x: Value, corner: Sequence[Dim]) -> Value:
        after = [length - start - own for length, start, own in zip(image, corner, x.shape[2:], strict=True)]
        return b.pad(x, (0, 0, *corner), (0, 0, *after))

    return functools.reduce(b.add, [moved(*term) for term in terms])


def transposed(b: GraphBuilder, op: Conv, y: Value, w: Value, image: Shape, bias: Value | None = None) -> Value:
    """The transposed convolution: takes a result of `op` back to an input with this image. It ignores `op.after`.

    Along an axis of stride s, x[q*s + p] is the sum over j of y[q - j] * w[j*s + p]. For each phase p that is a
    convolution over q with every s-th tap, reversed. So the phases become output channels, and are then interleaved.
    No inserted zeros are multiplied.
    """
    rank, channels, groups, strides = len(image), w.shape[-2], op.groups, op.strides
    if max(strides) > 1 and dims.product(w.shape[:rank]) == 1:
        return _spread_out(b, op, y, w, image, bias)
    if _suits_separate_phases(op, w.shape, image):
        return _by_phases(b, op, y, w, image, bias)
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


def _spread_out(b: GraphBuilder, op: Conv, y: Value, w: Value, image: Shape, bias: Value | None) -> Value:
    """With a kernel of one pixel, the results are those of a stride of 1, with zeros between them."""
    rank = len(image)
    x = transposed(b, replace(op, strides=(1,) * rank, before=(0,) * rank), y, w, y.shape[1:-1])
    for axis in range(rank, 0, -1):
        x = placed(b, x, axis, -op.before[axis - 1], op.strides[axis - 1], image[axis - 1])
    return x if bias is None else b.add(x, bias)


def _suits_separate_phases(op: Conv, weights: Shape, image: Shape) -> bool:
    """Whether phases as channels would multiply zeros or split groups, and each phase alone has enough channels."""
    if not dims.is_static(*weights, *op.before) or max(op.dilations) > 1 or not 1 < prod(op.strides) <= _MOST_PHASES:
        return False
    axes = list(zip(weights, op.strides, image, strict=False))
    if any(dims.at_most(size + 1, stride) and length % stride != 0 for size, stride, length in axes):
        return False  # the result is mostly zeros, and would be written twice
    uneven = any(size % stride != 0 for size, stride, _ in axes)
    return (uneven or op.groups > 1) and dims.at_most(_FEWEST_CHANNELS, weights[-2] * op.groups)


def _by_phases(b: GraphBuilder, op: Conv, y: Value, w: Value, image: Shape, bias: Value | None) -> Value:
    """A convolution for each phase, which writes straight into its pixels of the result."""
    rank, (channels, outputs) = len(image), w.shape[-2:]
    counts = [dims.ceildiv(length, stride) for length, stride in zip(image, op.strides, strict=True)]
    w = b.reshape(w, (*w.shape[:-1], op.groups, outputs // op.groups))
    w = b.reshape(b.move_axis(b.move_axis(w, -1, rank), -1, -2), (*w.shape[:rank], w.shape[-1], op.groups * channels))

    def joined(y: Value, w: Value, pads: tuple[tuple[Dim, Dim], ...]) -> Value:
        if (axis := len(pads)) == rank:
            before, after = zip(*pads, strict=True)
            shape, conv = (
                (y.shape[0], *counts, w.shape[-1]),
                replace(op, strides=(1,) * rank, before=before, after=after),
            )
            x = b.full(shape, 0, y.dtype) if w.size == 0 else b.fit(b.emit(conv, y, w), shape)
            return b.unsqueeze(x if bias is None else b.add(x, bias), *range(2, 2 * rank + 1, 2))
        phases, stride, length = [], op.strides[axis], y.shape[axis + 1]
        for phase in range(stride):
            shift, first = divmod(dims.static(op.before[axis]) + phase, stride)
            taps = max(-((first - dims.static(w.shape[axis])) // stride), 0)
            start, stop = shift - taps + 1, shift + counts[axis]  # of the pixels of `y` that it reads
            low = dims.minimum(max(start, 0), length)
            read = dims.maximum(dims.minimum(stop, length) - low, 0)
            own = b.slice(w, axis, first + (taps - 1) * stride if taps else 0, taps, -stride)
            pad = max(-start, 0), stop - max(start, 0) - read
            phases.append(joined(b.slice(y, axis + 1, low, read), own, (*pads, pad)))
        return b.concat(phases, 2 * axis + 2)

    whole = [count * stride for count, stride in zip(counts, op.strides, strict=True)]
    x = b.reshape(joined(y, w, ()), (y.shape[0], *whole, w.shape[-1]))
    for axis, length in enumerate(image, 1):
        x = b.slice(x, axis, 0, length)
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
    if op.groups == 1 and w.data is None:  # channels and outputs change places, which a view would do by gathers
        w = b.move_axis(swap_last_axes(b, w), -1, -2)
    return transposed(b, op, dy, w, image)


def weight_gradient(b: GraphBuilder, op: Conv, x: Value, dy: Value, weights: Shape) -> Value:
    """The sum over all pixels of `dy` times the patch of `x` that the pixel saw.

    The patches are the second operand of the product, so that packing them is their only copy.
    """
    *kernel, channels, outputs = weights
    n, (batch, *image, _) = len(kernel), dy.shape
    x = unfolded(b, op, x, kernel)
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
