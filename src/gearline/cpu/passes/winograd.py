"""Uses Winograd's method for the 3 x 3 convolutions that it makes faster, and whose weights allow it."""

from __future__ import annotations

import math

import numpy as np

from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.winograd import Patches
from gearline.cpu.ops.packed import live_share
from gearline.cpu.ops.panels import pack, padded
from gearline.cpu.ops.winograd import WinogradInput, WinogradProduct, WinogradWeights, suitable, transformed_weights
from gearline.cpu.passes.denormals import has_denormals
from gearline.cpu.passes.factors import as_bfloat16
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value, constant
from gearline.graph.dtypes import F32
from gearline.ops.differentiate import BACKWARD
from gearline.ops.movement import numbers
from gearline.ops.products import Conv
from gearline.passes.rewrite import Rewriter, Settings, rewrite

# Times are in multiply-adds.
_READING_A_WEIGHT = 1.6  # for each lane. It comes from memory, which overlaps with the arithmetic.
_TRANSFORMING_A_POINT = 30
_SAFE_GAIN = 0.85  # the direct method (size 1) is more exact, so it gets the benefit of the doubt

# The input transform is a task of its own where threads must share patches, or where a block of them exceeds the cache.
_MANY_PATCHES = 128
_MOST_CHANNELS = 256

# In training, transformed weights that are many times the images' size gain little, and raise the peak of memory.
_MOST_WEIGHTS, _SMALL_WEIGHTS = 4, 1 << 22


def winograd(graph: Graph, settings: Settings) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if not _applies(node, settings) or (w := node.inputs[1].data) is None:
            return None
        if "flush_denormals" in settings.disabled and has_denormals(w):
            return None
        if (cut := _fastest(node, settings, (1, 2, 4))).size == 1:
            return None
        taps = np.moveaxis(w.reshape(cut.planes, 3, 3, *w.shape[-2:]), 0, 2)
        taps = np.ascontiguousarray(taps).reshape(3, 3, -1, w.shape[-1])  # sums are slow with the taps last
        if not suitable(taps, tile := Tile.choose(settings.target, w.shape[-1])):
            return None
        return _product(b, node, cut, tile, pack(b, constant(transformed_weights(taps, cut)), tile))

    rewrite(graph, rule)


def winograd_in_training(graph: Graph, settings: Settings) -> None:
    """For weights that change, and so are transformed in each step.

    The forward pass takes only F(2 x 2), which is about as exact as the direct method. Its errors can switch a Relu,
    and so move a gradient far more than those of the backward pass do.
    """

    def rule(b: Rewriter, node: Node) -> Value | None:
        if not _applies(node, settings) or (w := node.inputs[1]).data is not None or w.rank != 4:
            return None
        backward = any(name.endswith(BACKWARD) for name in node.origin)
        if (cut := _fastest(node, settings, (1, 2, 4) if backward else (1, 2))).size == 1:
            return None
        images = dims.typical(node.inputs[0].size + node.output.size)
        if dims.typical(cut.matrices * w.size // 9) > max(_MOST_WEIGHTS * images, _SMALL_WEIGHTS):
            return None
        tile = Tile.choose(settings.target, w.shape[-1])
        return _product(b, node, cut, tile, b.emit(WinogradWeights(cut, tile.panel), padded(b, w, -1, tile.panel)))

    rewrite(graph, rule)


def _applies(node: Node, settings: Settings) -> bool:
    if not isinstance(op := node.op, Conv) or max(*op.strides, *op.dilations[:-2], op.groups) != 1:
        return False
    x, w = node.inputs
    plain = w.dtype == F32 and w.rank <= 5 and w.shape[-4:-2] == (3, 3) and dims.is_static(*w.shape) and w.size != 0
    return plain and not as_bfloat16(x, settings)


def _patches(y: Value, cut: Patches) -> int:
    return dims.typical(dims.product(y.shape[:-1] if cut.size == 1 else (*y.shape[:-3], *cut.counts)))


def _fastest(node: Node, settings: Settings, sizes: tuple[int, ...]) -> Patches:
    op, (x, w), y = node.op, node.inputs, node.output
    assert isinstance(op, Conv)
    *depth, _, _, channels, outputs = numbers(w.shape)
    planes, live = math.prod(depth), live_share(op, x.shape[1:-1], w.shape[:-2])
    tile, reading = Tile.choose(settings.target, outputs), _READING_A_WEIGHT * settings.target.lanes
    writing = 0 if w.data is not None else reading

    def cut(size: int) -> Patches:
        return Patches(size, op.before, y.shape[1:-1], op.dilations[-2:], planes)

    def time(size: int) -> float:
        patches = _patches(y, cut(size))
        transforms = 0 if size == 1 else patches * (channels + outputs) * _TRANSFORMING_A_POINT
        work = (max(patches, reading) + writing) * planes * channels * dims.static(dims.round_up(outputs, tile.panel))
        return float(9 * work * live * _SAFE_GAIN if size == 1 else cut(size).rows * (work + transforms))

    return cut(settings.choices.pick("winograd", node, sorted(sizes, key=time)))


def _product(b: Rewriter, node: Node, cut: Patches, tile: Tile, weights: Value) -> Value:
    x, (channels, outputs) = node.inputs[0], numbers(node.inputs[1].shape[-2:])
    few, deep = _patches(node.output, cut) < _MANY_PATCHES, channels > _MOST_CHANNELS
    points = []
    if x.rank == 4 and outputs > tile.panel and (few or deep):
        batch = x.shape[0]  # a run with a larger one may have many patches, and then shares none
        count = batch if deep else dims.select(batch * dims.product(cut.counts) - _MANY_PATCHES, 0, batch)
        points.append(b.emit(WinogradInput(**vars(cut)), b.slice(x, 0, 0, count)))
    return b.emit(WinogradProduct(**vars(cut), tile=tile, columns=outputs), x, weights, *points)
