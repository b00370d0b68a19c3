"""A plain definition of AMX's registers, so that the kernels which use them run on any processor."""

from gearline.cpu.kernels.amx import TileRegisters
from gearline.cpu.kernels.dot import dot
from gearline.graph.dtypes import BF16, F32, I32


def registers(k, heights):
    """Stands in for `TileRegisters`, which it uses if the target has the instructions."""
    return (TileRegisters if "amx_tile" in k.target.features else PlainRegisters)(k, heights)


class PlainRegisters:
    def __init__(self, k, heights):
        self._k, self._heights, self._lanes = k, heights, k.target.lanes
        self._registers = [k.local(I32, self._lanes**2) for _ in heights]

    def _row(self, register, row):
        return self._registers[register] + row * self._lanes

    def zero(self, register):
        for row in self._k.loop(self._heights[register]):
            self._row(register, row)[self._k.lane] = 0

    def load(self, register, source, stride):
        for row in self._k.loop(self._heights[register]):
            self._row(register, row)[self._k.lane] = source.view(I32)[row * stride + self._k.lane]

    def store(self, register, target, stride):
        for row in self._k.loop(self._heights[register]):
            target.view(I32)[row * stride + self._k.lane] = self._row(register, row)[self._k.lane]

    def multiply(self, sums, rows, weights, element):
        k = self._k
        for row in k.loop(self._heights[sums]):
            totals = self._row(sums, row).view(F32 if element == BF16 else I32)
            for step in k.loop(self._heights[weights]):
                totals[k.lane] = dot(
                    totals[k.lane], self._row(rows, row)[step], self._row(weights, step)[k.lane], element
                )
