"""Computes convolutions and pools channels first where their input lies so, or outputs would leave lanes empty."""

from __future__ import annotations

import functools
import math

import numpy as np

from gearline.cpu.kernels.planar import box_sides, halos
from gearline.cpu.kernels.small_groups import Box
from gearline.cpu.ops.packed import Planar, PlanarPool
from gearline.cpu.passes.denormals import flushed
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32
from gearline.ops.convolutions import overlap_add, unfolded
from gearline.ops.elementwise import Map
from gearline.ops.movement import Reshape, Transpose, numbers
from gearline.ops.pools import Pool, pool_of
from gearline.ops.products import Conv
from gearline.passes.layout import layout
from gearline.passes.movements import movements
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_NARROWEST = 12  # pixels in a row
_MOST_TAPS = 27  # of a grouped convolution. With more, two changes of layout cost less than unaligned loads.
_FEWEST_PIXELS = 128  # to be the columns of a product
_SMALL_PATCHES = 2  # results for each term, with which copying out patches costs less than transposing the results
_SHALLOW = range(9)  # channels of a group, whose terms a plain loop unrolls
_DEEP = 64  # channels, from which on a product is faster than the planar kernel
_FEW_OUTPUTS = 4  # of a group. So are those that fill half a vector.
_FEW_PLANES = 4
_FEW_CHANNELS = 8  # a volume with more is pooled sooner channels last
_LONGEST_POOL_STRIDE = 2  # with more, copying the phases costs as much as changing the layout
_MUCH_SMALLER, _WIDEST_WINDOW = 4, 8  # a pool that leaves one row in so many takes its rows first
_MOST_WASTE = 2  # pixels of a plane for each result


def planar(graph: Graph, settings: Settings) -> None:
    readers, outputs, changed = graph.readers(), set(graph.outputs), []

    def ends_channels_first(y: Value) -> bool:
        while len(readers[y]) == 1 and isinstance(readers[y][0].op, Map) and y not in outputs:
            y = readers[y][0].output
        moves = [node.op for node in readers[y]]
        return moves == [Transpose((0, y.rank - 1, *range(1, y.rank - 1)))] and readers[y][0].output in outputs

    def rule(b: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, Reshape) and (pooled := _pool(b, node.output)):
            changed.append(node)
            return pooled
        if not isinstance(op := node.op, Conv):
            return None
        x, w = node.inputs
        if not x.dtype == w.dtype == F32 or not dims.is_static(*w.shape) or w.size == 0:
            return None
        pointwise = op.is_pointwise(w.shape[:-2]) and _lies_channels_first(x)
        shallow = op.groups == 1 and dims.at_most(dims.product(w.shape[:-1]), w.shape[-1] // _SMALL_PATCHES)
        large = dims.typical(dims.product(node.output.shape[1:-1])) >= _FEWEST_PIXELS
        as_product = large and (pointwise or (shallow and _lies_channels_first(x)))
        few = _suits(b, op, node, settings.target.lanes)
        if _is_deep_for_its_taps(b, op, node) and (not few or dims.at_most(_DEEP, w.shape[-2])):
            changed.append(node)
            return b.move_axis(_shifted_products(b, op, b.move_axis(x, -1, 1), w, node.output.shape[1:-1]), 1, -1)
        parts = 1 if few or as_product else _parts(op, node, settings.target.lanes)
        if not few and not ((as_product or parts > 1) and ends_channels_first(node.output)):
            return None
        changed.append(node)
        w = b.reshape(flushed(b, w, settings), (*w.shape[:-1], op.groups * parts, w.shape[-1] // (op.groups * parts)))
        x, w = b.move_axis(x, -1, 1), b.move_axis(b.move_axis(w, -3, 0), -2, 0)
        y = (
            b.emit(Planar(op), x, w)
            if (few or parts > 1) and not (pointwise and (w.shape[1] in _SHALLOW or w.shape[-1] == 1))
            else _product(b, op, x, w, node.output.shape[1:-1])
        )
        return b.move_axis(y, 1, -1)

    rewrite(graph, rule)
    if changed:
        layout(graph, settings)  # so that what follows each is its epilogue
        movements(graph, settings)
        rewrite(graph, _before_the_reshape)


def _pool(b: Rewriter, y: Value) -> Value | None:
    if not (found := pool_of(y)) or not _lies_channels_first(x := found[1]) or b.uses[x] > 1:
        return None
    assert x.producer
    pool, x = found[0].with_padding_of(x.producer.inputs[0], 2)
    op, kernel, counts = pool.conv, pool.kernel, y.shape[1:-1]
    if op.lengths(x.shape[2:], kernel) != counts:
        return None
    if math.prod(op.strides[:-1]) >= _MUCH_SMALLER and kernel[-1] <= _WIDEST_WINDOW:
        return b.move_axis(_rows_first(b, pool, x, counts[-1]), 1, -1)
    thick = len(kernel) == 3 and op.groups > _FEW_CHANNELS
    if thick or not _fills_boxes(op, kernel, counts) or max(op.strides) > _LONGEST_POOL_STRIDE:
        return None
    return b.move_axis(b.emit(PlanarPool(pool), x), 1, -1)


def _rows_first(b: Rewriter, pool: Pool, x: Value, width: Dim) -> Value:
    """Pools whole rows with each other, and then the few that are left along their length."""
    op, none = pool.conv, (0,) * (x.rank - 1)
    outer = Conv(op.strides[:-1], op.dilations[:-1], op.before[:-1], op.after[:-1])
    x = unfolded(b, outer, x, pool.kernel[:-1], pool.fill, first=2)
    x = b.reduce(pool.function, x, range(3, x.rank - 1, 2), keep=False)
    x = b.pad(x, (*none, op.before[-1]), (*none, op.after[-1]), pool.fill)
    taps = (b.slice(x, x.rank - 1, i * op.dilations[-1], width, op.strides[-1]) for i in range(pool.kernel[-1]))
    return functools.reduce(functools.partial(b.map, pool.function), taps)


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
    """The product of the weights and a plane for each channel and tap."""
    (groups, channels, *kernel, outputs), batch = w.shape, x.shape[0]
    depth, x = channels * dims.product(kernel), unfolded(b, op, x, kernel, first=2)
    x = b.transpose(x, (0, 1, *range(3, x.rank, 2), *range(2, x.rank, 2)))
    rows = b.move_axis(b.reshape(w, (groups, depth, outputs)), -1, -2)
    if depth in _SHALLOW or outputs == 1:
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
        corner = [pad - t * dilation for pad, t, dilation in zip(op.before, tap, op.dilations, strict=True)]
        terms.append((b.slice(planes, 1, number * outputs, outputs), corner))
    return overlap_add(b, terms, image)


def _lies_channels_first(x: Value) -> bool:
    moved = x.made_by(Transpose)
    return moved is not None and moved[0].order == (0, *range(2, x.rank), 1)


def _fills_boxes(op: Conv, kernel: tuple[int, ...], image: Shape, waste: int = _MOST_WASTE) -> bool:
    """Whether enough of the pixels that the kernel would copy and sum give results."""
    sides = box_sides(image)
    plane = math.prod(side + halo for side, halo in zip(sides[-2:], halos(op, kernel)[-2:], strict=True))
    dense = plane <= waste * math.prod(sides[-2:]) and math.prod(op.strides) <= 2 * math.prod(kernel)
    return dense and dims.typical(image[-1]) >= _NARROWEST


def _few_outputs(lanes: int) -> int:
    return max(lanes // 2, _FEW_OUTPUTS)


def _parts(op: Conv, node: Node, lanes: int) -> int:
    """The parts, of few outputs each, of a dilated convolution of few planes. Its patches would be slow to copy."""
    (x, w), image, each = node.inputs, node.output.shape[1:-1], _few_outputs(lanes)
    *kernel, depth, outputs = numbers(w.shape)
    dilated = op.groups == 1 and op.dilations[-1] > 1 and kernel[-1] > 1 and len(kernel) < 3
    suits = dilated and depth <= _FEW_PLANES and outputs % each == 0 and _lies_channels_first(x)
    return outputs // each if suits and _fills_boxes(op, tuple(kernel), image, 2 * _MOST_WASTE) else 1


def _suits(b: Rewriter, op: Conv, node: Node, lanes: int) -> bool:
    (x, w), y = node.inputs, node.output
    *kernel, depth, outputs = numbers(w.shape)
    else_gemm = op.groups == 1 or (depth > 1 and not Box(op, tuple(kernel), depth).fits())
    waste = max(lanes * op.groups // outputs if else_gemm else 0, _MOST_WASTE)  # it would leave so many lanes empty
    few = outputs <= op.groups * _few_outputs(lanes)
    if not few or not _fills_boxes(op, tuple(kernel), y.shape[1:-1], waste):
        return False
    taps = math.prod(kernel)
    if _lies_channels_first(x):
        return else_gemm or (taps <= _MOST_TAPS and b.uses[x] == 1)
    return op.groups == 1 and taps > 1
