"""Two products in turn on each tile of rows, so that the second finds the first one's result in the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Stored
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.gemm import stored_results
from gearline.cpu.kernels.microkernel import Prefetch, Rows, RowTiles, Tile, call_microkernel
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I64, U8


class Layer(NamedTuple):
    weights: Pointer
    after: Callable[[Index, Val], Val]
    result: Stored


def pointwise_pair(k: Builder, tile: Tile, x: Stored, first: Layer, second: Layer) -> None:
    pixels, (depth, wide, narrow) = x.shape[:-1], (each.shape[-1] for each in (x, first.result, second.result))
    tiles = RowTiles(dims.product(pixels), tile.rows)
    table, sums = k.local(I64, tile.rows), k.local(F32, tile.rows * tile.panel)
    for (t,) in k.grid((tiles.count,), tile.rows * wide * (depth + narrow) // tile.lanes):
        start, height = (k.index(k.integer(n), 0) for n in (tiles.start(t), tiles.height(t)))

        def row_of(tensor: Stored, row: Dim) -> Pointer:
            return tensor.at((*dims.unravel(start + row, pixels), 0))

        for source, layer in (x, first), (first.result, second):
            steps, columns = source.shape[-1], layer.result.shape[-1]
            panels = dims.ceildiv(columns, tile.panel)
            for row in k.loop(height):
                table[row] = k.address(row_of(source, row))
            for number in k.loop(panels):  # each fetches its share of the source's next tile
                pace = dims.ceildiv(tile.rows * steps * F32.itemsize, steps * panels)
                prefetch = Prefetch((row_of(source, 0) + height * steps).view(U8) + number * steps * pace, pace)
                panel = layer.weights + number * tile.words(steps)
                call_microkernel(k, tile, Rows(height, table, steps), panel, sums, tile.panel, prefetch=prefetch)
                for r, c, value in stored_results(k, tile, height, sums, number, columns):
                    index = *dims.unravel(start + r, pixels), number * tile.panel + c
                    layer.result.store(index, layer.after(index, value))
