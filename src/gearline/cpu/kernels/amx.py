"""The eight matrix registers of Intel's AMX, and their instructions.

A register holds up to `lanes` rows of one vector each. A product adds to each lane of a row of its first register the
dot products of a row of the second with that lane of all rows of the third.
"""

from __future__ import annotations

from collections.abc import Sequence

from gearline.codegen.memory import Memory
from gearline.codegen.values import Pointer
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BF16, I8, I32, U8, U16, DType

_CONFIGURATION_WORDS = 16
_ROW_BYTES_AT, _ROWS_AT = 16, 48  # where the configuration's two arrays begin, in bytes


class TileRegisters:
    """Configures the calling thread's registers with these numbers of rows, at least 1. Strides count 32-bit words."""

    def __init__(self, k: Memory, heights: Sequence[Dim]) -> None:
        self._k, configuration = k, k.local(I32, _CONFIGURATION_WORDS)
        for i in k.vectors(_CONFIGURATION_WORDS):
            configuration[i] = 0
        configuration[0] = 1  # the palette
        for register, height in enumerate(heights):
            configuration.view(U16)[_ROW_BYTES_AT // 2 + register] = 4 * k.target.lanes
            configuration.view(U8)[_ROWS_AT + register] = k.integer(height).to(U8)
        k.call_void("llvm.x86.ldtilecfg", configuration)

    def zero(self, register: int) -> None:
        self._k.call_void("llvm.x86.tilezero", self._k.constant(register, I8))

    def load(self, register: int, source: Pointer, stride: Dim) -> None:
        self._k.call_void("llvm.x86.tileloadd64", self._k.constant(register, I8), source, self._k.integer(4 * stride))

    def store(self, register: int, target: Pointer, stride: Dim) -> None:
        self._k.call_void("llvm.x86.tilestored64", self._k.constant(register, I8), target, self._k.integer(4 * stride))

    def multiply(self, sums: int, rows: int, weights: int, element: DType) -> None:
        """`element` is uint8 or bfloat16, as for `dot`."""
        registers = (self._k.constant(register, I8) for register in (sums, rows, weights))
        self._k.call_void("llvm.x86.tdpbf16ps" if element == BF16 else "llvm.x86.tdpbusd", *registers)
