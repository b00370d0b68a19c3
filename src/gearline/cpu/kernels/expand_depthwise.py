"""One kernel for a convolution (the *expansion*), a depthwise one or a pool, and perhaps a 1 x 1 *projection*.

A chunk is a band of rows and a run of panels. For each panel it writes the first result to scratch memory, inside a
frame of padding, and slides the window over that. With a third convolution a chunk has all the panels, and
keeps the second result in scratch memory too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gearline.codegen.builder import THREADS, Builder
from gearline.codegen.tensors import Index, Sink
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.depthwise import Pixels, Window, run_length
from gearline.cpu.kernels.gemm import inlined_results, panel_columns, stored_results
from gearline.cpu.kernels.microkernel import Prefetch, Rows, RowTiles, Tile, call_microkernel
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, I64

_CHUNKS_A_THREAD = 6
_LOWEST_BAND = 7  # rows. Neighbouring bands both compute the rows between them.

Steps = Callable[[Index, Val], Val]  # what happens to an element between two convolutions


@dataclass(frozen=True)
class Expansion:
    tile: Tile
    weights: Pointer
    shape: Shape  # of its result
    taps: int
    depth: Dim
    addresses: Callable[[Index], Iterator[tuple[Dim, Val]]]  # each tap of a pixel, and where its elements are
    after: Steps


@dataclass(frozen=True)
class Projection:
    tile: Tile
    weights: Pointer
    before: Steps


def expand_depthwise(k: Builder, first: Expansion, window: Window, last: Projection | None, y: Sink) -> None:
    (batch, _, width, channels), (_, out_height, out_width, _) = first.shape, y.shape
    frame_width = dims.maximum(
        window.span(1, dims.round_up(out_width, run_length(out_width))), window.conv.before[1] + width
    )
    wide_row = out_width * channels if last else 0
    kept = (frame_width * first.tile.panel + width * first.depth) * window.conv.strides[0] + wide_row  # for each row
    tallest = max(k.target.l2_bytes // 2 // max(dims.typical(kept) * F32.itemsize, 1), _LOWEST_BAND)
    bands, each = dims.ceildiv(out_height, tallest), dims.ceildiv(THREADS, dims.maximum(batch, 1))
    panels, wanted = dims.ceildiv(channels, first.tile.panel), THREADS * _CHUNKS_A_THREAD
    lowest = 2 if last or dims.at_most(panels, 2) else _LOWEST_BAND  # where threads can share little else
    # Equally many for each thread, which then finds its rows of the layer before in its own cache.
    bands = dims.maximum(bands, dims.minimum(dims.ceildiv(bands, each) * each, out_height // lowest))
    runs = 1 if last else dims.minimum(dims.ceildiv(wanted, dims.maximum(batch * bands, 1)), panels)
    n, band, run = k.chunk(batch, bands, runs)

    (top, bottom), most_rows = k.part(out_height, bands, band), dims.minimum(tallest, out_height)
    frame = _Frame(k, first, window, n, top, bottom, most_rows, frame_width)
    wide = k.scratch(F32, most_rows * wide_row)
    for number in k.loop(*k.part(panels, runs, run)):
        frame.fill(number)
        for row, column, c, value in frame.slide(number, out_width):
            if last:
                wide[((row - top) * out_width + column) * channels + c] = last.before((n, row, column, c), value)
            else:
                y.store((n, row, column, c), value)
    if last:
        for pixel, c, value in _project(k, last, wide, (bottom - top) * out_width, channels, y.shape[3]):
            row, column = dims.unravel(pixel, (bottom - top, out_width))
            y.store((n, top + row, column, c), value)


class _Frame:
    """A padded band of one panel of the expansion, from which result rows `top` to `bottom` are computed."""

    def __init__(
        self, k: Builder, first: Expansion, window: Window, n: Dim, top: Dim, bottom: Dim, most_rows: Dim, width: Dim
    ) -> None:
        self._k, self._first, self._window, self._n, self._rows, self._width = k, first, window, n, (top, bottom), width
        (_, height, inner, _), left, tile = first.shape, window.conv.before[1], first.tile
        start = top * window.conv.strides[0] - window.conv.before[0]
        stop, most = start + window.span(0, bottom - top), dims.maximum(window.span(0, most_rows), 0)
        self._start = k.index(k.integer(dims.maximum(start, 0)), 0)
        self._count = k.index(k.integer(dims.maximum(dims.minimum(stop, height) - self._start, 0)), 0)
        self._values = k.scratch(F32, most * width * tile.panel)
        self._sources, self._places = k.scratch(I64, most * inner * first.taps), k.scratch(I64, most * inner)
        for row in k.loop(start, stop):
            inside, line = k.index(k.select(k.within(row, height), k.integer(inner), 0), 0), (row - start) * width
            for edge in k.loop(width - inside):
                column = dims.select(edge - left, edge + inside, edge)
                for c in k.vectors(tile.panel, unroll=tile.vectors):
                    self._values[(line + column) * tile.panel + c] = window.fill
            for column in k.loop(inside):
                pixel = (row - self._start) * inner + column
                self._places[pixel] = k.integer((line + left + column) * tile.panel)
                for tap, address in first.addresses((n, row, column)):
                    self._sources[pixel * first.taps + tap] = address

    def fill(self, number: Dim) -> None:
        k, first, tile = self._k, self._first, self._first.tile
        (_, _, width, channels), steps = first.shape, first.taps * first.depth
        tiles, panel = RowTiles(self._count * width, tile.rows), first.weights + number * tile.words(steps)
        for t in k.loop(tiles.count):
            start = k.index(k.integer(tiles.start(t)), 0)
            rows = Rows(tiles.height(t), self._sources + start * first.taps, first.depth, first.taps, first.taps)
            prefetch = (
                Prefetch.share(k, tile, panel + tile.words(steps), steps, t, tiles.count) if _far(k, first) else None
            )
            for r, c, value in inlined_results(k, tile, rows, panel, number, channels, prefetch):
                row, column = dims.unravel(start + r, (self._count, width))
                index = self._n, self._start + row, column, number * tile.panel + c
                self._values[k.index(self._places[start + r]) + c] = first.after(index, value)

    def slide(self, number: Dim, width: Dim) -> Iterator[tuple[Dim, Dim, Dim, Val]]:
        """Loops over the results: each with its row, its column and its varying channel."""
        k, window, tile = self._k, self._window, self._first.tile
        (down, along), gap, run = window.conv.strides, window.conv.dilations[0], run_length(width)
        for row in k.loop(*self._rows):
            for first in k.loop(0, width, run):
                for c in panel_columns(k, tile, number, self._first.shape[3], unroll=False):

                    def rows() -> Iterator[tuple[Shape, Pixels]]:
                        for i in k.loop(window.kernel[0]):
                            start = ((row - self._rows[0]) * down + i * gap) * self._width + first * along
                            yield (i,), lambda j: self._values[(start + j) * tile.panel + c]

                    result = window.sums(k, run, channel := number * tile.panel + c, rows())
                    for j in k.loop(run if width % run == 0 else dims.minimum(width - first, run)):
                        yield row, first + j, channel, result(j)


def _far(k: Builder, first: Expansion) -> bool:
    """Whether there are enough weights for prefetching them to pay."""
    return dims.typical(first.taps * first.depth * first.shape[3]) * F32.itemsize > k.target.l2_bytes // 8


def _project(
    k: Builder, last: Projection, x: Pointer, pixels: Dim, depth: Dim, columns: Dim
) -> Iterator[tuple[Dim, Dim, Val]]:
    tile, tiles = last.tile, RowTiles(pixels, last.tile.rows)
    table, sums = k.local(I64, tile.rows), k.local(F32, tile.rows * tile.panel)
    for t in k.loop(tiles.count):
        start = k.index(k.integer(tiles.start(t)), 0)
        for row in range(tile.rows):
            table[row] = k.address(x + (start + row) * depth)
        for number in k.loop(dims.ceildiv(columns, tile.panel)):
            panel = last.weights + number * tile.words(depth)
            call_microkernel(k, tile, Rows(tiles.height(t), table, depth), panel, sums, tile.panel, flush=False)
            for r, c, value in stored_results(k, tile, tiles.height(t), sums, number, columns):
                yield start + r, number * tile.panel + c, value
