"""Writes at indices that come from data. Each index is checked, and a negative one counts from the end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gearline.codegen.builder import CHUNK_COST, Builder
from gearline.graph import dims
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import I64, Array
from gearline.kernels.loops import nest
from gearline.kernels.tensors import Source, Stored, broadcast_index
from gearline.ops.base import Anchor, Backward, Differentiable
from gearline.ops.elementwise import FUNCTIONS, broadcast_shapes
from gearline.ops.indices import checked_index, checked_indices, require_integers
from gearline.ops.reduce import Combiner, Reduce, term_gradients

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder

_MOST_SHARES = 16  # of one item of the batch
_INDEX_COST = 8  # instructions to read and check an index
_STRIP = 64  # columns that a chunk takes at least, so that it has whole cache lines


@dataclass(frozen=True)
class Scatter(Anchor, Differentiable):
    """A copy of `x` in which `x[..., i, j, ...]` is replaced by `updates`, or combined with them by `function`.

    The inputs are `x`, `updates`, and an index tensor for each of some axes after the first `batch`. `updates` has the
    shape `(*batch axes, *any axes, *axes of x that are not indexed)`, and the indices broadcast to the first two
    groups. Updates apply in row-major order, so the result is the same on any number of threads.
    """

    streams = False

    function: Combiner | None = None
    batch: int = 0

    def _groups(self, x: Shape, updates: Shape, indexed: int) -> tuple[Shape, Shape]:
        """The shape to which the indices broadcast, and that of the part of `x` which one index selects."""
        part = x[self.batch + indexed :]
        return updates[: len(updates) - len(part)], part

    def infer(self, x: Value, updates: Value, *indices: Value) -> Sequence[Type]:
        require_integers(*indices)
        if self.function is not None:
            Reduce(self.function, ()).infer(x)  # the same types combine
        lead, part = self._groups(x.shape, updates.shape, len(indices))
        if (
            self.batch + len(indices) > x.rank
            or updates.type != Type(x.dtype, lead + part)
            or lead[: self.batch] != x.shape[: self.batch]
            or broadcast_shapes(lead, *(i.shape for i in indices)) != lead
        ):
            raise ShapeError(f"the updates {updates.type} do not fit the data {x.type} and the indices")
        return [x.tensor]

    def evaluate(self, x: Array, updates: Array, *indices: Array) -> Sequence[Array]:
        lead: Any = self._groups(x.shape, updates.shape, len(indices))[0]
        checked = (checked_indices(np.broadcast_to(i, lead), a, x.shape[a]) for a, i in enumerate(indices, self.batch))
        # A new first axis gives the places the shape `lead` even when there are no indices.
        places = np.zeros(lead, np.intp), *np.indices(lead, sparse=True)[: self.batch], *checked
        result = x.copy()
        if self.function is None:
            result[None][places] = updates
        else:
            ufunc: Any = FUNCTIONS[self.function].array
            with np.errstate(all="ignore"):
                ufunc.at(result[None], places, updates)
        return [result]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        x, updates, *indices = at.inputs
        lead, part = self._groups(x.shape, updates.shape, len(indices))
        places = [*(b.iota(n, axis, len(lead)) for axis, n in enumerate(lead[: self.batch])), *indices]

        def read(whole: Value) -> Value:
            """What each update finds at its place."""
            return b.pick(whole, *places) if places else whole

        if self.function is None and position == 0:
            return b.emit(self, at.dy, b.full(updates.shape, 0, x.dtype), *indices)
        if self.function is None:  # of the updates for one place, only the last counts
            turns = b.reshape(b.iota(dims.product(lead)), lead)
            last = b.emit(self, b.full(x.shape[: len(places)], 0, I64), turns, *indices)
            return b.where(b.reshape(b.equal(read(last), turns), lead + (1,) * len(part)), read(at.dy), 0)
        if self.function == "add":
            return b.expand(read(at.dy), updates.shape) if position else at.dy

        def combine(function: Combiner, terms: Sequence[Value]) -> Value:
            return b.emit(Scatter(function, self.batch), *terms, *indices)

        return term_gradients(b, self.function, at, [x, updates], combine, lambda whole: [whole, read(whole)])[position]

    def lower(self, k: Builder, inputs: Sequence[Source], outputs: Sequence[Stored]) -> None:
        """A chunk owns a box of the result. It copies that, and then applies in order the updates that fall into it.

        The box is a range of the first indexed axis, so that rows stay whole. Too few rows are also cut into strips.
        """
        (x, updates, *indices), (y,) = inputs, outputs
        lead, part = self._groups(x.shape, updates.shape, len(indices))
        item, rounds, lanes = x.shape[self.batch :], lead[self.batch :], k.target.lanes
        height, width = item[0] if indices else 1, part[-1] if part else 1
        search = dims.product(rounds) * _INDEX_COST  # which every chunk repeats
        work = 2 * dims.product(item) // lanes + dims.product(rounds) * (3 * dims.product(part) // lanes)
        shares = dims.maximum(dims.minimum(work // dims.maximum(2 * search, CHUNK_COST), _MOST_SHARES), 1)
        bands = dims.maximum(dims.minimum(shares, height), 1)
        strips = dims.maximum(dims.minimum(shares // bands, width // _STRIP), 1)
        for *outer, band, strip in k.grid((*x.shape[: self.batch], bands, strips), work // shares + search):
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
                place = [checked_index(k, i, axis, x.shape[axis]) for axis, i in enumerate(given, self.batch)]
                for _ in k.where(k.all_of(*(k.within(row - top, bottom - top) for row in place[:1]))):
                    for inner in _elements(k, box[len(indices) :]):
                        target, value = (*outer, *place, *inner), updates.load((*outer, *step, *inner))
                        if self.function is not None:
                            value = FUNCTIONS[self.function].kernel(y.load(target), value)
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
