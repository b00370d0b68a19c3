"""Uses Winograd's method for the 3 x 3 convolutions that it makes faster, and whose weights allow it."""

from __future__ import annotations

import math

import numpy as np

from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.winograd import Patches
from gearline.cpu.ops.packed import live_share
from gearline.cpu.ops.panels import pack
from gearline.cpu.ops.winograd import WinogradInput, WinogradProduct, suitable, transformed_weights
from gearline.cpu.passes.denormals import has_denormals
from gearline.cpu.passes.factors import as_bfloat16
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value, constant
from gearline.graph.dtypes import F32
from gearline.ops.products import Conv
from gearline.passes.rewrite import Rewriter, Settings, rewrite

# Times are in multiply-adds.
_READING_A_WEIGHT = 1.6  # for each lane. It comes from memory, which overlaps with the arithmetic.
_TRANSFORMING_A_POINT = 30
_SAFE_GAIN = 0.85  # the direct method (size 1) is more exact, so it gets the benefit of the doubt

# The input transform is a task of its own where threads must share patches, or where a block of them exceeds the cache.
_MANY_PATCHES = 128
_MOST_CHANNELS = 256


def winograd(graph: Graph, settings: Settings) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(op := node.op, Conv) or max(*op.strides, *op.dilations[:-2], op.groups) != 1:
            return None
        (x, w), y = node.inputs, node.output
        if w.data is None or w.dtype != F32 or w.rank > 5 or w.shape[-4:-2] != (3, 3) or not w.data.size:
            return None
        if as_bfloat16(x, settings) or ("flush_denormals" in settings.disabled and has_denormals(w.data)):
            return None
        (channels, outputs), planes = w.data.shape[-2:], math.prod(w.data.shape[:-4])
        tile, reading = Tile.choose(settings.target, outputs), _READING_A_WEIGHT * settings.target.lanes

        live = live_share(op, x.shape[1:-1], w.shape[:-2])

        def cut(size: int) -> Patches:
            return Patches(size, op.before, y.shape[1:-1], op.dilations[-2:], planes)

        def patches(size: int) -> int:
            return dims.typical(dims.product(y.shape[:-1] if size == 1 else (*y.shape[:-3], *cut(size).counts)))

        def time(size: int) -> float:
            transforms = 0 if size == 1 else patches(size) * (channels + outputs) * _TRANSFORMING_A_POINT
            work = max(patches(size), reading) * planes * channels * dims.static(dims.round_up(outputs, tile.panel))
            return float(9 * work * live * _SAFE_GAIN if size == 1 else cut(size).rows * (work + transforms))

        size = settings.choices.pick("winograd", node, sorted((1, 2, 4), key=time))
        if size == 1:
            return None
        taps = np.moveaxis(w.data.reshape(planes, 3, 3, channels, outputs), 0, 2)
        taps = np.ascontiguousarray(taps).reshape(3, 3, -1, outputs)  # files have the taps last, where sums are slow
        if not suitable(taps, tile):
            return None
        weights, fields = pack(b, constant(transformed_weights(taps, cut(size))), tile), vars(cut(size))
        shares = x.rank == 4 and outputs > tile.panel and (patches(size) < _MANY_PATCHES or channels > _MOST_CHANNELS)
        points = [b.emit(WinogradInput(**fields), x)] if shares else []
        return b.emit(WinogradProduct(**fields, tile=tile, columns=outputs), x, weights, *points)

    rewrite(graph, rule)
