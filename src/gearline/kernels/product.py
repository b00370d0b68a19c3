"""The loops around the register tile, for matrix products and convolutions alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gearline.codegen.builder import CHUNK_COST, Builder
from gearline.codegen.values import Pointer, Val
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import I64, U8
from gearline.kernels.tiles import UNROLL, RowTiles, Tile, multiply, prefetch_pace, tile_routine

_CHUNK_WORK = 60_000  # vector multiply-adds in a chunk, where the sizes leave a choice
_FEWEST_CHUNKS = 16
_TALLEST_BLOCK = 40  # tiles
_LOWEST_BLOCK = 16
_SHORT_SUM = 128
_MANY_TILES = 64


@dataclass(frozen=True)
class Product:
    """For each index of `batch`, a matrix of `rows` by `taps * depth`, times packed weights with `columns` columns."""

    tile: Tile
    batch: Shape
    rows: Dim
    columns: Dim
    taps: int
    depth: Dim
    addresses: Callable[[Shape, Dim], Iterator[tuple[Dim, Val]]]  # each tap of a row, and where its elements are
    weights: Callable[[Shape], Pointer]  # [panels, taps, depth, tile.panel]
    store: Callable[[Shape, Dim, Dim, Val], None]  # takes the batch, the row and a varying column


def panel_columns(k: Builder, tile: Tile, number: Dim, columns: Dim, *, unroll: bool = True) -> Iterator[Dim]:
    """The varying indices within a panel of the columns that exist."""
    if columns % tile.panel == 0:
        count: Dim = tile.panel
    elif columns % tile.lanes == 0:
        count = dims.minimum(columns // tile.lanes - number * tile.vectors, tile.vectors) * tile.lanes
    else:
        count = dims.minimum(columns - number * tile.panel, tile.panel)
    return k.vectors(count, unroll=tile.vectors if unroll else 1)


def tile_results(
    k: Builder, tile: Tile, height: Dim, table: Pointer, taps: int, depth: Dim, panel: Pointer, number: Dim,
    columns: Dim, ahead: tuple[Pointer, Dim] | None = None, *, inline: bool = False,
) -> Iterator[tuple[Dim, Dim, Val]]:  # fmt: skip
    """Multiplies one tile, and loops over its results: each with its row, and its varying column within the panel.

    The tile is a shared routine, which keeps kernels small. For short sums, whose time would go into the call and
    the results' way through memory, `inline` gives whole tiles code of their own.
    """
    whole = k.less(tile.rows - 1, height) if inline and columns % tile.panel == 0 else k.less(0, 0)
    for _ in k.where(whole):
        for r, totals in enumerate(multiply(k, tile, tile.rows, table, taps, depth, panel, ahead)):
            for v, total in enumerate(totals):
                yield r, v * tile.lanes + k.lane, total
    for _ in k.where(k.negated(whole)):
        sums = k.local(tile.sums, tile.rows * tile.panel)
        k.run(tile_routine(k.target, tile), height, table, taps, depth, panel, sums, tile.panel, *ahead or (panel, 0))
        for row in k.loop(height):
            for column in panel_columns(k, tile, number, columns):
                yield row, column, sums[row * tile.panel + column]


def product(k: Builder, p: Product) -> None:
    """A chunk is a block of rows and a run of panels.

    Weights that fit the cache stay there while the rows pass by once, and the result is written row after row.
    Larger ones pass by once for each block, a panel at a time, while the next panel is on its way from memory.
    """
    tile, length = p.tile, p.taps * p.depth
    tiles, panels = RowTiles(p.rows, tile.rows), dims.ceildiv(p.columns, tile.panel)
    panel_bytes = length * tile.panel * tile.weights.itemsize
    tile_work = length * tile.rows * tile.vectors + 32
    resident = dims.typical(panels * panel_bytes) <= k.target.l2_bytes // 4
    if resident:
        block = min(max(_CHUNK_WORK // max(dims.typical(tile_work * panels), 1), 1), _TALLEST_BLOCK)
        runs: Dim = 1
    else:
        fitting = k.target.l2_bytes * 3 // 4 // max(dims.typical(p.depth) * tile.rows * 4, 1)
        block = min(max(fitting, _LOWEST_BLOCK), _TALLEST_BLOCK)
        runs = dims.ceildiv(panels, -(-512 * (p.taps + 1) // max(dims.typical(length), 1)))  # worth a table
    block = tile.block or block
    blocks = dims.ceildiv(tiles.count, block)
    wanted = dims.maximum(runs, dims.ceildiv(_FEWEST_CHUNKS, dims.maximum(dims.product(p.batch) * blocks, 1)))
    worthwhile = dims.maximum(dims.minimum(tiles.count, block) * panels * tile_work // (2 * CHUNK_COST), 1)
    runs = dims.minimum(wanted, worthwhile, panels)

    *indices, block_number, run_number = k.chunk(*p.batch, blocks, runs)
    batch = tuple(indices)
    first_tile, last_tile = k.part(tiles.count, blocks, block_number)
    first_row, last_row = (k.index(k.integer(tiles.start(t)), 0) for t in (first_tile, last_tile))
    table = k.scratch(I64, block * tile.rows * p.taps)
    for row in k.loop(first_row, last_row):
        for tap, address in p.addresses(batch, row):
            table[(row - first_row) * p.taps + tap] = address

    weights, pace = p.weights(batch), k.index(k.integer(prefetch_pace(tile, last_tile - first_tile)), 0)
    inline = dims.at_most(length, _SHORT_SUM) and dims.typical(tiles.count) >= _MANY_TILES

    def compute(t: Dim, number: Dim) -> None:
        start = k.index(k.integer(tiles.start(t)), 0)
        panel, rows = weights + number * length * tile.panel, table + (start - first_row) * p.taps
        share = panel.view(U8) + (panel_bytes + (t - first_tile) * pace * (length // UNROLL))
        results = tile_results(
            k, tile, tiles.height(t), rows, p.taps, p.depth, panel, number, p.columns,
            None if resident else (share, pace), inline=inline,
        )  # fmt: skip
        for r, column, value in results:
            p.store(batch, start + r, number * tile.panel + column, value)

    own_panels = k.part(panels, runs, run_number)
    if resident:
        for t in k.loop(first_tile, last_tile):
            for number in k.loop(*own_panels):
                compute(t, number)
    else:
        for number in k.loop(*own_panels):
            for t in k.loop(first_tile, last_tile):
                compute(t, number)
