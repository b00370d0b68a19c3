"""Products whose weights stay in blocks of 4- or 8-bit codes until they reach the registers."""

from __future__ import annotations

import numpy as np

from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.operands import Blocks, Operands
from gearline.cpu.ops.packed import PackedMatMul
from gearline.cpu.ops.panels import pack_blocks, padded
from gearline.graph.core import Graph, Value, constant
from gearline.graph.dtypes import BF16, F32, U8, Array
from gearline.passes.quantised_products import BLOCK_LENGTHS, Coded, find_quantised_products, in_blocks
from gearline.passes.rewrite import Rewriter, Settings

_SHORTEST = 32  # of our own blocks. int4 needs them this short.


def quantised_products(graph: Graph, settings: Settings) -> None:
    find_quantised_products(graph, lambda b, x, w: coded_product(b, x, w, settings))


def rounded_to_blocks(w: Array, bits: int) -> Coded:
    """Quantises a matrix in blocks. Each block's levels span its least and greatest weight, and include 0."""
    lengths = [n for n in BLOCK_LENGTHS if bits == 8 and n >= _SHORTEST and len(w) % n == 0]
    blocks, top = in_blocks(w, max(lengths, default=_SHORTEST)), (1 << bits) - 1
    low, high = blocks.min(1, keepdims=True, initial=0), blocks.max(1, keepdims=True, initial=0)
    # Rounded up to bfloat16, so that the levels still reach both ends.
    scales = ((high / top - low / top).view(np.uint32) + 0xFFFF & 0xFFFF0000).view(F32)
    inverse = 1 / np.maximum(scales, np.finfo(F32).tiny)
    zeros = np.rint(-low * inverse)
    return Coded(np.clip(np.rint(blocks * inverse) + zeros, 0, top).astype(U8), zeros, scales)


def coded_product(b: Rewriter, x: Value, w: Coded, settings: Settings) -> Value:
    _, length, columns = w.codes.shape
    wide = not all(np.array_equal(part.astype(BF16).astype(F32), part) for part in (w.zeros, w.scales))
    blocks = Blocks(4 if w.codes.max(initial=0) < 16 else 8, length, wide)
    tile = Tile.choose(settings.target, columns, Operands(F32, blocks))
    packed = constant(pack_blocks(w.codes, w.zeros, w.scales, tile))
    return b.cast(b.emit(PackedMatMul(tile, columns), padded(b, b.cast(x, F32), -1, length), packed), x.dtype)
