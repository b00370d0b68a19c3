"""The loops around the register tile, for matrix products and convolutions alike.

A chunk is a block of rows and a run of panels. Weights that fit the cache stay there while the rows pass by once.
Larger ones pass by once for each block, a panel at a time, while the next is on its way from memory. Panels that are
too long for that are cut into *slices*, whose sums are added up in scratch memory.

Slices and tiles decide the order of a sum, and do not depend on the number of threads. Chunks may.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gearline.codegen.builder import CACHE_LINE, CHUNK_COST, THREADS, Builder
from gearline.codegen.values import Pointer, Val
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import I64
from gearline.kernels.operands import Blocks
from gearline.kernels.tensors import Index, Sink
from gearline.kernels.tiles import FEW_ROWS, Ahead, Rows, RowTiles, Tile, multiply, run_tile, widening_routine

_CHUNK_WORK = 60_000  # vector multiply-adds in a chunk, where the sizes leave a choice
_CHUNKS_A_THREAD = 8
_SLICED_CHUNKS_A_THREAD = 2
_TALLEST_BLOCK = 40  # tiles
_LOWEST_BLOCK = 16
_SHORT_SUM = 128
_MANY_TILES = 64
_PREFETCH = 1
_WORTH_WIDENING = 8  # tiles, from which on a narrow panel is widened once and not by each
_SLICE_UNIT = 128  # steps. Blocks of weights divide it.
_SLICE_SHARE = 6  # of the cache
_LONGEST_SLICED_RUN = 4  # panels


@dataclass(frozen=True)
class Product:
    """For each index of `batch`, a matrix of `rows` by `taps * depth` steps, times weights with `columns` columns."""

    tile: Tile
    batch: Shape
    rows: Dim
    columns: Dim
    taps: int
    depth: Dim
    addresses: Callable[[Shape, Dim], Iterator[tuple[Dim, Val]]]  # each tap of a row, and where its elements are
    weights: Callable[[Shape], Pointer]  # the first panel
    result: Sink
    place: Callable[[Shape, Dim, Dim], Index]  # of a batch's row and column, in the result


def panel_columns(k: Builder, tile: Tile, number: Dim, columns: Dim, *, unroll: bool = True) -> Iterator[Dim]:
    """The varying indices within a panel of the columns that exist."""
    if columns % tile.panel == 0:
        count: Dim = tile.panel
    elif columns % tile.lanes == 0:
        count = dims.minimum(columns // tile.lanes - number * tile.vectors, tile.vectors) * tile.lanes
    else:
        count = dims.minimum(columns - number * tile.panel, tile.panel)
    return k.vectors(count, unroll=tile.vectors if unroll else 1)


def stored_results(
    k: Builder, tile: Tile, height: Dim, sums: Pointer, number: Dim, columns: Dim
) -> Iterator[tuple[Dim, Dim, Val]]:
    """Loops over a tile's sums in memory: each with its row, and its varying column within the panel."""
    for row in k.loop(height):
        for column in panel_columns(k, tile, number, columns):
            yield row, column, sums[row * tile.panel + column]


def inlined_results(
    k: Builder, tile: Tile, rows: Rows, panel: Pointer, number: Dim, columns: Dim, ahead: Ahead | None = None
) -> Iterator[tuple[Dim, Dim, Val]]:
    """Multiplies one tile, and loops over its results.

    This is for short sums, whose time would go into a call and the results' way through memory: whole tiles get code
    of their own.
    """
    whole = k.less(tile.rows - 1, rows.height) if columns % tile.panel == 0 else k.less(0, 0)
    for _ in k.where(whole):
        for r, totals in enumerate(multiply(k, tile, rows._replace(height=tile.rows), panel, ahead)):
            for v, total in enumerate(totals):
                yield r, v * tile.lanes + k.lane, total
    for _ in k.where(k.negated(whole)):
        sums = k.local(tile.operands.sums, tile.rows * tile.panel)
        run_tile(k, tile, rows, panel, sums, tile.panel, ahead=ahead)
        yield from stored_results(k, tile, rows.height, sums, number, columns)


@dataclass(frozen=True)
class _Slices:
    """Each slice is `taps` whole taps, or else `depth` steps of one. The last of either may be shorter."""

    whole: Product
    taps: int
    depth: Dim

    @classmethod
    def of(cls, p: Product, cache_bytes: int) -> _Slices:
        fitting = cache_bytes // _SLICE_SHARE // dims.static(p.tile.widened.bytes(1))
        if dims.at_most(p.taps * p.depth, fitting * 5 // 4):
            return cls(p, p.taps, p.depth)
        if isinstance(p.depth, int) and p.depth <= fitting * 5 // 4:
            return cls(p, -(-p.taps // -(-p.taps // max(fitting // p.depth, 1))), p.depth)
        even = -(-p.depth // -(-p.depth // fitting)) if isinstance(p.depth, int) else fitting
        return cls(p, 1, dims.round_up(even, _SLICE_UNIT))

    @property
    def _grid(self) -> Shape:
        p = self.whole
        return -(-p.taps // self.taps), 1 if self.depth == p.depth else dims.maximum(
            dims.ceildiv(p.depth, self.depth), 1
        )

    @property
    def count(self) -> Dim:
        return dims.product(self._grid)

    def rows(self, number: Dim, height: Dim, table: Pointer) -> Rows:
        p, (across, along) = self.whole, dims.unravel(number, self._grid)
        taps = dims.minimum(p.taps - across * self.taps, self.taps)
        depth = dims.minimum(p.depth - along * self.depth, self.depth)
        return Rows(height, table + across * self.taps, depth, taps, p.taps, along * self.depth)

    def start(self, panel: Dim, number: Dim) -> Dim:
        """Where a slice of a panel begins among the weights."""
        p, (across, along) = self.whole, dims.unravel(number, self._grid)
        return (panel * p.taps + across * self.taps) * p.tile.words(p.depth) + along * p.tile.words(self.depth)


def product(k: Builder, p: Product) -> None:
    tile, length, cache = p.tile, p.taps * p.depth, k.target.l2_bytes
    tiles, panels, slices = RowTiles(p.rows, tile.rows), dims.ceildiv(p.columns, tile.panel), _Slices.of(p, cache)
    sliced, tile_work = slices.count != 1, length * tile.rows * tile.vectors + 32
    narrow = tile.widened != tile
    resident = dims.typical(panels * tile.bytes(length)) <= cache // 4 and not (sliced or narrow)
    if resident:
        block = min(max(_CHUNK_WORK // max(dims.typical(tile_work * panels), 1), 1), _TALLEST_BLOCK)
        runs: Dim = 1
    else:
        fitting = cache * 5 // 8 // max(dims.typical(slices.depth) * tile.rows * 4, 1)
        block = min(max(fitting, _LOWEST_BLOCK), _TALLEST_BLOCK)
        worth_a_table = -(-512 * (p.taps + 1) // max(dims.typical(length), 1))
        runs = dims.ceildiv(panels, _LONGEST_SLICED_RUN if sliced else worth_a_table)
    block = tile.block or block
    blocks = dims.ceildiv(tiles.count, block)
    wanted = THREADS * (_SLICED_CHUNKS_A_THREAD if sliced else _CHUNKS_A_THREAD)
    wanted = dims.maximum(runs, dims.ceildiv(wanted, dims.maximum(dims.product(p.batch) * blocks, 1)))
    worthwhile = dims.maximum(dims.minimum(tiles.count, block) * panels * tile_work // (2 * CHUNK_COST), 1)
    runs = dims.minimum(wanted, dims.maximum(worthwhile, runs) if sliced else worthwhile, panels)

    *indices, block_number, run_number = k.chunk(*p.batch, blocks, runs)
    batch = tuple(indices)
    first_tile, last_tile = k.part(tiles.count, blocks, block_number)
    first_panel, last_panel = k.part(panels, runs, run_number)
    first_row, last_row = (k.index(k.integer(tiles.start(t)), 0) for t in (first_tile, last_tile))
    most_rows = dims.minimum(tiles.count, block) * tile.rows
    table = k.scratch(I64, most_rows * p.taps)
    for row in k.loop(first_row, last_row):
        for tap, address in p.addresses(batch, row):
            table[(row - first_row) * p.taps + tap] = address

    weights = p.weights(batch)
    inline = dims.at_most(length, _SHORT_SUM) and dims.typical(tiles.count) >= _MANY_TILES
    inline = inline and not (narrow or tile.in_matrices)
    if sliced:
        partial = k.scratch(tile.operands.sums, _LONGEST_SLICED_RUN * most_rows * tile.panel)
    else:
        partial = k.local(tile.operands.sums, tile.rows * tile.panel)
    if narrow:
        wide = k.scratch(tile.widened.operands.word, slices.taps * slices.depth * tile.panel)
        coded = isinstance(tile.operands.weights, Blocks)
        widen = k.less(FEW_ROWS, p.rows) if coded else k.less(_WORTH_WIDENING - 1, tiles.count)

    def compute(t: Dim, number: Dim, part: Dim = 0, following: Dim | None = None) -> None:
        start = k.index(k.integer(tiles.start(t)), 0)
        rows = slices.rows(part, tiles.height(t), table + (start - first_row) * p.taps)
        panel, ahead = weights + slices.start(number, part), None
        if following is not None:
            steps = rows.taps * rows.depth
            ahead = Ahead.share(k, tile, weights + following, steps, t - first_tile, last_tile - first_tile)

        def store(results: Iterator[tuple[Dim, Dim, Val]]) -> None:
            for r, column, value in results:
                p.result.store(p.place(batch, start + r, number * tile.panel + column), value)

        for _ in k.where(k.less(slices.count - 2, part)) if _PREFETCH else ():
            for r in k.loop(rows.height):
                for column in range(0, tile.panel, CACHE_LINE // p.result.dtype.itemsize):
                    p.result.prefetch(p.place(batch, start + r, number * tile.panel + column))
        if inline:
            return store(inlined_results(k, tile, rows, panel, number, p.columns, ahead))
        sums = partial + ((number - first_panel) * most_rows + start - first_row) * tile.panel if sliced else partial
        for _ in k.where(widen) if narrow else ():
            run_tile(k, tile.widened, rows, wide, sums, tile.panel, ahead=ahead, onto=part)
        for _ in k.where(k.negated(widen)) if narrow else [None]:
            run_tile(k, tile, rows, panel, sums, tile.panel, ahead=ahead, onto=part)
        for _ in k.where(k.less(slices.count - 2, part)):
            store(stored_results(k, tile, rows.height, sums, number, p.columns))
        return None

    if resident:
        for t in k.loop(first_tile, last_tile):
            for number in k.loop(first_panel, last_panel):
                compute(t, number)
        return
    for part in k.loop(slices.count):
        for number in k.loop(first_panel, last_panel):
            following = slices.start(number + 1, part)
            if sliced:
                next_run = dims.select(
                    slices.count - part - 2, slices.start(first_panel, part + 1), slices.start(last_panel, 0)
                )
                following = k.index(k.integer(dims.select(last_panel - number - 2, following, next_run)))
            for _ in k.where(widen) if narrow else ():
                rows = slices.rows(part, 0, table)
                k.run(
                    widening_routine(k.target, tile), weights + slices.start(number, part), rows.taps * rows.depth, wide
                )
            for t in k.loop(first_tile, last_tile):
                compute(t, number, part, following)
