"""The eight matrix registers of Intel's AMX: the instructions, and a plain definition for processors without them.

A register holds up to `lanes` rows of one vector each. A product adds to each lane of a row of its first register the
dot products of a row of the second with that lane of all rows of the third.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from gearline.codegen.memory import Memory
from gearline.codegen.values import Pointer
from gearline.cpu.kernels.dot import dot
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BF16, F32, I8, I32, U8, U16, DType

_CONFIGURATION_WORDS = 16
_ROW_BYTES_AT, _ROWS_AT = 16, 48  # where the configuration's two arrays begin, in bytes


class TileRegisters(Protocol):
    """Strides count 32-bit words."""

    def zero(self, register: int) -> None: ...

    def load(self, register: int, source: Pointer, stride: Dim) -> None: ...

    def store(self, register: int, target: Pointer, stride: Dim) -> None: ...

    def multiply(self, sums: int, rows: int, weights: int, element: DType) -> None:
        """`element` is uint8 or bfloat16, as for `dot`."""


def tile_registers(k: Memory, heights: Sequence[Dim]) -> TileRegisters:
    """Gives each register its number of rows, at least one, for the calling thread."""
    return _Instructions(k, heights) if "amx_tile" in k.target.features else _Plain(k, heights)


class _Instructions:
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
        registers = (self._k.constant(register, I8) for register in (sums, rows, weights))
        self._k.call_void("llvm.x86.tdpbf16ps" if element == BF16 else "llvm.x86.tdpbusd", *registers)


class _Plain:
    def __init__(self, k: Memory, heights: Sequence[Dim]) -> None:
        self._k, self._heights, self._lanes = k, heights, k.target.lanes
        self._registers = [k.local(I32, self._lanes**2) for _ in heights]

    def _row(self, register: int, row: Dim) -> Pointer:
        return self._registers[register] + row * self._lanes

    def zero(self, register: int) -> None:
        for row in self._k.loop(self._heights[register]):
            self._row(register, row)[self._k.lane] = 0

    def load(self, register: int, source: Pointer, stride: Dim) -> None:
        for row in self._k.loop(self._heights[register]):
            self._row(register, row)[self._k.lane] = source.view(I32)[row * stride + self._k.lane]

    def store(self, register: int, target: Pointer, stride: Dim) -> None:
        for row in self._k.loop(self._heights[register]):
            target.view(I32)[row * stride + self._k.lane] = self._row(register, row)[self._k.lane]

    def multiply(self, sums: int, rows: int, weights: int, element: DType) -> None:
        k = self._k
        for row in k.loop(self._heights[sums]):
            totals = self._row(sums, row).view(F32 if element == BF16 else I32)
            for step in k.loop(self._heights[weights]):
                totals[k.lane] = dot(
                    totals[k.lane], self._row(rows, row)[step], self._row(weights, step)[k.lane], element
                )
