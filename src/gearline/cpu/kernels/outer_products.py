"""The gradient of a layer's weights, as a sum of outer products: one for each token, or each pixel of the result.

Both operands are packed in panels along their channels, so neither is transposed. The microkernel takes a tile's rows
from neighbouring channels of the left one, at a place that a table gives for each step. All taps of a convolution read
the same panels at other offsets, so its patches are never copied out.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

from gearline.codegen.builder import CACHE_LINE, THREADS, Builder, Routine, routine
from gearline.codegen.memory import Memory
from gearline.codegen.tensors import Stored
from gearline.codegen.values import Pointer
from gearline.cpu.kernels.dot import dot
from gearline.cpu.kernels.microkernel import RowTiles, Tile
from gearline.cpu.primitives import set_flushing
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, I64
from gearline.ops.products import Conv
from gearline.target import Target

_SLICE_BYTES = 1 / 8  # of the cache, for the steps of one panel that are summed at a time
_BLOCK = 256  # rows of the result in a chunk
_RUN = 2  # panels in a chunk
_CHUNKS_A_THREAD = 4


@dataclass(frozen=True)
class Bands:
    """How the rows of the result are cut into *bands*, whose channels lie side by side in the left operand.

    A band is one tap of one panel. If one panel has all channels, a row of the kernel is `merged` into one band.
    """

    conv: Conv  # without padding
    kernel: tuple[int, ...]
    channels: int
    width: int  # of the left operand's panels

    @property
    def merged(self) -> bool:
        return self.width == self.channels and self.conv.dilations[-1:] == (1,)

    @property
    def grid(self) -> Shape:
        return (1, *self.kernel[:-1], 1) if self.merged else (dims.ceildiv(self.channels, self.width), *self.kernel)

    @property
    def height(self) -> int:
        return self.width * (self.kernel[-1] if self.merged else 1)

    @property
    def rows(self) -> Shape:
        """The result's axes before its columns. Channels come first if they can, as in a file's weights."""
        return (*self.kernel, self.channels) if self.merged else (self.channels, *self.kernel)

    def blocks(self, panels: Dim) -> tuple[Dim, Dim]:
        """The fewest blocks of bands and runs of panels that the cache allows."""
        return dims.ceildiv(dims.product(self.grid), max(_BLOCK // self.height, 1)), dims.ceildiv(panels, _RUN)


def outer_products(k: Builder, tile: Tile, bands: Bands, image: Shape, x: Stored, dy: Stored, y: Stored) -> None:
    """`x` has the pixels of images of this size. `y` gets the sums of each part of the steps, on its first axis."""
    conv, step, parts, (panels, steps, *_) = bands.conv, tile.operands.step, y.shape[0], dy.shape
    results, count = conv.lengths(image, bands.kernel), dims.product(bands.grid)
    blocks, runs = bands.blocks(panels)
    blocks = dims.minimum(dims.maximum(blocks, dims.ceildiv(THREADS * _CHUNKS_A_THREAD, runs * parts)), count)
    part, block, run = k.chunk(parts, blocks, runs)
    most = int(k.target.l2_bytes * _SLICE_BYTES) // (4 * max(tile.panel, bands.width))
    offsets, (first, stop) = k.scratch(I64, most), k.part(steps, parts, part)
    item, *pitches = (n * bands.width for n in dims.dense_strides((1, *image)))
    for number in k.loop(dims.maximum(dims.ceildiv(stop - first, most), 1)):
        start = first + number * most
        length = k.index(k.integer(dims.minimum(stop - start, most)), 0)
        for i in k.loop(length):
            place = k.index(k.integer(start + i), 0)
            batch, pixel = place // (area := dims.product(results)), dims.unravel(place % area, results)
            corner = [n * stride for n, stride in zip(pixel, conv.strides, strict=True)]
            offsets[i] = k.integer(batch * item + dims.dot(corner, pitches))
        for band in k.loop(*k.part(count, blocks, block)):
            own, *tap = dims.unravel(k.index(k.integer(band), 0, below=count), bands.grid)
            reach = [t * dilation for t, dilation in zip(tap, conv.dilations, strict=True)]
            left = x.at((own, 0, 0, 0)).view(step) + dims.dot(reach, pitches)
            channel, stride = own * bands.width, y.strides[-2 if bands.merged else 1]
            out = y.at((part, *tap, 0, 0) if bands.merged else (part, channel, *tap, 0))
            whole = bands.merged or bands.channels % bands.width == 0
            tiles = RowTiles(bands.height if whole else dims.minimum(bands.channels - channel, bands.width), tile.rows)
            for panel in k.loop(*k.part(panels, runs, run)):
                right = dy.at((panel, start, 0, 0)).view(step)
                for t in k.loop(tiles.count):
                    top = k.index(k.integer(tiles.start(t)), 0)
                    sums = out + (top * stride + panel * tile.panel)
                    shared = _microkernel(k.target, tile)
                    k.run(shared, tiles.height(t), left + top, offsets, length, right, sums, stride, number)


@functools.cache
def _microkernel(target: Target, tile: Tile) -> Routine:
    def body(
        k: Memory, height: Dim, left: Pointer, offsets: Pointer, steps: Dim, panel: Pointer, out: Pointer, stride: Dim,
        onto: Dim,
    ) -> None:  # fmt: skip
        columns = [v * tile.lanes + k.lane for v in range(tile.vectors)]
        set_flushing(k, on=True)
        for n in range(1, tile.rows + 1):
            with k.when(k.integer(height).eq(n)):
                sums = [[k.variable(k.constant(0, F32, tile.lanes)) for _ in columns] for _ in range(n)]
                for r, v in itertools.product(range(n), range(0, tile.panel, CACHE_LINE // F32.itemsize)):
                    k.prefetch(out + (r * stride + v), level=2)  # a gradient was last touched a whole step ago
                for i in k.loop(steps):
                    rows, weights = left + k.index(offsets[i]), [panel[i * tile.panel + c] for c in columns]
                    for r, totals in enumerate(sums):
                        factor = rows[r]
                        for total, w in zip(totals, weights, strict=True):
                            total.set(k.pin(dot(total.get(), factor, w, tile.operands.rows)))
                places = [
                    (r * stride + c, total) for r, row in enumerate(sums) for c, total in zip(columns, row, strict=True)
                ]
                with k.when(k.integer(onto).ne(0)):
                    for place, total in places:
                        total += out[place]
                for place, total in places:
                    out[place] = total.get()
        set_flushing(k, on=False)

    step = tile.operands.step
    name = f"outer_{tile.rows}x{tile.panel}_{tile.operands}"
    return routine(name, target, (None, step, I64, None, step, F32, None, None), body)
