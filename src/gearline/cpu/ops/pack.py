"""Packing as a kernel of its own, for operands that are not constant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.casting import astype
from gearline.codegen.builder import Builder
from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.operands import BF16_PAIRS
from gearline.cpu.kernels.pack import pack_columns, pack_rows
from gearline.cpu.ops.packed import KernelForm
from gearline.cpu.ops.panels import pack
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dtypes import BF16, F32, Array, DType
from gearline.ops.block_transpose import BlockTranspose, is_transposed_view
from gearline.ops.build import GraphBuilder
from gearline.passes.rewrite import operands


@dataclass(frozen=True)
class Pack(KernelForm):
    """Packs as `panels.pack` does, in float32 or pairs of bfloat16. Only pairs may come from a `transposed` input."""

    takes_epilogue = False

    width: int
    dtype: DType
    transposed: bool = False

    def infer(self, x: Value) -> Sequence[Type]:
        depth, columns = x.shape[:-3:-1] if self.transposed else x.shape[-2:]
        group = F32.itemsize // self.dtype.itemsize
        return [Type(self.dtype, (*x.shape[:-2], dims.ceildiv(columns, self.width), depth // group, self.width, group))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        x, group = astype(x.swapaxes(-1, -2) if self.transposed else x, self.dtype), F32.itemsize // self.dtype.itemsize
        x = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % self.width)])
        x = x.reshape(*x.shape[:-2], x.shape[-2] // group, group, x.shape[-1] // self.width, self.width)
        return [np.moveaxis(x, (-2, -3), (-4, -1))]

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        (pack_columns if self.transposed else pack_rows)(k, inputs[0], outputs[0])


def packed_weights(b: GraphBuilder, w: Value, tile: Tile) -> Value:
    """`panels.pack`, unless that would copy pairs of bfloat16 one at a time in each run."""
    if w.data is not None or tile.operands != BF16_PAIRS:
        return pack(b, w, tile)
    w = next((x for x in operands(w, "cast") if x.dtype == F32), w)  # packing rounds
    if swapped := w.made_by(BlockTranspose):
        return b.emit(Pack(tile.panel, BF16, transposed=True), swapped[1][0])
    transposed = is_transposed_view(w)
    return b.emit(Pack(tile.panel, BF16, transposed), b.move_axis(w, -1, -2) if transposed else w)
