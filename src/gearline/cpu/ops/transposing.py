"""Products and convolutions with fed float32 weights that lie as PyTorch's do: a row for each column of the result.

Packing those in a task of its own would move them through memory three times. Here each slice of a panel is transposed
just before its tiles use it, into scratch memory that stays in the cache. The rows of a panel lie together and take as
much room as the packed panel would, so the gemm prefetches them as it does packed ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Stored
from gearline.codegen.values import Pointer
from gearline.cpu.kernels.gemm import Run, Stage
from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.ops.packed import PackedConv, PackedMatMul
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import Array
from gearline.ops.products import MatMul


class _Transposing:
    """The weights are `[columns, steps]`. Each tap has whole vectors of steps."""

    def _batch(self, w: Any) -> Shape:
        return ()

    def _first_panel(self, k: Builder, w: Stored, leading: Shape, run: Run) -> Pointer:
        return w.at((0, 0))


@dataclass(frozen=True)
class TransposingMatMul(_Transposing, PackedMatMul):
    def evaluate(self, a: Array, w: Array) -> Sequence[Array]:
        return MatMul().evaluate(a, w.T)

    def _stage(self, k: Builder, w: Stored) -> Stage:
        return _transposer(k, self.tile, w, 1, 1)


@dataclass(frozen=True)
class TransposingConv(_Transposing, PackedConv):
    taps_last: bool = False  # whether a row of the weights is `[channels, *kernel]`, and not `[*kernel, channels]`

    def evaluate(self, x: Array, w: Array, fill: Array | int = 0) -> Sequence[Array]:
        steps = w.reshape(len(w), x.shape[-1], -1).T if self.taps_last else w.T
        return self.conv.evaluate(x, steps.reshape(*self.kernel, x.shape[-1], len(w)))

    def _stage(self, k: Builder, w: Stored) -> Stage:
        taps = math.prod(self.kernel)
        return _transposer(k, self.tile, w, *((1, taps) if self.taps_last else (taps, 1)))


def _transposer(k: Builder, tile: Tile, w: Stored, outer: int, inner: int) -> Stage:
    """For weights whose rows are `[outer, depth, inner]`, where one of `outer` and `inner` counts the taps."""
    lanes, (columns, length) = tile.lanes, w.shape

    def transpose(number: Dim, first: Dim, depth: Dim, packed: Pointer) -> None:
        for left in k.loop(0, tile.panel, lanes):
            own = [number * tile.panel + left + i for i in range(lanes)]
            if columns % tile.panel != 0:  # the last column also fills the last panel, whose other sums are not stored
                own = [dims.minimum(column, columns - 1) for column in own]
            for tap in k.loop(outer):
                rows = [w.at((column, tap * (length // outer) + first * inner)) for column in own]
                for at in k.loop(0, depth * inner, lanes):
                    for i, vector in enumerate(k.transpose([row[at + k.lane] for row in rows])):
                        step = (tap + (at + i) % inner) * depth + (at + i) // inner
                        packed[step * tile.panel + left + k.lane] = vector

    return transpose
