"""The register tile: the innermost loop of every matrix product, convolution and attention.

It multiplies a few rows by one *panel* of packed weights. The rows come through a table of addresses, with one entry
for each row and *tap*. So they may have any strides, and a convolution needs no copy of its input.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from gearline.codegen.builder import CACHE_LINE, Routine, routine
from gearline.codegen.dot import dot_pairs
from gearline.codegen.memory import Memory
from gearline.codegen.values import Pointer, Val
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I8, I16, I32, I64, U8, DType
from gearline.target import Target

UNROLL = 4
_MOST_ROWS = 8  # each takes a general register for its address
_BUSY = 8  # sums in flight that it takes to hide the latency of a multiply-add


@dataclass(frozen=True)
class Tile:
    """Weights are floats, or integers that hold a pair: two int16 or two int8. Narrow ones are widened on the way."""

    rows: int
    vectors: int
    lanes: int
    weights: DType = F32
    block: int = 0  # the tiles that share a pass over the weights; 0 leaves that to the cache's size

    @classmethod
    def choose(cls, target: Target, columns: Dim, weights: DType = F32) -> Tile:
        """The shape that wastes least on a product with this many columns."""

        def time(vectors: int) -> float:
            penalty = 1.3 if vectors == 1 else 1 if vectors == target.tile_vectors else 1.1
            return dims.typical(dims.round_up(columns, vectors * target.lanes)) * penalty

        spare_registers = weights == F32 and "fma" in target.features
        choices = range(1, max(target.tile_vectors, 3 * spare_registers) + 1)
        vectors = min(choices, key=time) if dims.is_static(columns) else target.tile_vectors
        return cls(min(target.tile_rows * target.tile_vectors // vectors, _MOST_ROWS), vectors, target.lanes, weights)

    def variants(self, target: Target) -> list[Tile]:
        """This tile, and others that may be faster on some processor."""
        registers = target.tile_rows * target.tile_vectors
        shapes = [
            v for v in (2, 3, 4) if v != self.vectors and v <= max(target.tile_vectors, 3 * (self.weights == F32))
        ]
        reshaped = [replace(self, rows=min(registers // v, _MOST_ROWS), vectors=v) for v in shapes]
        return [self, *reshaped, *(replace(self, block=block) for block in (8, 20, 64))]

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes

    @property
    def sums(self) -> DType:
        """The type of the sums, and of the rows' elements as the tile reads them."""
        return I32 if self.weights in (I16, I32) else F32

    @property
    def step_bytes(self) -> int:
        """The weights that one round of the unrolled loop reads."""
        return UNROLL * self.panel * self.weights.itemsize


def _widened(weights: Val) -> Val:
    return weights.view(I8).to(I16).view(I32) if weights.dtype == I16 else weights


def multiply(
    k: Memory,
    tile: Tile,
    height: int,
    table: Pointer,
    taps: Dim,
    depth: Dim,
    panel: Pointer,
    ahead: tuple[Pointer, Dim] | None,
) -> list[list[Val]]:
    """The sums for `height` rows. `ahead` is a line to prefetch, and the bytes that it moves in each round."""
    accumulate = dot_pairs if tile.sums == I32 else lambda total, a, b: k.fma(a, b, total)
    chains = min(dims.static(dims.ceildiv(_BUSY, height * tile.vectors)), UNROLL)
    zero = k.spread(k.constant(0, tile.sums))
    sums = [[[k.variable(zero) for _ in range(tile.vectors)] for _ in range(height)] for _ in range(chains)]
    rounds = depth // UNROLL
    for tap in k.loop(taps):
        rows = [k.pointer(table[r * taps + tap], tile.sums) for r in range(height)]
        weights = panel + tap * depth * tile.panel

        def step(i: Dim, chain: int) -> None:
            ws = [_widened(weights[i * tile.panel + v * tile.lanes + k.lane]) for v in range(tile.vectors)]
            for row, totals in zip(rows, sums[chain], strict=True):
                x = row[i]
                for total, w in zip(totals, ws, strict=True):
                    total.set(k.pin(accumulate(total.get(), x, w)))

        for i in k.loop(rounds):
            if ahead:
                k.prefetch(ahead[0] + (tap * rounds + i) * ahead[1], level=2)
            for u in range(UNROLL):
                step(UNROLL * i + u, u % chains)
        for i in k.loop(rounds * UNROLL, depth):
            step(i, 0)
    return [
        [functools.reduce(Val.__add__, (chain[r][v].get() for chain in sums)) for v in range(tile.vectors)]
        for r in range(height)
    ]


@functools.cache
def tile_routine(target: Target, tile: Tile) -> Routine:
    """`multiply` for any height up to the tile's, with the sums written to rows that are `stride` elements apart."""

    def body(
        k: Memory, height: Dim, table: Pointer, taps: Dim, depth: Dim, panel: Pointer, out: Pointer, stride: Dim,
        ahead: Pointer, pace: Dim,
    ) -> None:  # fmt: skip
        for rows in range(tile.rows, 0, -1):
            with k.when(k.integer(height).eq(rows)):
                for r, sums in enumerate(multiply(k, tile, rows, table, taps, depth, panel, (ahead, pace))):
                    for v, total in enumerate(sums):
                        out[r * stride + v * tile.lanes + k.lane] = total
                k.leave()

    parameters = (None, I64, None, None, tile.weights, tile.sums, None, U8, None)
    return routine(f"tile_{tile.rows}x{tile.panel}_{tile.weights.name}", target, parameters, body)


def prefetch_pace(tile: Tile, tiles: Dim) -> Dim:
    """The pace at which `tiles` tiles in a row, each from its own start, fetch the whole of the next panel."""
    return dims.minimum(dims.ceildiv(tile.step_bytes, dims.maximum(tiles, 1)), CACHE_LINE)


@dataclass(frozen=True)
class RowTiles:
    """Rows cut into tiles of nearly equal height, so that no tile is left too low to keep the processor busy."""

    rows: Dim
    most: int

    @property
    def count(self) -> Dim:
        return dims.ceildiv(self.rows, self.most)

    def start(self, number: Dim) -> Dim:
        low = self.rows // dims.maximum(self.count, 1)
        return number * low + dims.minimum(number, self.rows - low * self.count)

    def height(self, number: Dim) -> Dim:
        low = self.rows // dims.maximum(self.count, 1)
        return dims.select(self.rows - low * self.count - number - 1, low + 1, low)
