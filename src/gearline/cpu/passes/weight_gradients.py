"""Chooses the kernels for the gradients of weights. This pass cannot be turned off."""

from __future__ import annotations

from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.operands import BF16_PAIRS, FLOATS
from gearline.cpu.kernels.outer_products import Bands
from gearline.cpu.ops.outer_products import OuterProducts
from gearline.cpu.ops.pack import Pack
from gearline.cpu.ops.panels import padded
from gearline.cpu.passes.mixed_precision import narrowed, rounds_products
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import F32
from gearline.ops import convolutions
from gearline.ops.block_transpose import BlockTranspose
from gearline.ops.movement import numbers
from gearline.ops.products import Conv, KernelGradient, MatMul
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_DENSE = KernelGradient(Conv((), (), (), ()), ())  # a matrix product is a convolution of images without axes
_WIDTH, _WHOLE_TILES = 64, 48  # of the left operand's panels. Tiles of all heights fill the second
_CHUNKS = 32  # a result that has fewer is summed in parts
_SHORTEST_PART = 256  # steps


def weight_gradients(graph: Graph, settings: Settings) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if isinstance(op := node.op, KernelGradient):
            x, dy = node.inputs
            if op.conv.groups == 1 and _suits(node.output, x, dy):
                return _outer_products(b, op, x, dy, settings)
            return convolutions.weight_gradient(b, op.conv, x, dy, node.output.shape)
        if isinstance(op, MatMul) and node.output.rank == 2 and (swapped := node.inputs[0].made_by(BlockTranspose)):
            x, dy = swapped[1][0], node.inputs[1]
            return _outer_products(b, _DENSE, x, dy, settings) if _suits(node.output, x, dy) else None
        return None

    rewrite(graph, rule)


def _suits(result: Value, x: Value, dy: Value) -> bool:
    return x.dtype == dy.dtype == F32 and dims.is_static(*result.shape) and result.size != 0


def _outer_products(b: Rewriter, op: KernelGradient, x: Value, dy: Value, settings: Settings) -> Value:
    channels, outputs, conv = dims.static(x.shape[-1]), dy.shape[-1], op.conv
    operands = BF16_PAIRS if rounds_products(settings) else FLOATS
    tile = Tile.choose(settings.target, outputs, operands)
    width = min(channels, _WIDTH if channels % _WHOLE_TILES else _WHOLE_TILES)
    bands = Bands(conv.unpadded, numbers(op.kernel), channels, width)

    def packed(images: Value, panel: int) -> Value:
        images = padded(b, images, 0, operands.group)
        batch, *image, columns = images.shape
        pairs = b.reshape(images, (batch // operands.group, operands.group, *image, columns))
        rows = b.reshape(b.move_axis(pairs, 1, -2), (dims.product((batch, *image)), columns))
        return b.emit(Pack(panel, operands.rows), rows)

    x, dy = (narrowed(b, each) if operands == BF16_PAIRS else each for each in (x, dy))
    x = b.pad(x, (0, *conv.before, 0), (0, *conv.after, 0))
    left, right = packed(x, width), packed(dy, tile.panel)
    wanted = _CHUNKS // dims.product(bands.blocks(right.shape[0]))
    parts = dims.maximum(dims.minimum(wanted, right.shape[1] // _SHORTEST_PART), 1)
    sums = b.slice(b.emit(OuterProducts(tile, bands, x.shape[1:-1], parts), left, right), -1, 0, outputs)
    total = b.squeeze(sums, 0) if parts == 1 else b.reduce("add", sums, [0], keep=False)
    return total if bands.merged else b.move_axis(total, 0, -2)
