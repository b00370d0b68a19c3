"""Transposes matrices in memory, a square of vectors at a time."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Stored
from gearline.graph import dims
from gearline.ops.block_transpose import BlockTranspose

_BLOCK = 128  # rows and columns: whole cache lines of both tensors, and few enough of them to stay in the cache


def block_transpose(op: BlockTranspose, k: Builder, inputs: Sequence[Stored], outputs: Sequence[Sink]) -> None:
    (x,), (y,), lanes = inputs, outputs, k.target.lanes
    *batch, rows, columns = x.shape
    cost = 6 * dims.minimum(rows, _BLOCK) * dims.minimum(columns, _BLOCK) // lanes
    for *outer, down, across in k.grid((*batch, dims.ceildiv(rows, _BLOCK), dims.ceildiv(columns, _BLOCK)), cost):
        top, left = down * _BLOCK, across * _BLOCK
        height, width = dims.minimum(rows - top, _BLOCK), dims.minimum(columns - left, _BLOCK)
        bottom, right = top + height // lanes * lanes, left + width // lanes * lanes  # of the whole squares
        if dims.typical(columns) > dims.typical(rows):  # along the long rows, whose lines evict each other soonest
            corners = ((i, j) for i in k.loop(top, bottom, lanes) for j in k.loop(left, right, lanes))
        else:
            corners = ((i, j) for j in k.loop(left, right, lanes) for i in k.loop(top, bottom, lanes))
        for row, column in corners:
            square = k.transpose([x.load((*outer, row + i, column + k.lane)) for i in range(lanes)])
            for i, vector in enumerate(square):
                y.store((*outer, column + i, row + k.lane), vector)
        for _ in k.where(k.less(bottom + right, top + height + left + width)):
            for column in k.loop(left, left + width):
                for row in k.vectors(dims.select(column - right, top, bottom), top + height):
                    y.store((*outer, column, row), x.load((*outer, row, column)))
