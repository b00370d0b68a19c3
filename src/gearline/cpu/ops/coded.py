"""Operators on weights that are packed in blocks of codes: products with rounded rows, and look-ups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Source
from gearline.codegen.values import Val
from gearline.cpu.kernels.codes import code, header
from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.operands import Blocks
from gearline.cpu.kernels.rounded_gemm import piece_length, piece_words, round_rows, rounded_gemm
from gearline.cpu.ops.packed import KernelForm
from gearline.cpu.ops.panels import unpacked
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I8, I32, Array
from gearline.ops.base import Access, Indexed
from gearline.ops.gather import Gather, checked_position
from gearline.ops.products import MatMul
from gearline.ops.quantise import SMALLEST_SCALE


def blocks_of(tile: Tile) -> Blocks:
    assert isinstance(tile.operands.weights, Blocks)
    return tile.operands.weights


@dataclass(frozen=True)
class RoundRows(KernelForm):
    """Rounds each piece of `length` elements to int8, with its largest size as 127. `rounded_gemm.py` has the layout.

    A piece that is not finite gets NaN as its scale.
    """

    kind = "quantise"
    takes_epilogue = False

    length: int

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(I32, (*x.shape[:-1], x.shape[-1] // self.length * piece_words(self.length)))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        count = x.shape[-1] // self.length
        pieces = x.reshape(*x.shape[:-1], count, self.length)
        with np.errstate(all="ignore"):
            peak = abs(pieces).max(-1, keepdims=True)
            scale = peak * (1 / 127) + (peak - peak)
            codes = np.rint(pieces * np.where(scale > SMALLEST_SCALE, 127 / peak, 0)).astype(I8, order="C")
        parts = codes, scale, -codes.sum(-1, F32, keepdims=True)
        words = np.concatenate([part.view(I32) for part in parts], -1)
        return [words.reshape(*x.shape[:-1], count * piece_words(self.length))]

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        round_rows(k, inputs[0], outputs[0], self.length)


@dataclass(frozen=True)
class RoundedMatMul(KernelForm):
    """Multiplies the result of `RoundRows` by packed blocks."""

    kind = "matmul"

    tile: Tile
    depth: int
    columns: int

    def access(self, position: int) -> Access:
        return Access.DENSE

    def infer(self, x: Value, w: Value) -> Sequence[Type]:
        return [Type(F32, (*x.shape[:-1], self.columns))]

    def evaluate(self, x: Array, w: Array) -> Sequence[Array]:
        length = piece_length(blocks_of(self.tile))
        pieces = np.ascontiguousarray(x).reshape(*x.shape[:-1], self.depth // length, piece_words(length))
        rows = pieces[..., :-2].view(I8) * pieces[..., -2:-1].view(F32)
        return MatMul().evaluate(rows.reshape(*x.shape[:-1], self.depth), unpacked(w, self.tile, self.columns))

    def flops(self, x: Value, w: Value) -> Dim:
        return 2 * dims.product(x.shape[:-1]) * self.depth * self.columns

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        rounded_gemm(k, self.tile, inputs[0], inputs[1], self.depth, outputs[0])


@dataclass(frozen=True)
class LookUp(Indexed):
    """Gathers rows of a table whose transpose is packed in blocks. So a product can read the same panels."""

    tile: Tile
    rows: int
    width: int

    def infer(self, w: Value, indices: Value) -> Sequence[Type]:
        return [Type(F32, (*indices.shape, self.width))]

    def evaluate(self, w: Array, indices: Array) -> Sequence[Array]:
        return Gather(0).evaluate(unpacked(w, self.tile, self.rows)[: self.width].T, indices)

    @property
    def cost(self) -> int:
        return 40

    def element(self, k: Builder, result: Type, index: Index, w: Source, indices: Source) -> Val:
        blocks, panel = blocks_of(self.tile), self.tile.panel
        row = checked_position(k, indices, index[:-1], 0, self.rows)
        block, step = index[-1] // blocks.length, index[-1] % blocks.length

        def word(number: Dim) -> Val:
            return w.load((row // panel, number, row % panel, 0))

        zero, scale = header(k, blocks, block, word(blocks.header(block)), word(blocks.header(block) + 1))
        return (code(k, blocks, word(blocks.codes(block) + step // blocks.codes_in_word), step) - zero) * scale
