"""Scatters: writes at indices that come from data. Each index is checked, and a negative one counts from the end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gearline.graph import dims
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Shape
from gearline.graph.dtypes import I64, Array
from gearline.ops.base import Anchor, Backward, Differentiable
from gearline.ops.elementwise import FUNCTIONS, broadcast_shapes
from gearline.ops.indices import checked_indices, require_integers
from gearline.ops.reduce import Combiner, Reduce, term_gradients

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder


@dataclass(frozen=True)
class Scatter(Anchor, Differentiable):
    """A copy of `x` in which `x[..., i, j, ...]` is replaced by `updates`, or combined with them by `function`.

    The inputs are `x`, `updates`, and an index tensor for each of some axes after the first `batch`. `updates` has the
    shape `(*batch axes, *any axes, *axes of x that are not indexed)`, and the indices broadcast to the first two
    groups. Updates apply in row-major order, so the result is the same on any number of threads.
    """

    takes_epilogue = False

    function: Combiner | None = None
    batch: int = 0

    def groups(self, x: Shape, updates: Shape, indexed: int) -> tuple[Shape, Shape]:
        """The shape to which the indices broadcast, and that of the part of `x` which one index selects."""
        part = x[self.batch + indexed :]
        return updates[: len(updates) - len(part)], part

    def infer(self, x: Value, updates: Value, *indices: Value) -> Sequence[Type]:
        require_integers(*indices)
        if self.function is not None:
            Reduce(self.function, ()).infer(x)  # the same types combine
        lead, part = self.groups(x.shape, updates.shape, len(indices))
        if (
            self.batch + len(indices) > x.rank
            or updates.type != Type(x.dtype, lead + part)
            or lead[: self.batch] != x.shape[: self.batch]
            or broadcast_shapes(lead, *(i.shape for i in indices)) != lead
        ):
            raise ShapeError(f"the updates {updates.type} do not fit the data {x.type} and the indices")
        return [x.tensor]

    def evaluate(self, x: Array, updates: Array, *indices: Array) -> Sequence[Array]:
        lead: Any = self.groups(x.shape, updates.shape, len(indices))[0]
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
        lead, part = self.groups(x.shape, updates.shape, len(indices))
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
