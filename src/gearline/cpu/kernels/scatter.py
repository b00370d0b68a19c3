"""Scatters updates into a copy of a tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gearline.codegen.builder import CHUNK_COST, Builder
from gearline.codegen.tensors import Source, Stored, broadcast_index
from gearline.cpu.kernels.loops import nest
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.ops.elementwise import FUNCTIONS
from gearline.ops.indices import checked_index
from gearline.ops.scatter import Scatter

_MOST_SHARES = 16  # of one item of the batch
_INDEX_COST = 8  # instructions to read and check an index
_STRIP = 64  # columns that a chunk takes at least, so that it has whole cache lines


def scatter(op: Scatter, k: Builder, inputs: Sequence[Source], outputs: Sequence[Stored]) -> None:
    """Each chunk copies one box of the result, and then applies in order the updates that fall into it.

    The box is a range of the first indexed axis, so that rows stay whole. Too few rows are also cut into strips.
    """
    (x, updates, *indices), (y,) = inputs, outputs
    lead, part = op.groups(x.shape, updates.shape, len(indices))
    item, rounds, lanes = x.shape[op.batch :], lead[op.batch :], k.target.lanes
    height, width = item[0] if indices else 1, part[-1] if part else 1
    search = dims.product(rounds) * _INDEX_COST  # which every chunk repeats
    work = 2 * dims.product(item) // lanes + dims.product(rounds) * (3 * dims.product(part) // lanes)
    shares = dims.maximum(dims.minimum(work // dims.maximum(2 * search, CHUNK_COST), _MOST_SHARES), 1)
    bands = dims.maximum(dims.minimum(shares, height), 1)
    strips = dims.maximum(dims.minimum(shares // bands, width // _STRIP), 1)
    for *outer, band, strip in k.grid((*x.shape[: op.batch], bands, strips), work // shares + search):
        top, bottom = k.part(height, bands, band)
        first, last = k.part(dims.ceildiv(width, _STRIP), strips, strip)
        box: list[tuple[Dim, Dim]] = [(0, length) for length in item]
        if indices:
            box[0] = top, bottom
        if strips != 1:
            box[-1] = first * _STRIP, dims.minimum(last * _STRIP, width)
        for inner in _elements(k, box):
            y.store((*outer, *inner), x.load((*outer, *inner)))
        for step in nest(k, rounds):
            given = [i.load(broadcast_index((*outer, *step), i.shape)) for i in indices]
            place = [checked_index(k, i, axis, x.shape[axis]) for axis, i in enumerate(given, op.batch)]
            for _ in k.where(k.all_of(*(k.within(row - top, bottom - top) for row in place[:1]))):
                for inner in _elements(k, box[len(indices) :]):
                    target, value = (*outer, *place, *inner), updates.load((*outer, *step, *inner))
                    if op.function is not None:
                        value = FUNCTIONS[op.function].kernel(y.load(target), value)
                    y.store(target, value)


def _elements(k: Builder, box: Sequence[tuple[Dim, Dim]]) -> Iterator[Shape]:
    """A serial loop over a range of each axis, with vectors along the last one that is longer than 1."""
    if not box:
        yield ()
        return
    loop = k.vectors if box[0] != (0, 1) and all(span == (0, 1) for span in box[1:]) else k.loop
    for i in loop(*box[0]):
        for rest in _elements(k, box[1:]):
            yield i, *rest
