"""Chooses a kernel for each product and reduction, and packs the weights. This pass cannot be turned off."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gearline.cpu.kernels.blocking import Slices
from gearline.cpu.kernels.gemm import SHORT_SUM
from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.operands import FLOATS, Operands
from gearline.cpu.kernels.small_groups import Box
from gearline.cpu.ops.pack import packed_weights
from gearline.cpu.ops.packed import (
    Depthwise,
    PackedConv,
    PackedMatMul,
    PackingMatMul,
    SmallGroups,
    StreamingMatMul,
    live_share,
)
from gearline.cpu.ops.panels import padded
from gearline.cpu.ops.transposing import TransposingConv, TransposingMatMul
from gearline.cpu.passes import long_sums
from gearline.cpu.passes.denormals import flushed
from gearline.cpu.passes.factors import MANY_ROWS, Factors, as_bfloat16, factors, shifted_weights
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value, constant
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BF16, F16, F32, F64, I8, I16, I32
from gearline.ops.block_transpose import BlockTranspose, is_transposed_view
from gearline.ops.convolutions import unfolded
from gearline.ops.movement import Transpose, Windows, numbers
from gearline.ops.products import Conv, MatMul
from gearline.ops.reduce import Reduce, Softmax
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_TILED = (F32, F16, BF16, I16)
_MOST_DEPTHWISE_TAPS = 64  # in a row, since the kernel unrolls them
_LONGEST_EXACT_SUM = 256  # in float32, of products of 9-bit integers, which is what quantised operators have
SMALL_GROUP = 8  # channels, up to which groups have a kernel of their own
_SHALLOW = 16  # with fewer channels than this, a tap is too short a loop
_FEW_CHANNELS = 4  # with more, a dilated tap costs less than a copy of its pixels
_LARGE_WEIGHTS = 1 << 12
_SMALL_MATRIX = 1 << 16
_ONE_BLOCK = 512  # rows
_FEW_ROWS = 16
_WORTH_SKIPPING = 0.93


@dataclass(frozen=True)
class _Site:
    node: Node
    settings: Settings

    def tile(self, columns: Dim, types: Operands) -> Tile:
        target = self.settings.target
        return self.settings.choices.pick("tile", self.node, Tile.choose(target, columns, types).variants(target))


def select_kernels(graph: Graph, settings: Settings) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, Reduce):
            return long_sums.reduction(b, node, node.op, settings)
        if isinstance(node.op, Softmax):
            return long_sums.softmax(b, node, node.op, settings)
        if not isinstance(node.op, MatMul | Conv):
            return None
        if _is_better_transposed_in_cache(b, node, settings):
            return _transposed_in_cache(b, _Site(node, settings))
        x, w = node.inputs
        if _may_not_flush(node):
            w = flushed(b, w, settings)
        plain = isinstance(node.op, MatMul) or (node.op.groups == 1 and w.data is not None)
        w, shift = shifted_weights(b, x, w, settings) if plain else (w, None)
        if isinstance(node.op, Conv):
            y = _conv(b, node.op, x, w, _Site(node, settings))
        elif _is_better_turned(x, w):
            turned = Factors(Operands(x.dtype, x.dtype), b.move_axis(w, 0, 1), b.move_axis(x, 0, 1))
            y = b.move_axis(_matmul(b, turned, _Site(node, settings)), 0, 1)
        elif _is_tiled(x, w):
            fewest_rows = int(max(dims.bounds(dims.product(x.shape[:-1]))[0], 0))
            x, w = (pieces := long_sums.deep_product(b, x, w, settings)) or (x, w)
            if is_transposed_view(w) and x.dtype == w.dtype in (F32, F64) and dims.typical(w.size) >= _LARGE_WEIGHTS:
                w = b.emit(BlockTranspose(), b.move_axis(w, -1, -2))
            f = factors(b, x, w, settings.choices.agreed("rows", node, fewest_rows), settings)
            y = _centred(b, _matmul(b, f, _Site(node, settings)), f, (w.rank - 2,))
            y = b.reduce("add", y, [0], keep=False) if pieces else y
        elif is_transposed_view(w):
            y = b.reduce("add", b.mul(b.unsqueeze(x, -2), b.unsqueeze(b.move_axis(w, -1, -2), -3)), [-1], keep=False)
        else:
            y = b.reduce("add", b.mul(b.unsqueeze(x, -1), b.unsqueeze(w, -3)), [-2], keep=False)
        if shift:
            y = b.add(y, b.mul(_product_with_ones(b, node.op, x, w), shift))
        return b.cast(y, node.output.dtype)

    rewrite(graph, rule)


def _product_with_ones(b: Rewriter, op: MatMul | Conv, x: Value, w: Value) -> Value:
    """The sum of the integers that each result of a product reads."""
    sums = b.reduce("add", b.cast(x, I32), [-1])
    return sums if isinstance(op, MatMul) else _as_a_sum(b, op, sums, b.full((*w.shape[:-2], 1, 1), 1, I32))


def _is_better_turned(x: Value, w: Value) -> bool:
    """With few rows, fed weights whose columns are contiguous serve in place, as the rows of the transposed product."""
    plain = x.rank == w.rank == 2 and x.dtype == w.dtype in (F32, F64) and is_transposed_view(w) and w.data is None
    few = dims.at_most(2, x.shape[0]) and dims.at_most(x.shape[0], _FEW_ROWS)
    return plain and few and dims.typical(w.size) >= _SMALL_MATRIX


def _is_better_transposed_in_cache(b: Rewriter, node: Node, settings: Settings) -> bool:
    """Whether fed weights lie with their columns outermost, and would not stay in the cache if they were packed.

    In the body of a loop, weights from outside are better packed once, before it.
    """
    (x, w), target = node.inputs, settings.target
    moved = w.made_by(Transpose)
    if not moved or moved[0].order[-1] != 0 or w.data is not None or not dims.is_static(*w.shape):
        return False
    if not x.dtype == w.dtype == F32 or as_bfloat16(x, settings) or w.shape[-2] % target.lanes != 0:
        return False
    if isinstance(node.op, Conv):
        is_gemm = node.op.groups == 1 and w.shape[-1] != 1
    else:
        is_gemm = w.rank == 2 and _is_tiled(x, w) and not _is_better_turned(x, w)
    *steps, columns = numbers(w.shape)
    is_large = math.prod(steps) > SHORT_SUM and math.prod(steps) * columns * F32.itemsize > target.l2_bytes // 4
    return is_gemm and is_large and w.producer in b.graph.nodes


def _transposed_in_cache(b: Rewriter, site: _Site) -> Value:
    op, (x, w) = site.node.op, site.node.inputs
    tile, columns, moved = site.tile(w.shape[-1], FLOATS), w.shape[-1], w.made_by(Transpose)
    rows = b.move_axis(w, -1, 0)
    if not isinstance(op, Conv):
        return b.emit(TransposingMatMul(tile, columns), x, rows)
    taps_last = moved is not None and moved[0].order[-2] == 1
    rows = b.reshape(b.move_axis(rows, -1, 1) if taps_last else rows, (columns, dims.product(w.shape[:-1])))
    return b.emit(TransposingConv(tile, columns, op, numbers(w.shape[:-2]), taps_last=taps_last), x, rows)


def _is_tiled(x: Value, w: Value) -> bool:
    """One row does not repay the packing of fed weights, if each of their columns is contiguous."""
    one_row = x.shape[-2] == 1 and x.size * w.shape[-1] == w.size and dims.typical(x.shape[-1]) >= _SHALLOW
    return x.dtype in (*_TILED, F64) and not (one_row and x.dtype == w.dtype in (F32, F64) and is_transposed_view(w))


def _may_not_flush(node: Node) -> bool:
    """Whether a product's weights may meet code that does not flush denormals: any but the shared microkernel."""
    x, w = node.inputs
    if x.dtype == F64 and w.data is None:
        return False  # such denormals are too rare to be worth a copy in each run
    if isinstance(node.op, Conv) or x.dtype not in _TILED:
        return True
    return w.rank == 2 and dims.at_most(x.shape[-1], SHORT_SUM) and not w.made_by(BlockTranspose)


def _matmul(b: Rewriter, f: Factors, site: _Site) -> Value:
    columns = f.w.shape[-1]
    tile = Tile.for_matrices(site.settings.target, f.operands) or site.tile(columns, f.operands)
    target, depth = site.settings.target, f.w.shape[-2]
    fed = f.w.data is None and not f.w.made_by(BlockTranspose) and f.w.dtype == f.operands.sums == f.x.dtype
    # One matrix is packed ahead, which may be hoisted out of a loop, unless few rows would read it back from memory.
    large = dims.typical(f.w.size) * f.w.dtype.itemsize > target.l2_bytes
    streamed = large and dims.at_most(dims.product(f.x.shape[:-1]), _FEW_ROWS)
    if fed and streamed and f.w.rank == 2 and f.w.dtype == F32 and isinstance(depth, int) and f.x.size != 0:
        length = Slices.of(tile, 1, depth, target.l2_bytes).most_depth
        return b.reduce("add", b.emit(StreamingMatMul(length), f.x, f.w), [0], keep=False)
    small = dims.typical(depth * columns) <= _SMALL_MATRIX or dims.at_most(f.x.shape[-2], _ONE_BLOCK)
    if fed and small and (f.w.rank > 2 or streamed):
        return b.emit(PackingMatMul(tile, columns), f.x, f.w)
    x, w = padded(b, f.x, -1, tile.unit), padded(b, f.w, -2, tile.unit)
    return b.emit(PackedMatMul(tile, columns), x, packed_weights(b, w, tile))


def _centred(b: Rewriter, y: Value, f: Factors, depth_axes: tuple[int, ...]) -> Value:
    """Takes off what the zero point has added to the sums."""
    if f.zero is None:
        return y
    if f.w.data is None:
        return b.sub(y, b.mul(f.zero, b.reduce("add", b.cast(f.w, I32), depth_axes)))
    return b.sub(y, b.mul(f.zero, constant(f.w.data.sum(depth_axes, I32, keepdims=True))))


def _conv(b: Rewriter, op: Conv, x: Value, w: Value, site: _Site) -> Value:
    *kernel, channels, outputs = w.shape
    lone = outputs == 1 and x.dtype == F32 and dims.at_most(_SHALLOW, channels)  # it would use one lane of a tile
    if x.dtype not in _TILED or not dims.is_static(*w.shape) or lone:
        return _as_a_sum(b, op, x, w)
    exact = x.dtype != I16 or dims.at_most(dims.product(kernel) * channels, _LONGEST_EXACT_SUM)
    small = exact and _has_small_groups(op, w)
    depthwise = exact and channels == 1 and outputs == op.groups > 1 and dims.at_most(kernel[-1], _MOST_DEPTHWISE_TAPS)
    if depthwise and not (small and _crowds_the_cache(x, kernel)):
        return b.emit(Depthwise(op, is_finite(w)), b.cast(x, F32), b.cast(w, F32))
    if small:
        return b.emit(SmallGroups(op), b.cast(x, F32), b.cast(w, F32))
    f = factors(b, x, w, MANY_ROWS, site.settings)
    if f.zero is not None and (f.zero.size != 1 if op.pads else dims.product(f.zero.shape[1 - x.rank :]) != 1):
        f = Factors(Operands(I16, I8), x, w)
    fill = b.cast(b.reshape(f.zero, ()), f.x.dtype) if f.zero is not None and op.pads else None
    if op.groups == 1 and Tile.for_matrices(site.settings.target, f.operands):
        # Matrix registers load rows that are equally far apart, so each window is copied out.
        n, depth = len(kernel), dims.product(w.shape[:-1])
        x = unfolded(b, op, f.x, kernel, fill or 0)
        x = b.transpose(x, (0, *range(1, 2 * n, 2), *range(2, 2 * n + 1, 2), 2 * n + 1))
        y = _matmul(b, replace(f, x=b.reshape(x, (*x.shape[: n + 1], depth)), w=b.reshape(w, (depth, outputs))), site)
    else:
        y = _packed_conv(b, op, f, fill, site)
    return _centred(b, y, f, tuple(range(w.rank - 1)))


def _crowds_the_cache(x: Value, kernel: Sequence[Dim]) -> bool:
    """Whether the pixels under a large window share so few cache sets that a copy of them pays."""
    tall = all(
        dims.typical(length) >= 2 * dims.typical(size) for length, size in zip(x.shape[1:], kernel, strict=False)
    )
    taps = dims.typical(dims.product(kernel))
    return tall and (taps > 64 or (taps >= 25 and x.shape[-1] % 128 == 0))


def is_finite(w: Value) -> bool:
    return w.data is not None and bool(np.isfinite(w.data).all())


def _has_small_groups(op: Conv, w: Value) -> bool:
    *kernel, channels, outputs = numbers(w.shape)
    small = op.groups > 1 and max(channels, outputs // op.groups) <= SMALL_GROUP and w.size != 0
    return small and Box(op, tuple(kernel), channels).fits()


def _packed_conv(b: Rewriter, op: Conv, f: Factors, fill: Value | None, site: _Site) -> Value:
    x, w, (*kernel, channels, outputs) = f.x, f.w, f.w.shape
    adjacent = op.dilations[-1] == 1
    if op.groups == 1 and kernel[-1] != 1 and dims.at_most(channels, _SHALLOW - 1 if adjacent else _FEW_CHANNELS):
        # The pixels under a row of the kernel pass for the channels of one pixel. They are copied unless adjacent.
        # Those that fill up a last group are the next pixel's, and meet weights that are 0.
        width, merged = op.lengths(x.shape[1:-1], kernel)[-1], kernel[-1] * channels
        extra = dims.round_up(merged, f.operands.group) - merged if adjacent and x.dtype.kind in "iu" else 0
        right, count = op.after[-1] + dims.ceildiv(extra, channels), dims.maximum(width, 0)
        x = b.pad(x, (0, *op.before, 0), (0, *op.after[:-1], right, 0), fill or 0)
        if adjacent:
            x = b.reshape(x, (*x.shape[:-2], x.shape[-2] * channels))
            x = b.emit(Windows(x.rank - 1, count, merged + extra, op.strides[-1] * channels), x)
        else:
            x = b.emit(Windows(x.rank - 2, count, kernel[-1], op.strides[-1], op.dilations[-1]), x)
            x = b.reshape(x, (*x.shape[:-2], merged))
        w = padded(b, b.reshape(w, (*kernel[:-1], 1, merged, outputs)), -2, f.operands.group if extra != 0 else 1)
        op = replace(op.unpadded, strides=(*op.strides[:-1], 1))
        shape = (x.shape[0], *op.lengths(x.shape[1:-1], (*kernel[:-1], 1))[:-1], width, outputs)
        return b.fit(_packed_conv(b, op, replace(f, x=x, w=w), None, site), shape)
    if channels % f.operands.group != 0:
        grouped = padded(b, b.reshape(x, (*x.shape[:-1], op.groups, channels)), -1, f.operands.group)
        x, w = b.reshape(grouped, (*x.shape[:-1], op.groups * grouped.shape[-1])), padded(b, w, -2, f.operands.group)
    if op.is_pointwise(kernel):  # its strides are a view's, which is all that it reads
        for axis, (length, stride) in enumerate(zip(op.lengths(x.shape[1:-1], kernel), op.strides, strict=True), 1):
            x = b.slice(x, axis, 0, length, stride) if stride > 1 else x
        op = replace(op, strides=(1,) * len(kernel))
    columns = outputs // op.groups
    tile = site.tile(columns, f.operands)
    by_group = b.move_axis(b.reshape(w, (dims.product(w.shape[:-1]), op.groups, columns)), 1, 0)
    skips = not fill and live_share(op, x.shape[1:-1], w.shape[:-2]) < _WORTH_SKIPPING and is_finite(w)
    panels = packed_weights(b, by_group, tile)
    return b.emit(PackedConv(tile, columns, op, numbers(kernel), skips), x, panels, *[fill] if fill else [])


def _as_a_sum(b: Rewriter, op: Conv, x: Value, w: Value) -> Value:
    """Any convolution, as a sum over windows."""
    *kernel, channels, outputs = w.shape
    n, lengths = len(kernel), op.lengths(x.shape[1:-1], kernel)
    x, w = (b.cast(v, {I16: I32, F16: F32, BF16: F32}.get(v.dtype, v.dtype)) for v in (x, w))
    x = unfolded(b, op, x, kernel)
    x = b.reshape(x, (*x.shape[:-1], op.groups, channels, 1))
    w = b.reshape(w, (*kernel, channels, op.groups, outputs // op.groups))
    w = b.unsqueeze(b.move_axis(w, -2, -3), *range(0, 2 * n, 2))
    y = b.reduce("add", b.mul(x, w), [*range(2, 2 * n + 1, 2), -2])
    return b.reshape(y, (x.shape[0], *lengths, outputs))
