"""Weight packing: reorders weights into panels, `[..., panels, words, tile.panel, group]`, padded with zeros."""

from __future__ import annotations

import numpy as np

from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.operands import Blocks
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


def pack_blocks(codes: Array, zeros: Array, scales: Array, tile: Tile) -> Array:
    """Packs uint8 codes `[blocks, length, columns]` with their float32 zeros and scales `[blocks, 1, columns]`."""
    blocks = tile.operands.weights
    assert isinstance(blocks, Blocks)
    count, _, columns = codes.shape
    octets = codes if blocks.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    words = np.ascontiguousarray(octets.reshape(count, -1, 4, columns).swapaxes(2, 3)).view(U32)[..., 0]
    zero, scale = zeros.view(U32), scales.view(U32)
    words = np.concatenate([*([zero, scale] if blocks.wide else [zero >> 16 | scale]), words], 1)
    words = np.pad(words.reshape(-1, columns), [(0, 0), (0, -columns % tile.panel)])
    return words.reshape(len(words), -1, tile.panel, 1).swapaxes(0, 1).view(I32)


def unpacked(w: Array, tile: Tile, columns: Dim) -> Array:
    """Undoes packing, and gives `[..., depth, columns]`."""
    *batch, panels, words, panel, group = w.shape
    w = np.moveaxis(w, -4, -2).swapaxes(-3, -1)
    w = w.reshape(*batch, words * group, panels * panel)[..., : dims.static(columns)]
    return _decoded(w.view(U32), blocks) if isinstance(blocks := tile.operands.weights, Blocks) else w


def _decoded(words: Array, blocks: Blocks) -> Array:
    words = words.reshape(-1, blocks.words, 1, words.shape[-1])
    zero, scale = (words[:, :1], words[:, 1:2]) if blocks.wide else (words[:, :1] << 16, words[:, :1] >> 16 << 16)
    shifts = np.arange(0, 32, blocks.bits, dtype=U32)[:, None]
    codes = words[:, blocks.header :] >> shifts & (1 << blocks.bits) - 1
    return np.asarray((codes.astype(F32) - zero.view(F32)) * scale.view(F32)).reshape(-1, words.shape[-1])
