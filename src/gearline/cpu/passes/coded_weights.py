"""Products and look-ups whose weights stay in blocks of 4- or 8-bit codes until they reach the registers."""

from __future__ import annotations

from dataclasses import replace

from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.operands import Operands
from gearline.cpu.kernels.rounded_gemm import TILE_ROWS, piece_length
from gearline.cpu.ops.coded import LookUp, RoundedMatMul, RoundRows, blocks_of
from gearline.cpu.ops.packed import PackedMatMul
from gearline.cpu.ops.panels import narrowest_blocks, pack_blocks, padded
from gearline.graph.core import Graph, Node, Value, constant
from gearline.graph.dtypes import F32
from gearline.ops.products import MatMul
from gearline.passes.precision import Layer
from gearline.passes.quantised_products import find_quantised_products
from gearline.passes.rewrite import Rewriter, Settings
from gearline.passes.rounding import Coded


def quantised_products(graph: Graph, settings: Settings) -> None:
    precision = settings.precision

    def product(b: Rewriter, node: Node, x: Value, w: Coded) -> Value:
        if precision.probe and precision.rounds_rows:
            precision.probe.nested.append(Layer(node.origin, node.inputs[1].shape))
        allowed = precision.rounds_rows or node.op == MatMul(may_round=True)
        return coded_product(b, x, w, settings, round_rows=allowed and precision.kept.isdisjoint(node.origin))

    find_quantised_products(graph, product)


def _tile(w: Coded, settings: Settings) -> Tile:
    blocks = narrowest_blocks(w.codes, w.zeros, w.scales)
    return Tile.choose(settings.target, w.codes.shape[-1], Operands(F32, blocks))


def _packed(w: Coded, tile: Tile) -> Value:
    return constant(pack_blocks(w.codes, w.zeros, w.scales, tile))


def coded_product(b: Rewriter, x: Value, w: Coded, settings: Settings, *, round_rows: bool) -> Value:
    (count, length, columns), tile, rows = w.codes.shape, _tile(w, settings), b.cast(x, F32)
    rows = padded(b, rows if w.factors is None else b.mul(rows, constant(w.factors)), -1, length)
    if round_rows:
        op = RoundedMatMul(replace(tile, rows=TILE_ROWS), count * length, columns)
        y = b.emit(op, b.emit(RoundRows(piece_length(blocks_of(tile))), rows), _packed(w, tile))
    else:
        y = b.emit(PackedMatMul(tile, columns), rows, _packed(w, tile))
    return b.cast(y, x.dtype)


def coded_look_up(b: Rewriter, w: Coded, indices: Value, width: int, settings: Settings, *, shared: bool) -> Value:
    """Gathers columns of `w`. If `shared`, it is packed as for a product, and a file stores equal constants once."""
    tile = _tile(w, settings) if shared else replace(_tile(w, settings), vectors=1, lanes=1)
    rows = b.emit(LookUp(tile, w.codes.shape[-1], width), _packed(w, tile), indices)
    return rows if w.factors is None else b.mul(rows, constant(w.factors))
