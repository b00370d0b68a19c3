"""Uses Winograd's method for the 3 x 3 convolutions that it makes faster, and whose weights allow it."""

from __future__ import annotations

from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.winograd import Patches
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


def winograd(graph: Graph, settings: Settings) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(op := node.op, Conv) or (op.strides, op.dilations, op.groups) != ((1, 1), (1, 1), 1):
            return None
        (x, w), y = node.inputs, node.output
        if w.data is None or w.dtype != F32 or w.shape[:2] != (3, 3):
            return None
        if as_bfloat16(x, settings) or ("flush_denormals" in settings.disabled and has_denormals(w.data)):
            return None
        (channels, outputs), reading = w.data.shape[2:], _READING_A_WEIGHT * settings.target.lanes
        image, tile = y.shape[1:3], Tile.choose(settings.target, outputs)

        def time(size: int) -> float:
            patches = dims.typical(y.shape[0] * dims.ceildiv(y.shape[1], size) * dims.ceildiv(y.shape[2], size))
            transforms = 0 if size == 1 else patches * (channels + outputs) * _TRANSFORMING_A_POINT
            products = 9 if size == 1 else Patches(size, op.before, image).rows
            work = products * (max(patches, reading) * channels * outputs + transforms)
            return float(work * (_SAFE_GAIN if size == 1 else 1))

        size = settings.choices.pick("winograd", node, sorted((1, 2, 4), key=time))
        if size == 1 or not suitable(w.data, tile):
            return None
        points = b.emit(WinogradInput(size, op.before, image), x)
        weights = pack(b, constant(transformed_weights(w.data, Patches(size, op.before, image))), tile)
        return b.emit(WinogradProduct(size, op.before, image, tile, outputs), points, weights, x)

    rewrite(graph, rule)
