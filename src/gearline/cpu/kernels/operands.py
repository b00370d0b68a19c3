"""The operand types of a gemm, and how a panel (a strip of packed weights, a few vectors wide) holds them.

A *step* is what one instruction adds to a sum: the 32 bits of a row that hold one float32, or a *group* of narrower
neighbours along the depth, or else one float64. A *long* step has 64 bits of int8, for Arm's matrix instruction. A
panel has a vector of weights for each step, and each vector of its columns.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gearline.graph.dims import Dim
from gearline.graph.dtypes import BF16, F32, I32, I64, DType, is_float, working

# A header of 16 bits has the zero, in quarters, in its low 6. The other 10 are bits 19 to 28 of the scale's float32,
# whose bit 29 is set. So the scale has 5 significant bits, and lies between 2**-63 and 2.
ZERO_MASK, ZERO_UNIT = 0x3F, 0.25
SCALE_MASK, SCALE_SHIFT, SCALE_BASE = 0xFFC0, 13, 1 << 29


@dataclass(frozen=True)
class Blocks:
    """Weights as unsigned codes, which stand for `(code - zero) * scale`. `length` steps share a zero and a scale.

    Those two are the block's *header*: two float32, the low and the high bfloat16 of one word, or half a word. In a
    panel, a header comes before the codes of its block, or of the two blocks that share its word. Codes are in words
    of 32 bits. With 4 bits, the low halves of a word's bytes hold four steps, and the high halves the next four.
    """

    bits: int
    length: int
    header_bits: int

    @property
    def codes_in_word(self) -> int:
        return 32 // self.bits

    @property
    def together(self) -> int:
        """The number of blocks whose headers share a word."""
        return max(32 // self.header_bits, 1)

    def header(self, block: Dim) -> Dim:
        """The word at which a block's header lies."""
        return block // self.together * (self.together * (self.header_bits + self.length * self.bits) // 32)

    def codes(self, block: Dim) -> Dim:
        """The word at which a block's codes begin."""
        first = self.header(block) + self.together * self.header_bits // 32
        return first + block % self.together * (self.length // self.codes_in_word)

    def shift(self, step: Dim) -> Dim:
        """The lowest bit of a step's code in its word."""
        return step % 4 * 8 + step % self.codes_in_word // 4 * 4

    def __str__(self) -> str:
        return f"{self.bits}bit{self.length}_{self.header_bits}"


@dataclass(frozen=True)
class Operands:
    """The types of a gemm's rows and weights. Weights that are narrower than the rows are widened in registers."""

    rows: DType = F32
    weights: DType | Blocks = F32
    long_steps: bool = False

    @property
    def group(self) -> int:
        return max((8 if self.long_steps else 4) // self.rows.itemsize, 1)

    @property
    def sums(self) -> DType:
        return working(self.rows) if is_float(self.rows) else I32

    @property
    def step(self) -> DType:
        """The type in which a row is read."""
        return self.rows if self.group == 1 else I64 if self.long_steps else I32

    @property
    def word(self) -> DType:
        """The type in which a panel is read."""
        if isinstance(self.weights, Blocks):
            return I32
        return self.weights if self.group == 1 else np.dtype(f"i{self.group * self.weights.itemsize}")

    def words(self, steps: Dim) -> Dim:
        """The `word`s that this many steps take in a panel, for each column."""
        return self.weights.header(steps // self.weights.length) if isinstance(self.weights, Blocks) else steps

    @property
    def widened(self) -> Operands:
        narrow = isinstance(self.weights, Blocks) or self.weights.itemsize < self.rows.itemsize
        return Operands(self.rows, self.rows) if narrow else self

    def __str__(self) -> str:
        return f"{self.rows.name}_{self.weights}{'_long' * self.long_steps}"


FLOATS = Operands()
BF16_PAIRS = Operands(BF16, BF16)
