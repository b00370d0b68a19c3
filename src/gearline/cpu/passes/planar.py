"""Computes convolutions channels first where their outputs would leave most lanes empty, or their input lies so."""

from __future__ import annotations

import functools
import math
from collections import defaultdict

import numpy as np

from gearline.cpu.kernels.planar import MOST_OUTPUTS, box_sides, halos
from gearline.cpu.ops.packed import Planar, unpadded
from gearline.cpu.passes.denormals import flushed
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dims import Shape
from gearline.graph.dtypes import F32
from gearline.ops.elementwise import Map
from gearline.ops.movement import Reshape, Transpose, numbers
from gearline.ops.products import Conv
from gearline.passes.layout import layout
from gearline.passes.movements import movements
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_NARROWEST = 12  # pixels in a row
_MOST_TAPS = 25  # of a grouped convolution. With more, two changes of layout cost less than unaligned loads.
_FEWEST_PIXELS = 128  # to be the columns of a product
_SHALLOW = range(9)  # channels of a group, whose terms a plain loop unrolls
_MOST_WASTE = 2  # pixels of a plane for each result


def planar(graph: Graph, settings: Settings) -> None:
    readers, outputs, changed = defaultdict(list), set(graph.outputs), []
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)

    def ends_channels_first(y: Value) -> bool:
        while len(readers[y]) == 1 and isinstance(readers[y][0].op, Map) and y not in outputs:
            y = readers[y][0].output
        moves = [node.op for node in readers[y]]
        return moves == [Transpose((0, y.rank - 1, *range(1, y.rank - 1)))] and readers[y][0].output in outputs

    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(op := node.op, Conv):
            return None
        x, w = node.inputs
        if not x.dtype == w.dtype == F32 or not dims.is_static(*w.shape) or w.size == 0:
            return None
        pointwise = dims.product(w.shape[:-2]) == 1 and op == unpadded(op) and _lies_channels_first(x)
        as_product = pointwise and dims.typical(dims.product(node.output.shape[1:-1])) >= _FEWEST_PIXELS
        if not (few := _suits(b, op, node)) and _is_deep_for_its_taps(b, op, node):
            changed.append(node)
            return b.move_axis(_shifted_products(b, op, b.move_axis(x, -1, 1), w, node.output.shape[1:-1]), 1, -1)
        if not few and not (as_product and ends_channels_first(node.output)):
            return None
        changed.append(node)
        w = b.reshape(flushed(b, w, settings), (*w.shape[:-1], op.groups, w.shape[-1] // op.groups))
        x, w = b.move_axis(x, -1, 1), b.move_axis(b.move_axis(w, -3, 0), -2, 0)
        y = (
            b.emit(Planar(op), x, w)
            if few and not (pointwise and w.shape[1] in _SHALLOW)
            else _product(b, op, x, w, node.output.shape[1:-1])
        )
        return b.move_axis(y, 1, -1)

    rewrite(graph, rule)
    if changed:
        layout(graph, settings)  # so that what follows each is its epilogue
        movements(graph, settings)
        rewrite(graph, _before_the_reshape)


def _before_the_reshape(b: Rewriter, node: Node) -> Value | None:
    """Applies a function of a product's planes and of constants for each channel while the planes are still rows."""
    if not isinstance(node.op, Map) or not (made := node.inputs[0].made_by(Reshape)):
        return None
    (rows,), y, others = made[1], node.output, node.inputs[1:]
    by_channel = all(x.size == 1 or (x.rank == y.rank > 2 and x.shape[1] == x.size == y.shape[1]) for x in others)
    if (
        not by_channel
        or rows.rank != 4
        or y.shape != made[0].shape
        or y.shape[:2] != (rows.shape[0], dims.product(rows.shape[1:3]))
    ):
        return None
    others = [b.reshape(x, () if x.size == 1 else (*rows.shape[1:3], 1)) for x in others]
    return b.reshape(b.emit(node.op, rows, *others), y.shape)


def _product(b: Rewriter, op: Conv, x: Value, w: Value, image: Shape) -> Value:
    """A kernel of one pixel as the product of its weights and the planes."""
    (groups, depth, *_, outputs), batch = w.shape, x.shape[0]
    for axis, (length, stride) in enumerate(zip(image, op.strides, strict=True), 2):
        x = b.slice(x, axis, 0, length, stride)
    rows = b.move_axis(b.reshape(w, (groups, depth, outputs)), -1, -2)
    if depth in _SHALLOW:
        factors = b.reshape(rows, (*rows.shape, *[1] * len(image)))
        y = b.reduce("add", b.mul(factors, b.reshape(x, (batch, groups, 1, depth, *image))), [3])
    else:
        y = b.matmul(rows, b.reshape(x, (batch, groups, depth, dims.product(image))))
    return b.reshape(y, (batch, groups * outputs, *image))


def _is_deep_for_its_taps(b: Rewriter, op: Conv, node: Node) -> bool:
    """Whether a plane for each tap and output is much less than the input, which would have to be transposed."""
    x, w = node.inputs
    *kernel, depth, outputs = numbers(w.shape)
    plain = op.groups == max(op.strides) == 1 and _lies_channels_first(x) and b.uses[x] == 1
    large = dims.typical(dims.product(x.shape[1:-1])) >= _FEWEST_PIXELS
    return plain and large and 1 < math.prod(kernel) <= min(_MOST_TAPS, depth // (2 * outputs))


def _shifted_products(b: Rewriter, op: Conv, x: Value, w: Value, image: Shape) -> Value:
    """Multiplies the planes by the weights of all taps at once, and adds up the results, each moved to its place."""
    (*kernel, depth, outputs), (batch, _, *lengths) = numbers(w.shape), x.shape
    rows = b.reshape(b.move_axis(w, -1, -2), (math.prod(kernel) * outputs, depth))
    planes = b.matmul(rows, b.reshape(x, (batch, depth, dims.product(lengths))))
    planes, terms = b.reshape(planes, (batch, rows.shape[0], *lengths)), []
    for number, tap in enumerate(np.ndindex(*kernel)):
        before = [pad - t * dilation for pad, t, dilation in zip(op.before, tap, op.dilations, strict=True)]
        after = [want - start - length for want, start, length in zip(image, before, lengths, strict=True)]
        terms.append(b.pad(b.slice(planes, 1, number * outputs, outputs), (0, 0, *before), (0, 0, *after)))
    return functools.reduce(b.add, terms)


def _lies_channels_first(x: Value) -> bool:
    moved = x.made_by(Transpose)
    return moved is not None and moved[0].order == (0, *range(2, x.rank), 1)


def _suits(b: Rewriter, op: Conv, node: Node) -> bool:
    (x, w), y = node.inputs, node.output
    *kernel, _, outputs = numbers(w.shape)
    if outputs > op.groups * MOST_OUTPUTS or dims.typical(y.shape[-2]) < _NARROWEST:
        return False
    sides, taps = box_sides(y.shape[1:-1]), math.prod(kernel)
    plane = math.prod(side + halo for side, halo in zip(sides[-2:], halos(op, tuple(kernel))[-2:], strict=True))
    if plane > _MOST_WASTE * math.prod(sides) or math.prod(op.strides) > 2 * taps:
        return False
    if _lies_channels_first(x):
        return op.groups == 1 or (taps <= _MOST_TAPS and b.uses[x] == 1)
    return op.groups == 1 and taps > 1
