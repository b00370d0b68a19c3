"""The product of a few rows and a large matrix that is not packed. It is read once, in the order in which it lies.

The sums stay in the cache, and take a few rows of the matrix at a time. Each is the microkernel's chain of
multiply-adds over one slice of the depth, so a row has the same bits as among many.
"""

from __future__ import annotations

from gearline.codegen.builder import THREADS, Builder
from gearline.codegen.tensors import Sink, Stored
from gearline.cpu.kernels.loops import nest
from gearline.cpu.primitives import set_flushing
from gearline.graph import dims
from gearline.graph.dims import Dim

_STEPS = 8  # rows of the matrix that are read side by side
_SUMS = 1 << 12  # in a chunk
_CHUNKS_A_THREAD = 2


def streaming_product(k: Builder, x: Stored, w: Stored, y: Sink, length: Dim) -> None:
    """`y` gets the sums of each slice of `length` steps, along its first axis."""
    (slices, *rows, columns), lanes, depth = y.shape, k.target.lanes, w.shape[0]
    vectors, widest = dims.ceildiv(columns, lanes), max(_SUMS // lanes // int(dims.bounds(dims.product(rows))[1]), 1)
    wanted = dims.maximum(dims.ceildiv(vectors, widest), dims.ceildiv(_CHUNKS_A_THREAD * THREADS, slices))
    part, run = k.chunk(slices, runs := dims.minimum(wanted, vectors))
    first, stop = (n * lanes for n in k.part(vectors, runs, run))
    width = stop - first if columns % lanes == 0 else dims.minimum(stop, columns) - first
    pitches = [n * (widest + 1) * lanes for n in dims.dense_strides(rows)]
    sums = k.scratch(y.dtype, dims.product(rows) * (widest + 1) * lanes)

    def add(step: Dim, count: int) -> None:
        for column in k.vectors(width):
            weights = [w.load((step + i, first + column)) for i in range(count)]
            for row in nest(k, rows):
                with k.unmasked():
                    total = sums[place := dims.dot(row, pitches) + column]
                    for i, weight in enumerate(weights):
                        total = k.fma(k.spread(x.load((*row, step + i))), weight, total)
                    sums[place] = total

    for row in nest(k, rows):
        for column in k.vectors(stop - first):
            sums[dims.dot(row, pitches) + column] = 0
    start, count = part * length, dims.minimum(depth - part * length, length)
    set_flushing(k, on=True)
    for block in k.loop(count // _STEPS):
        add(start + block * _STEPS, _STEPS)
    for step in k.loop(count // _STEPS * _STEPS, count) if depth % _STEPS != 0 else ():
        add(start + step, 1)
    set_flushing(k, on=False)
    for row in nest(k, rows):
        for column in k.vectors(width):
            y.store((part, *row, first + column), sums[dims.dot(row, pitches) + column])
