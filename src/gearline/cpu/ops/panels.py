"""Weight packing: reorders weights into panels, `[..., panels, words, tile.panel, group]`, padded with zeros."""

from __future__ import annotations

import numpy as np

from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.operands import SCALE_BASE, SCALE_MASK, SCALE_SHIFT, ZERO_MASK, ZERO_UNIT, Blocks
from gearline.graph import dims
from gearline.graph.core import Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I32, U32, Array
from gearline.ops.block_transpose import BlockTranspose
from gearline.ops.build import GraphBuilder


def padded(b: GraphBuilder, x: Value, axis: int, multiple: int) -> Value:
    after: list[Dim] = [0] * x.rank
    after[axis] = dims.round_up(x.shape[axis], multiple) - x.shape[axis]
    return b.pad(x, [0] * x.rank, after)


def pack(b: GraphBuilder, w: Value, tile: Tile) -> Value:
    """Packs `[..., depth, columns]`. It is in core operators, so it folds for constants and is else one more task."""
    operands = tile.operands
    assert not isinstance(operands.weights, Blocks)
    w = padded(b, b.cast(w, operands.weights), -1, tile.panel)
    *batch, depth, columns = w.shape
    transposed = w.made_by(BlockTranspose)
    if transposed and operands.group == 1:  # transpose straight into panels: one pass over memory, not two
        rows = b.reshape(transposed[1][0], (*batch, columns // tile.panel, tile.panel, depth))
        return b.unsqueeze(b.emit(BlockTranspose(), rows), -1)
    n, grouped = len(batch), (depth // operands.group, operands.group, columns // tile.panel, tile.panel)
    return b.transpose(b.reshape(w, (*batch, *grouped)), (*range(n), n + 2, n, n + 3, n + 1))


def _headers(zeros: Array, scales: Array, bits: int) -> Array:
    """The words `[groups, words, columns]` of headers of this size, which may be too small to hold them exactly."""
    if bits == 16:
        quarters = np.clip(zeros / ZERO_UNIT, 0, ZERO_MASK).astype(U32)
        halves = scales.view(U32) >> SCALE_SHIFT & SCALE_MASK | quarters
        return np.asarray(halves[::2] | halves[1::2] << 16)
    zero, scale = zeros.view(U32), scales.view(U32)
    return zero >> 16 | scale >> 16 << 16 if bits == 32 else np.concatenate([zero, scale], 1)


def _zeros_and_scales(words: Array, bits: int) -> tuple[Array, Array]:
    """Undoes `_headers`."""
    if bits == 16:
        halves = np.stack([words, words >> 16], 1).reshape(-1, 1, words.shape[-1])
        scales = (halves & SCALE_MASK) << SCALE_SHIFT | SCALE_BASE
        return (halves & ZERO_MASK).astype(F32) * ZERO_UNIT, scales.view(F32)
    zero, scale = (words << 16, words >> 16 << 16) if bits == 32 else (words[:, :1], words[:, 1:])
    return zero.view(F32), scale.view(F32)


def narrowest_blocks(codes: Array, zeros: Array, scales: Array) -> Blocks:
    """The smallest form that holds the arguments of `pack_blocks` exactly."""

    def holds(bits: int) -> bool:
        return all(map(np.array_equal, _zeros_and_scales(_headers(zeros, scales, bits), bits), (zeros, scales)))

    header_bits = next(filter(holds, (32,) if len(codes) % 2 else (16, 32)), 64)
    return Blocks(4 if codes.max(initial=0) < 16 else 8, codes.shape[1], header_bits)


def pack_blocks(codes: Array, zeros: Array, scales: Array, tile: Tile) -> Array:
    """Packs uint8 codes `[blocks, length, columns]` with their float32 zeros and scales `[blocks, 1, columns]`."""
    blocks, columns = tile.operands.weights, codes.shape[-1]
    assert isinstance(blocks, Blocks)
    headers, octets = _headers(zeros, scales, blocks.header_bits), codes.reshape(-1, 4, columns)
    octets = octets if blocks.bits == 8 else octets[::2] | octets[1::2] << 4
    words = np.stack(list(octets.swapaxes(0, 1)), -1).view(U32).reshape(len(headers), -1, columns)
    words = np.pad(np.concatenate([headers, words], 1).reshape(-1, columns), [(0, 0), (0, -columns % tile.panel)])
    return words.reshape(len(words), -1, tile.panel, 1).swapaxes(0, 1).view(I32)


def unpacked(w: Array, tile: Tile, columns: Dim) -> Array:
    """Undoes packing, and gives `[..., depth, columns]`."""
    *batch, panels, words, panel, group = w.shape
    w = np.moveaxis(w, -4, -2).swapaxes(-3, -1)
    w = w.reshape(*batch, words * group, panels * panel)[..., : dims.static(columns)]
    return _decoded(w.view(U32), blocks) if isinstance(blocks := tile.operands.weights, Blocks) else w


def _decoded(words: Array, blocks: Blocks) -> Array:
    columns, first = words.shape[-1], blocks.codes(0)
    words = words.reshape(-1, dims.static(blocks.header(blocks.together)), columns)
    zeros, scales = _zeros_and_scales(words[:, :first], blocks.header_bits)
    shifts = np.array([[blocks.shift(step)] for step in range(blocks.codes_in_word)], U32)
    codes = (words[:, first:, None] >> shifts & (1 << blocks.bits) - 1).reshape(-1, blocks.length, columns)
    return np.asarray((codes.astype(F32) - zeros) * scales).reshape(-1, columns)
