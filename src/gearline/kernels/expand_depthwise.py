"""A 1 x 1 convolution and a depthwise one in one kernel.

A chunk is a band of rows and a run of panels. For each panel it writes the first result to scratch memory, inside a
frame of zeros, and slides the second convolution over that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.values import Val
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I64
from gearline.kernels.product import inlined_results, panel_columns
from gearline.kernels.tensors import Index, Sink, Stored
from gearline.kernels.tiles import Rows, RowTiles, Tile

_FEWEST_CHUNKS = 12


def expand_depthwise(
    k: Builder, x: Stored, packed: Stored, w: Stored, y: Sink, tile: Tile, between: Callable[[Index, Val], Val],
    strides: Sequence[int], dilations: Sequence[int], before: Sequence[Dim],
) -> None:  # fmt: skip
    (batch, height, width, depth), (_, out_height, out_width, channels) = x.shape, y.shape
    kernel = [dims.static(size) for size in w.shape[:2]]
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    frame_width = dims.maximum((out_width - 1) * strides[1] + reach[1], before[1] + width)
    row_bytes = max(dims.typical(frame_width * tile.panel + width * depth) * 4, 1)
    band_rows = max(k.target.l2_bytes // 2 // row_bytes // strides[0], 4 * reach[0])  # of the result
    bands, panels = dims.ceildiv(out_height, band_rows), dims.ceildiv(channels, tile.panel)
    runs = dims.minimum(dims.ceildiv(_FEWEST_CHUNKS, dims.maximum(batch * bands, 1)), panels)
    n, band, run = k.chunk(batch, bands, runs)

    first_out, last_out = k.part(out_height, bands, band)
    top = first_out * strides[0] - before[0]
    frame_rows = (last_out - first_out - 1) * strides[0] + reach[0]
    first = k.index(k.integer(dims.maximum(top, 0)), 0)
    last = k.index(k.integer(dims.maximum(dims.minimum(top + frame_rows, height), first)), 0)
    most_rows = (dims.minimum(band_rows, out_height) - 1) * strides[0] + reach[0]
    frame = k.scratch(F32, dims.maximum(most_rows, 0) * frame_width * tile.panel)
    sources, places = (k.scratch(I64, dims.maximum(most_rows, 0) * width) for _ in range(2))
    for row in k.loop(top, top + frame_rows):
        inside = k.index(k.select(k.within(row, height), k.integer(width), 0), 0)
        for edge in k.loop(frame_width - inside):
            column = dims.select(edge - before[1], edge + inside, edge)
            for c in k.vectors(tile.panel, unroll=tile.vectors):
                frame[((row - top) * frame_width + column) * tile.panel + c] = 0
        for column in k.loop(inside):
            sources[(row - first) * width + column] = k.address(x.at((n, row, column, 0)))
            places[(row - first) * width + column] = k.integer(
                ((row - top) * frame_width + before[1] + column) * tile.panel
            )

    tiles = RowTiles((last - first) * width, tile.rows)
    for number in k.loop(*k.part(panels, runs, run)):
        panel = packed.pointer + number * depth * tile.panel
        for t in k.loop(tiles.count):
            start = k.index(k.integer(tiles.start(t)), 0)
            rows = Rows(tiles.height(t), sources + start, depth)
            for r, c, value in inlined_results(k, tile, rows, panel, number, channels):
                row, column = dims.unravel(start + r, (last - first, width))
                frame[k.index(places[start + r]) + c] = between(
                    (n, first + row, column, number * tile.panel + c), value
                )
        for row in k.loop(first_out, last_out):
            for c in panel_columns(k, tile, number, channels, unroll=False):
                weights = [
                    [w.load((i, j, 0, number * tile.panel + c)) for j in range(kernel[1])] for i in range(kernel[0])
                ]
                for column in k.loop(out_width):
                    totals = []
                    for i, row_weights in enumerate(weights):
                        line = frame + ((row - first_out) * strides[0] + i * dilations[0]) * frame_width * tile.panel
                        total = k.spread(k.constant(0, F32))
                        for j, weight in enumerate(row_weights):
                            total = k.fma(
                                line[(column * strides[1] + j * dilations[1]) * tile.panel + c], weight, total
                            )
                        totals.append(total)
                    y.store((n, row, column, number * tile.panel + c), functools.reduce(Val.__add__, totals))
