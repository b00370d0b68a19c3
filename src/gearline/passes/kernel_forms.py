"""Gives each product and reduction the form in which a kernel computes it. This pass cannot be turned off.

Packing is written in core operators, so it folds away for constant weights and is one more task for others.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BF16, F16, F32, I8, I16, I32, DType
from gearline.ops.movement import Windows, numbers
from gearline.ops.packed import Depthwise, PackedConv, PackedMatMul, Tile
from gearline.ops.products import Conv, MatMul
from gearline.ops.reduce import Reduce
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_MOST_DEPTHWISE_TAPS = 64  # the kernel unrolls them
_SHALLOW = 16  # with fewer channels than this, a tap is too short a loop
_SMALL_WEIGHTS = 1 << 14
_FEW_RESULTS = 8
_LONG_ROW = 128
_MANY_ROWS = 64

_TileFor = Callable[[Dim, Dim], Tile]  # takes the columns and the rows of a product


def kernel_forms(graph: Graph, settings: Settings) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, Reduce):
            return _in_stages(b, node.op, node.inputs[0], node.output)
        if not isinstance(node.op, MatMul | Conv):
            return None
        x, w = (b.cast(x, F32) if x.dtype in (F16, BF16) else x for x in node.inputs)

        def tile_for(columns: Dim, rows: Dim) -> Tile:
            default = Tile.choose(settings.target, columns, _storage(w, settings, rows))
            return settings.choices.pick("tile", node, default.variants(settings.target))

        y = _matmul(b, x, w, tile_for) if isinstance(node.op, MatMul) else _conv(b, node.op, x, w, tile_for)
        return b.cast(y, node.output.dtype)

    rewrite(graph, rule)


def _in_stages(b: Rewriter, op: Reduce, x: Value, y: Value) -> Value | None:
    """A reduction with too few results to share among threads reduces its rows first."""
    *outer, last = [axis for axis in op.axes if x.shape[axis] != 1] or [0]
    if not outer or last != x.rank - 1 or x.dtype in (F16, BF16):
        return None
    if dims.typical(y.size) >= _FEW_RESULTS or dims.typical(x.shape[last]) < _LONG_ROW:
        return None
    return b.reduce(op.function, b.reduce(op.function, x, [last]), outer)


def _padded(b: Rewriter, x: Value, axis: int, multiple: int) -> Value:
    after: list[Dim] = [0] * x.rank
    after[axis] = dims.round_up(x.shape[axis], multiple) - x.shape[axis]
    return b.pad(x, [0] * x.rank, after)


def pack(b: Rewriter, w: Value, tile: Tile) -> Value:
    """`[..., depth, columns]` in panels."""
    w = _padded(b, w, -1, tile.panel)
    *batch, depth, columns = w.shape
    n, panels = len(batch), columns // tile.panel
    if w.dtype == I16:
        pairs = b.reshape(b.cast(w, I8) if tile.weights == I16 else w, (*batch, depth // 2, 2, panels, tile.panel))
        return b.transpose(pairs, (*range(n), n + 2, n, n + 3, n + 1))
    return b.cast(b.move_axis(b.reshape(w, (*batch, depth, panels, tile.panel)), -2, -3), tile.weights)


def _storage(w: Value, settings: Settings, rows: Dim) -> DType:
    """The narrowest type that holds the weights exactly, where there may be too few rows to hide reading them."""
    if w.dtype == I16:
        bytes_do = w.data is not None and w.data.min(initial=0) >= -128 and w.data.max(initial=0) < 128
        return I16 if bytes_do and "narrow_weights" not in settings.disabled else I32
    worthwhile = not dims.at_most(_MANY_ROWS, rows) and dims.at_most(_SMALL_WEIGHTS, w.size)
    if w.data is None or not worthwhile or "narrow_weights" in settings.disabled:
        return F32
    sample = w.data[(0,) * (w.rank - 1)]
    if not any(np.bitwise_or.reduce(data.view(np.uint32), None) & 0xFFFF for data in (sample, w.data)):
        return BF16
    fast = not settings.target.features.isdisjoint({"f16c", "asimd"})
    with np.errstate(over="ignore"):
        return F16 if fast and all(np.array_equal(data.astype(F16), data) for data in (sample, w.data)) else F32


def _matmul(b: Rewriter, x: Value, w: Value, tile_for: _TileFor) -> Value:
    if x.dtype not in (F32, I8, I16):
        return b.reduce("add", b.mul(b.unsqueeze(x, -1), b.unsqueeze(w, -3)), [-2], keep=False)
    if x.dtype == I16:
        x, w = _padded(b, x, -1, 2), _padded(b, w, -2, 2)
    tile = tile_for(w.shape[-1], dims.product(x.shape[:-1]))
    return b.emit(PackedMatMul(tile, w.shape[-1]), x, pack(b, w, tile))


def _conv(b: Rewriter, op: Conv, x: Value, w: Value, tile_for: _TileFor) -> Value:
    *kernel, channels, outputs = w.shape
    if x.dtype not in (F32, I8, I16) or not dims.is_static(*w.shape):
        return _unfolded(b, op, x, w)
    if channels == 1 and outputs == op.groups > 1 and dims.at_most(dims.product(kernel), _MOST_DEPTHWISE_TAPS):
        if x.dtype == F32:
            return b.emit(Depthwise(op), x, w)
        return _unfolded(b, op, x, w)
    if op.groups == 1 and op.dilations[-1] == 1 and kernel[-1] != 1 and dims.at_most(channels, _SHALLOW - 1):
        # The pixels under a row of the kernel lie side by side, so they can pass for the channels of one pixel.
        width, merged = op.lengths(x.shape[1:-1], kernel)[-1], kernel[-1] * channels
        x = b.pad(x, (0, *op.before, 0), (0, *op.after, 0))
        x = b.reshape(x, (*x.shape[:-2], x.shape[-2] * channels))
        x = b.emit(Windows(x.rank - 1, dims.maximum(width, 0), merged, op.strides[-1] * channels), x)
        op = replace(op, strides=(*op.strides[:-1], 1), before=(0,) * len(kernel), after=(0,) * len(kernel))
        shape = (x.shape[0], *op.lengths(x.shape[1:-1], (*kernel[:-1], 1))[:-1], width, outputs)
        return b.fit(_conv(b, op, x, b.reshape(w, (*kernel[:-1], 1, merged, outputs)), tile_for), shape)
    if x.dtype == I16 and channels % 2 != 0:
        grouped = _padded(b, b.reshape(x, (*x.shape[:-1], op.groups, channels)), -1, 2)
        x, w = b.reshape(grouped, (*x.shape[:-1], op.groups * (channels + 1))), _padded(b, w, -2, 2)
    columns = outputs // op.groups
    tile = tile_for(columns, _MANY_ROWS)
    by_group = b.move_axis(b.reshape(w, (dims.product(w.shape[:-1]), op.groups, columns)), 1, 0)
    return b.emit(PackedConv(tile, columns, op, numbers(kernel)), x, pack(b, by_group, tile))


def _unfolded(b: Rewriter, op: Conv, x: Value, w: Value) -> Value:
    """Any convolution, as a sum over windows."""
    *kernel, channels, outputs = w.shape
    n, lengths = len(kernel), op.lengths(x.shape[1:-1], kernel)
    x, w = (b.cast(v, I32) if v.dtype == I16 else v for v in (x, w))
    x = b.pad(x, (0, *op.before, 0), (0, *op.after, 0))
    for i in range(n):
        x = b.emit(Windows(2 * i + 1, lengths[i], kernel[i], op.strides[i], op.dilations[i]), x)
    x = b.reshape(x, (*x.shape[:-1], op.groups, channels, 1))
    w = b.reshape(w, (*kernel, channels, op.groups, outputs // op.groups))
    w = b.unsqueeze(b.move_axis(w, -2, -3), *range(0, 2 * n, 2))
    y = b.reduce("add", b.mul(x, w), [*range(2, 2 * n + 1, 2), -2])
    return b.reshape(y, (x.shape[0], *lengths, outputs))
