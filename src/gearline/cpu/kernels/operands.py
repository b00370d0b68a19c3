"""The operand types of a gemm, and how a panel (a strip of packed weights, a few vectors wide) holds them.

A *step* is what one instruction adds to a sum: the 32 bits of a row that hold one float32, or a *group* of narrower
neighbours along the depth, or else one float64. A panel has a vector of weights for each step, and each vector of its
columns.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gearline.graph.dims import Dim
from gearline.graph.dtypes import BF16, F32, I32, DType, is_float, working


@dataclass(frozen=True)
class Blocks:
    """Weights as unsigned codes, which stand for `(code - zero) * scale`. `length` steps share a zero and a scale.

    In a panel, each block starts with those two: as float32 if `wide`, else as the low and the high bfloat16 of one
    word. Its codes follow, in words of 32 bits, the first step in the lowest bits.
    """

    bits: int
    length: int
    wide: bool

    @property
    def codes_in_word(self) -> int:
        return 32 // self.bits

    @property
    def header(self) -> int:
        return 1 + self.wide

    @property
    def words(self) -> int:
        return self.header + self.length // self.codes_in_word


@dataclass(frozen=True)
class Operands:
    """The types of a gemm's rows and weights. Weights that are narrower than the rows are widened in registers."""

    rows: DType = F32
    weights: DType | Blocks = F32

    @property
    def group(self) -> int:
        return max(4 // self.rows.itemsize, 1)

    @property
    def sums(self) -> DType:
        return working(self.rows) if is_float(self.rows) else I32

    @property
    def step(self) -> DType:
        """The type in which a row is read."""
        return self.rows if self.group == 1 else I32

    @property
    def word(self) -> DType:
        """The type in which a panel is read."""
        if isinstance(self.weights, Blocks):
            return I32
        return self.weights if self.group == 1 else np.dtype(f"i{self.group * self.weights.itemsize}")

    def words(self, steps: Dim) -> Dim:
        """The `word`s that this many steps take in a panel, for each column."""
        return steps // self.weights.length * self.weights.words if isinstance(self.weights, Blocks) else steps

    @property
    def widened(self) -> Operands:
        narrow = isinstance(self.weights, Blocks) or self.weights.itemsize < self.rows.itemsize
        return Operands(self.rows, self.rows) if narrow else self

    def __str__(self) -> str:
        w = self.weights
        weights = f"{w.bits}bit{w.length}{'wide' * w.wide}" if isinstance(w, Blocks) else w.name
        return f"{self.rows.name}_{weights}"


FLOATS = Operands()
BF16_PAIRS = Operands(BF16, BF16)
