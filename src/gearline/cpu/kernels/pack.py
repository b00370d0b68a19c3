"""Packs matrices that change in each run into panels, and rounds them to pairs of bfloat16 if the panels hold those."""

from __future__ import annotations

from gearline.codegen.builder import Builder
from gearline.codegen.narrow import narrow
from gearline.codegen.tensors import Source, Stored
from gearline.codegen.values import Val
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BF16, I32, U32

_BLOCK = 256  # words of a transposed panel that one chunk takes


def pack_rows(k: Builder, x: Source, y: Stored) -> None:
    """Packs `[..., depth, columns]`, reading a row at a time."""
    (*batch, panels, words, width, group), columns = y.shape, x.shape[-1]
    unroll = dims.static(dims.ceildiv(width, k.target.lanes))

    def bits(value: Val) -> Val:
        return value.view(U32) >> 16 if x.dtype == BF16 else narrow(value, BF16).to(U32)

    for *outer, word in k.grid((*batch, words), 4 * group * dims.ceildiv(columns, k.target.lanes)):

        def copy(number: Dim, count: Dim) -> None:
            out = y.at((*outer, number, word, 0, 0))
            out = out if group == 1 else out.view(U32)
            for c in k.vectors(width, unroll=unroll) if count != width else ():
                out[c] = 0
            for c in k.vectors(count, unroll=unroll):
                parts = [x.load((*outer, word * group + i, number * width + c)) for i in range(dims.static(group))]
                out[c] = parts[0] if group == 1 else bits(parts[0]) | bits(parts[1]) << 16

        for number in k.loop(columns // width):
            copy(number, width)
        for number in k.loop(columns // width, panels):
            copy(number, columns % width)


def pack_columns(k: Builder, x: Source, y: Stored) -> None:
    """Packs `[..., columns, depth]` into pairs. It rounds a block of rows, and then transposes squares of words."""
    (*batch, panels, words, width, _), columns, lanes = y.shape, x.shape[-2], k.target.lanes
    pitch = _BLOCK + lanes
    staged = k.scratch(I32, width * pitch)
    for *outer, number, block in k.grid((*batch, panels, dims.ceildiv(words, _BLOCK)), width * _BLOCK):
        first, height = block * _BLOCK, dims.minimum(columns - number * width, width)
        count = dims.minimum(words // lanes - first // lanes, _BLOCK // lanes) * lanes
        count = count if words % lanes == 0 else dims.minimum(words - first, _BLOCK)
        for r in k.loop(height):
            for d in k.vectors(2 * count):
                (staged + r * pitch).view(BF16)[d] = x.load((*outer, number * width + r, 2 * first + d))
        for r in k.loop(height, width) if columns % width != 0 else ():
            for d in k.vectors(_BLOCK):
                staged[r * pitch + d] = 0
        out = y.at((*outer, number, first, 0, 0)).view(I32)
        for word in k.loop(0, count, lanes):
            for top in k.loop(0, width, lanes):
                square = k.transpose([staged[(top + r) * pitch + word + k.lane] for r in range(lanes)])
                for i, vector in enumerate(square):
                    for _ in [None] if words % lanes == 0 else k.where(k.less(word + i, count)):
                        out[(word + i) * width + top + k.lane] = vector
