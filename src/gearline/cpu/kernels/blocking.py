"""Cache blocking: how a gemm is cut up for the L2 cache and for the threads.

A chunk is a block of rows and a run of panels. Weights that fit the cache stay there while the rows pass by once.
Larger ones pass by once for each block, a panel at a time. Panels that are too long for that are cut into *slices*,
whose sums are added up in scratch memory.

Slices decide the order of a sum, and depend neither on the number of rows nor on that of threads. Chunks may.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from gearline.codegen.builder import CHUNK_COST, THREADS
from gearline.codegen.values import Pointer
from gearline.cpu.kernels.microkernel import Rows, Tile
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape

_CHUNK_WORK = 60_000  # vector multiply-adds in a chunk, where the sizes leave a choice
_CHUNKS_A_THREAD = 8
_CHUNKS_A_HELPER = 4  # few, since blocks read the weights again, and runs of sliced panels the rows
_TALLEST_RESIDENT_BLOCK = 40  # tiles
_TALLEST_BLOCK = 128
_LOWEST_BLOCK = 16
_FEWEST_TILES = 4
_SHORTEST_RESIDENT_RUN = 8  # panels
_SLICE_UNIT = 128  # steps. Blocks of weights divide it.
LONGEST_SLICED_RUN = 4  # panels

# Shares of the cache
_RESIDENT_WEIGHTS = 1 / 4
_SLICE = 1 / 8
_ROWS = 5 / 8


@dataclass(frozen=True)
class Slices:
    """The blocking of a panel's depth, `taps` runs of `depth` steps. A slice is whole taps, or some steps of one."""

    tile: Tile
    taps: int
    depth: Dim
    most_taps: int
    most_depth: Dim

    @classmethod
    def of(cls, tile: Tile, taps: int, depth: Dim, cache_bytes: int) -> Slices:
        fitting = int(cache_bytes * _SLICE) // dims.static(tile.widened.bytes(1))
        bearable = fitting * 5 // 4
        if dims.at_most(taps * depth, bearable):
            return cls(tile, taps, depth, taps, depth)
        if not isinstance(depth, int):
            return cls(tile, taps, depth, 1, dims.round_up(fitting, _SLICE_UNIT))
        if depth <= bearable:
            return cls(tile, taps, depth, _evenly(taps, max(fitting // depth, 1)), depth)
        return cls(tile, taps, depth, 1, dims.round_up(_evenly(depth, fitting), _SLICE_UNIT))

    @classmethod
    def of_all_taps(cls, tile: Tile, taps: int, depth: Dim, cache_bytes: int) -> Slices:
        """Slices of whole vectors of steps from every tap, for weights that are packed a slice at a time."""
        share = _SLICE * (1.25 if taps == 1 else 2.5)  # several taps need more, or each would be too short a loop
        fitting = max(int(cache_bytes * share) // dims.static(tile.bytes(taps * tile.lanes)), 1)
        return cls(tile, taps, depth, taps, _evenly(dims.static(depth) // tile.lanes, fitting) * tile.lanes)

    @property
    def _grid(self) -> Shape:
        along = 1 if self.most_depth == self.depth else dims.maximum(dims.ceildiv(self.depth, self.most_depth), 1)
        return dims.ceildiv(self.taps, self.most_taps), along

    @property
    def count(self) -> Dim:
        return dims.product(self._grid)

    def rows(self, number: Dim, height: Dim, table: Pointer) -> Rows:
        across, along = dims.unravel(number, self._grid)
        taps = dims.minimum(self.taps - across * self.most_taps, self.most_taps)
        depth = dims.minimum(self.depth - along * self.most_depth, self.most_depth)
        return Rows(height, table + across * self.most_taps, depth, taps, self.taps, along * self.most_depth)

    def start(self, panel: Dim, number: Dim) -> Dim:
        """Where a slice of a panel begins among the weights."""
        across, along = dims.unravel(number, self._grid)
        tap = panel * self.taps + across * self.most_taps
        return tap * self.tile.words(self.depth) + along * self.tile.words(self.most_depth)


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return math.ceil(total / math.ceil(total / most))


@dataclass(frozen=True)
class Blocking:
    resident: bool  # whether all weights stay in the cache
    block: int  # the most tiles in one
    blocks: Dim
    runs: Dim

    @classmethod
    def of(
        cls, slices: Slices, batch: Dim, tiles: Dim, panels: Dim, cache_bytes: int, staged: bool = False,
        packs: bool = False,
    ) -> Blocking:  # fmt: skip
        """Weights that are `staged` never count as resident. If each chunk `packs` its run, blocks are tall."""
        tile, length, sliced = slices.tile, slices.taps * slices.depth, slices.count != 1
        tile_work = length * tile.rows * tile.vectors + 32
        small = dims.typical(panels * tile.bytes(length)) <= cache_bytes * _RESIDENT_WEIGHTS
        fitting_panels = int(cache_bytes * _RESIDENT_WEIGHTS) // max(dims.typical(tile.bytes(length)), 1)
        narrow_panels = fitting_panels >= _SHORTEST_RESIDENT_RUN and dims.typical(tiles) >= _LOWEST_BLOCK
        in_place = not sliced and not staged and tile.widened == tile
        if resident := small and in_place and not packs:
            block = min(max(_CHUNK_WORK // max(dims.typical(tile_work * panels), 1), 1), _TALLEST_RESIDENT_BLOCK)
            runs: Dim = 1
        elif resident := (small or narrow_panels) and in_place:
            # Short sums spend their time on storing the results, which goes fastest along the rows.
            block = _TALLEST_BLOCK if packs else _TALLEST_RESIDENT_BLOCK
            runs = dims.ceildiv(panels, max(fitting_panels, 1))
        else:
            fitting = int(cache_bytes * _ROWS) // max(
                dims.typical(slices.most_depth) * tile.rows * tile.operands.step.itemsize, 1
            )
            block = min(max(fitting, _LOWEST_BLOCK), _TALLEST_BLOCK)
            worth_a_table = math.ceil(512 * (slices.taps + 1) / max(dims.typical(length), 1))
            runs = dims.ceildiv(panels, LONGEST_SLICED_RUN if sliced else worth_a_table)
        block = tile.block or block
        # Each block reads all the weights, so there are more than the cache demands only if threads would be idle.
        # The last chunk keeps all other threads waiting, so the more there are, the smaller it must be.
        even = _CHUNKS_A_HELPER * (THREADS - 1)
        busy = dims.minimum(dims.ceildiv(even, dims.maximum(batch * panels, 1)), tiles // _FEWEST_TILES)
        blocks = dims.maximum(dims.ceildiv(tiles, block), busy)
        chunks = 2 * even - _CHUNKS_A_HELPER if sliced else THREADS * _CHUNKS_A_THREAD
        wanted = dims.maximum(runs, dims.ceildiv(chunks, dims.maximum(batch * blocks, 1)))
        worthwhile = dims.maximum(
            dims.minimum(tiles, block) * panels * tile_work // (2 * CHUNK_COST), runs if sliced else 1
        )
        return cls(resident, block, blocks, dims.minimum(wanted, worthwhile, panels))
