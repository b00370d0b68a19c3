"""The gemm driver: the loops over blocks, panels and tiles around the microkernel, for products and convolutions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Sink, Stored
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.blocking import LONGEST_SLICED_RUN, Blocking, Slices
from gearline.cpu.kernels.microkernel import (
    FEW_ROWS,
    Prefetch,
    Rows,
    RowTiles,
    Tile,
    call_microkernel,
    microkernel,
    widening_routine,
)
from gearline.cpu.kernels.operands import Blocks
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import BOOL, I64

SHORT_SUM = 128
_MANY_TILES = 64
_WORTH_WIDENING = 8  # tiles, from which on a narrow panel is widened once and not by each

# Packs a slice into scratch memory. It takes the panel's number, each tap's first step and count, and that memory.
Stage = Callable[[Dim, Dim, Dim, Pointer], None]


class Run(NamedTuple):
    """The panels that a chunk reads, and the most that any chunk does."""

    first: Dim
    stop: Dim
    most: Dim


@dataclass(frozen=True)
class Gemm:
    """One gemm. For each index of `batch`, `rows` rows of `taps * depth` steps times weights of `columns` columns.

    With several `groups`, each has that many columns, whose panels follow each other, and the next `depth` steps of
    every tap. So a pixel's groups share its addresses, and are read one after another.
    """

    tile: Tile
    batch: Shape
    rows: Dim
    columns: Dim
    taps: int
    depth: Dim
    addresses: Callable[[Shape, Dim], Iterator[tuple[Dim, Val]]]  # each tap of a row, and where its elements are
    weights: Callable[[Shape, Run], Pointer]  # where the first panel of a batch is
    result: Sink
    place: Callable[[Shape, Dim, Dim], Index]  # of a batch's row and column, in the result
    zeros: Pointer | None = None  # a tile skips the taps at which all its rows read these
    groups: int = 1
    stage: Stage | None = None  # for weights that are not packed yet. `weights` then only says what to prefetch
    packs: bool = False  # whether `weights` packs the run


def panel_columns(k: Builder, tile: Tile, number: Dim, columns: Dim, *, unroll: bool = True) -> Iterator[Dim]:
    """A vector loop over the columns of the panel `number`, without those that only pad the last panel."""
    if columns % tile.panel == 0:
        count: Dim = tile.panel
    elif columns % tile.lanes == 0:
        count = dims.minimum(columns // tile.lanes - number * tile.vectors, tile.vectors) * tile.lanes
    else:
        count = dims.minimum(columns - number * tile.panel, tile.panel)
    return k.vectors(count, unroll=tile.vectors, abreast=min(k.abreast, tile.vectors)) if unroll else k.vectors(count)


def stored_results(
    k: Builder, tile: Tile, height: Dim, sums: Pointer, number: Dim, columns: Dim
) -> Iterator[tuple[Dim, Dim, Val]]:
    """Loops over a tile's sums in memory: each with its row, and its varying column within the panel."""
    for row in k.loop(height):
        for column in panel_columns(k, tile, number, columns):
            yield row, column, sums[row * tile.panel + column]


def inlined_results(
    k: Builder, tile: Tile, rows: Rows, panel: Pointer, number: Dim, columns: Dim, prefetch: Prefetch | None = None
) -> Iterator[tuple[Dim, Dim, Val]]:
    """Multiplies one tile with the microkernel in line, so that the epilogue takes its sums from registers.

    This is for short sums, whose time would go into a call and the results' way through memory: whole tiles get code
    of their own. That code cannot flush denormals, so the other tiles do not either.
    """
    whole = k.less(tile.rows - 1, rows.height) if columns % tile.panel == 0 else k.less(0, 0)
    for _ in k.where(whole):
        rows_sums = microkernel(k, tile, rows._replace(height=tile.rows), [panel], prefetch)
        results = [(r, v * tile.lanes + k.lane, x) for r, totals in enumerate(rows_sums) for v, x in enumerate(totals)]
        for first in range(0, len(results), k.abreast):
            yield from k.interleaved(results[first : first + k.abreast])
    for _ in k.where(k.negated(whole)):
        sums = k.local(tile.operands.sums, tile.rows * tile.panel)
        call_microkernel(k, tile, rows, panel, sums, tile.panel, prefetch=prefetch, flush=False)
        yield from stored_results(k, tile, rows.height, sums, number, columns)


def pack_panels(k: Builder, tile: Tile, w: Stored, leading: Shape, run: Run) -> Pointer:
    """Packs a run of the panels of one matrix into scratch memory, and gives where its first panel would be."""
    depth, columns = w.shape[-2:]
    packed = k.scratch(w.dtype, depth * run.most * tile.panel) + -run.first * depth * tile.panel
    for step in k.loop(depth):
        for number in k.loop(run.first, run.stop):
            row = packed + (number * depth + step) * tile.panel
            for column in k.vectors(tile.panel, unroll=tile.vectors) if columns % tile.panel != 0 else ():
                row[column] = 0
            for column in panel_columns(k, tile, number, columns):
                value = k.or_else(k.spread(w.load((*leading, step, number * tile.panel + column))), 0)
                with k.unmasked():
                    row[column] = value
    return packed


def gemm(k: Builder, p: Gemm) -> None:
    chunk = _Chunk(k, p)
    if chunk.resident:
        for t in k.loop(*chunk.tiles):
            for turn in k.loop(*chunk.panels):
                chunk.compute(t, turn)
        return
    for part in k.loop(chunk.slices.count):
        for turn in k.loop(*chunk.panels):
            chunk.widen(turn, part)
            following = chunk.following(turn, part)
            for t in k.loop(*chunk.tiles):
                chunk.compute(t, turn, part, following)


class _Chunk:
    """One thread's piece of a gemm: a range of `tiles` by a range of `panels`. `part` numbers a slice of the depth."""

    def __init__(self, k: Builder, p: Gemm) -> None:
        self._k, self._p, tile = k, p, p.tile
        self._all = tiles = RowTiles(p.rows, tile.rows)
        self._grid = p.groups, dims.ceildiv(p.columns, tile.panel)
        self.slices, panels = (
            (Slices.of_all_taps if p.stage else Slices.of)(tile, p.taps, p.depth, k.target.l2_bytes),
            dims.product(self._grid),
        )
        count = dims.product(p.batch)
        cut = Blocking.of(self.slices, count, tiles.count, panels, k.target.l2_bytes, bool(p.stage), p.packs)
        # 1 if the panels go in pairs, else 0
        pairs = tile.paired_rows and panels != 1 and p.groups == 1 and not p.stage
        self._paired = dims.select(tile.paired_rows - p.rows, 1, 0) if pairs else 0
        units = dims.select(-self._paired, panels, dims.ceildiv(panels, 2))
        *batch, block, run = k.chunk(*p.batch, cut.blocks, runs := dims.minimum(cut.runs, units))
        self._batch, self.resident = tuple(batch), cut.resident
        self.tiles, self.panels = k.part(tiles.count, cut.blocks, block), k.part(units, runs, run)
        if self._paired != 0:
            first, last = (k.index(k.integer(dims.minimum(n * (1 + self._paired), panels)), 0) for n in self.panels)
            self.panels = first, last
        self._half = dims.ceildiv(self.panels[1] - self.panels[0], 2)

        self._first_row, last_row = map(self._start, self.tiles)
        self._most_rows = dims.minimum(tiles.count, cut.block) * tile.rows
        self._table = k.scratch(I64, self._most_rows * p.taps)
        for row in k.loop(self._first_row, last_row):
            for tap, address in p.addresses(self._batch, row):
                self._table[(row - self._first_row) * p.taps + tap] = address

        if p.zeros:
            self._skip_zeros(p.zeros)

        self._sliced, narrow = self.slices.count != 1, tile.widened != tile
        short = (
            dims.at_most(p.taps * p.depth, SHORT_SUM)
            and dims.typical(tiles.count * dims.product(p.batch)) >= _MANY_TILES
        )
        self._inline = short and not (narrow or tile.in_matrices or self._sliced or p.stage)
        if self._sliced:
            self._sums = k.scratch(tile.operands.sums, LONGEST_SLICED_RUN * self._most_rows * tile.panel)
        else:
            self._sums = k.local(tile.operands.sums, 2 * tile.rows * tile.panel)
        if isinstance(tile.operands.weights, Blocks):
            self._widens = k.less(FEW_ROWS, p.rows)
        else:
            self._widens = k.less(_WORTH_WIDENING - 1, tiles.count) if narrow else k.constant(bool(p.stage), BOOL)
        wide_steps = 0 if self._widens.number == 0 else self.slices.most_taps * self.slices.most_depth
        self._wide = k.scratch(tile.widened.operands.word, wide_steps * tile.panel)
        self._weights = p.weights(self._batch, Run(*self.panels, dims.ceildiv(units, runs) * (1 + self._paired)))

    def _skip_zeros(self, zeros: Pointer) -> None:
        k, taps = self._k, self._p.taps
        for t in k.loop(*self.tiles):
            table = self._table + (self._start(t) - self._first_row) * taps
            for tap in k.loop(taps):
                live = k.variable(k.constant(False, BOOL))
                for row in k.loop(self._all.height(t)):
                    live.set(live.get() | table[row * taps + tap].ne(k.address(zeros)))
                table[tap] = k.select(live.get(), table[tap], 0)

    def _start(self, t: Dim) -> Dim:
        return self._k.index(self._k.integer(self._all.start(t)), 0)

    def _panel(self, turn: Dim) -> Dim:
        """Pairs come from the two halves of the run, so each half is one stream for the processor's prefetcher."""
        if self._paired == 0:
            return turn
        paired = (turn + self.panels[0]) // 2 + turn % 2 * self._half
        return self._k.index(
            self._k.integer(dims.select(-self._paired, turn, paired)), 0, below=dims.product(self._grid)
        )

    def following(self, turn: Dim, part: Dim) -> Pointer:
        """The weights to prefetch: those that this thread will probably need next."""
        k, slices, (first, last) = self._k, self.slices, self.panels
        start = slices.start(self._panel(turn) + 1, part)
        if self._sliced and self._p.stage:  # a slice's rows are far apart, so the next run comes as a whole
            start = slices.start(turn + last - first, 0) + slices.taps * slices.start(0, part)
        elif self._sliced:
            wrapped = dims.select(slices.count - part - 2, slices.start(first, part + 1), slices.start(last, 0))
            start = k.index(k.integer(dims.select(last - turn - self._paired - 2, start, wrapped)))
        return self._weights + start

    def widen(self, turn: Dim, part: Dim) -> None:
        k = self._k
        for _ in k.where(self._widens):
            number = self._panel(turn)
            rows, panel = self.slices.rows(part, 0, self._table), self._weights + self.slices.start(number, part)
            if stage := self._p.stage:
                stage(number, rows.start, rows.depth, self._wide)
            else:
                k.run(widening_routine(k.target, self._p.tile), panel, rows.taps * rows.depth, self._wide)

    def compute(self, t: Dim, turn: Dim, part: Dim = 0, following: Pointer | None = None) -> None:
        k, p, tile, start, number = self._k, self._p, self._p.tile, self._start(t), self._panel(turn)
        rows = self.slices.rows(part, self._all.height(t), self._table + (start - self._first_row) * p.taps)
        panel, (first, last) = self._weights + self.slices.start(number, part), self.tiles
        group, within = dims.unravel(number, self._grid)
        rows, steps = rows._replace(start=rows.start + group * p.depth), rows.taps * rows.depth
        prefetch = Prefetch.share(k, tile, following, steps, t - first, last - first) if following else None

        def place(row: Dim, column: Dim) -> Index:
            return p.place(self._batch, start + row, group * p.columns + within * tile.panel + column)

        if self._inline:
            for r, c, value in inlined_results(k, tile, rows, panel, within, p.columns, prefetch):
                p.result.store(place(r, c), value)
            return
        row_number = (turn - self.panels[0]) * self._most_rows + start - self._first_row
        second = self._paired * (turn % 2)  # 1 for the second of a pair, whose sums were made with the first's
        pair = self._paired * dims.minimum(self.panels[1] - turn - 1, 1) * self.slices.start(self._half, 0)
        sums = self._sums + (row_number if self._sliced else second * tile.rows) * tile.panel
        for _ in k.where(self._widens):
            call_microkernel(k, tile.widened, rows, self._wide, sums, tile.panel, prefetch=prefetch, onto=part)
        for _ in k.where(k.all_of(k.negated(self._widens), k.less(second, 1))):
            call_microkernel(k, tile, rows, panel, sums, tile.panel, prefetch=prefetch, onto=part, pair=pair)
        for _ in k.where(k.less(self.slices.count - 2, part)):
            for r, c, value in stored_results(k, tile, rows.height, sums, within, p.columns):
                p.result.store(place(r, c), value)
