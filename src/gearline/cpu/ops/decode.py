"""Makes a matrix of floats from its blocks of codes, in each run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Source
from gearline.codegen.values import Val
from gearline.cpu.kernels.codes import code, header
from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.ops.coded import blocks_of
from gearline.cpu.ops.panels import unpacked
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, Array
from gearline.ops.base import Indexed


@dataclass(frozen=True)
class Decode(Indexed):
    """The first `depth` rows of a matrix that is packed in blocks, as one panel that is as wide as the matrix."""

    pure = False  # folding it, or merging two, would keep the floats in memory

    tile: Tile
    depth: int

    def infer(self, w: Value) -> Sequence[Type]:
        return [Type(F32, (self.depth, self.tile.panel))]

    def evaluate(self, w: Array) -> Sequence[Array]:
        return [unpacked(w, self.tile, self.tile.panel)[: self.depth]]

    @property
    def cost(self) -> int:
        return 12

    def element(self, k: Builder, result: Type, index: Index, w: Source) -> Val:
        blocks, (row, column) = blocks_of(self.tile), index
        block, step = row // blocks.length, row % blocks.length

        def word(number: Dim) -> Val:
            return w.load((0, number, column, 0))

        zero, scale = header(k, blocks, block, word(blocks.header(block)), word(blocks.header(block) + 1))
        return (code(k, blocks, word(blocks.codes(block) + step // blocks.codes_in_word), step) - zero) * scale
