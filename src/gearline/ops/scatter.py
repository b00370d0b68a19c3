"""Writes at indices that come from data. Each index is checked, and a negative one counts from the end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.codegen.builder import Builder
from gearline.graph import dims
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Shape
from gearline.graph.dtypes import Array
from gearline.kernels.loops import nest
from gearline.kernels.tensors import Source, Stored, broadcast_index
from gearline.ops.base import Anchor
from gearline.ops.elementwise import FUNCTIONS, broadcast_shapes
from gearline.ops.gather import checked_index, checked_indices, require_integers
from gearline.ops.reduce import Combiner, Reduce


@dataclass(frozen=True)
class Scatter(Anchor):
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

    def lower(self, k: Builder, inputs: Sequence[Source], outputs: Sequence[Stored]) -> None:
        (x, updates, *indices), (y,) = inputs, outputs
        lead, part = self._groups(x.shape, updates.shape, len(indices))
        item, rounds = x.shape[self.batch :], lead[self.batch :]
        cost = dims.product(item) // 4 + dims.product(rounds) * (dims.product(part) // 4 + 8)
        for outer in k.grid(x.shape[: self.batch], cost):
            for inner in _elements(k, item):
                y.store((*outer, *inner), x.load((*outer, *inner)))
            for step in nest(k, rounds):
                given = [i.load(broadcast_index((*outer, *step), i.shape)) for i in indices]
                place = [checked_index(k, i, axis, x.shape[axis]) for axis, i in enumerate(given, self.batch)]
                for inner in _elements(k, part):
                    target, value = (*outer, *place, *inner), updates.load((*outer, *step, *inner))
                    if self.function is not None:
                        value = FUNCTIONS[self.function].kernel(y.load(target), value)
                    y.store(target, value)


def _elements(k: Builder, shape: Shape) -> Iterator[Shape]:
    """A serial loop over all indices of a shape, with vectors along its last axis that is longer than 1."""
    if not shape or shape[-1] == 1:
        yield from ((*index, 0) for index in _elements(k, shape[:-1])) if shape else [()]
        return
    for outer in nest(k, shape[:-1]):
        for i in k.vectors(shape[-1]):
            yield *outer, i
