"""The shapes of tensors that hold something for each token of a padded batch, and of their packed forms.

A packed form is the same tensor with a batch of 1, and with the count of all tokens as its sequence.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gearline.graph import dims
from gearline.graph.core import Node, Op, Value
from gearline.graph.dims import Dim, Shape
from gearline.ops.build import GraphBuilder
from gearline.ops.movement import Reshape, Transpose
from gearline.passes.axes import Place, follow
from gearline.passes.lineage import Repad


class Spot(NamedTuple):
    """Where a tensor has the tokens' rows and positions. A batch that is always 1 has no place."""

    row: Place | None
    position: Place

    @property
    def axes(self) -> set[int]:
        return {place.axis for place in self if place is not None}


class _Factors(NamedTuple):
    """A shape in which the batch and the sequence are axes of their own, and the order that brings those first."""

    shape: Shape
    order: tuple[int, ...]

    def resized(self, batch: Dim, length: Dim) -> Shape:
        return tuple({self.order[0]: batch, self.order[1]: length}.get(i, n) for i, n in enumerate(self.shape))


@dataclass(frozen=True)
class Grid:
    """The positions of a padded batch."""

    batch: Dim
    length: Dim

    @property
    def shape(self) -> Shape:
        return self.batch, self.length

    def spot(self, row: Place, position: Place) -> Spot:
        return Spot(None if self.batch == 1 else row, position)

    def likely_spot(self, x: Value) -> Spot | None:
        """Where the rows of a product's input seem to have the tokens. A wrong guess is safe: it only fails later."""
        if x.shape[:-1] == (self.batch * self.length,):
            merged = x.made_by(Reshape)
            if x.producer and merged and merged[1][0].rank > 2 and (earlier := self.likely_spot(merged[1][0])):
                return self.follow(x.producer, 0, earlier)
            return self.spot(Place(0), Place(0, self.batch))
        if x.shape[:-1][:2] == self.shape:
            return self.spot(Place(0), Place(1))
        return self.spot(Place(1), Place(0)) if x.shape[:-1][:2] == self.shape[::-1] else None

    def follow(self, node: Node, position: int, spot: Spot) -> Spot | None:
        """The spot in a node's result, if the node keeps apart the tokens that an input has at `spot`."""
        row, along = spot.row and follow(node, position, spot.row, self.batch), spot.position
        if (spot.row and not row) or not (found := follow(node, position, along, self.length)):
            return None
        return Spot(row, found)

    def packed_shape(self, shape: Shape, spot: Spot, tokens: Dim) -> Shape:
        lengths = list(shape)
        for place, old, new in zip(spot, self.shape, (1, tokens), strict=True):
            if place:
                lengths[place.axis] = _quotient(lengths[place.axis], old) * new
        return tuple(lengths)

    def tokens_first(self, b: GraphBuilder, x: Value, padded: Shape, spot: Spot, front: Shape) -> Value:
        """`x` as `[*front, ...]`. It is a tensor of the shape `padded`, or its packed form, whose grid is `front`."""
        factors = self._factors(padded, spot)
        return b.transpose(b.reshape(x, factors.resized(*front)), factors.order)

    def put_back(self, b: GraphBuilder, x: Value, padded: Shape, spot: Spot, shape: Shape) -> Value:
        """Undoes `tokens_first`, and gives this `shape`."""
        return b.reshape(b.transpose(x, Transpose(self._factors(padded, spot).order).inverse), shape)

    def padding_moves(self, padded: Shape, spot: Spot, tokens: Dim) -> tuple[Op, ...]:
        """For diagnostics: the moves that take a packed form back to the shape `padded`."""
        if spot == (Place(0), Place(1)) and padded[:2] == self.shape:
            return (Repad(),)
        factors = self._factors(padded, spot)
        order = Transpose(factors.order)
        return Reshape(factors.resized(1, tokens)), order, Repad(), Transpose(order.inverse), Reshape(padded)

    def _factors(self, shape: Shape, spot: Spot) -> _Factors:
        lengths: list[Dim] = [] if spot.row else [1]
        found = [0, 0]
        for axis, total in enumerate(shape):
            here = [(n, place) for n, place in enumerate(spot) if place and place.axis == axis]
            if len(here) == 2 and dims.exact_quotient(here[1][1].outer, here[0][1].outer * self.batch) is None:
                here.reverse()
            done: Dim = 1
            for n, place in here:
                lengths += [gap] if (gap := _quotient(place.outer, done)) != 1 else []
                found[n], done = len(lengths), place.outer * self.shape[n]
                lengths.append(self.shape[n])
            lengths += [rest] if (rest := _quotient(total, done)) != 1 or not here else []
        return _Factors(tuple(lengths), (*found, *(i for i in range(len(lengths)) if i not in found)))


def _quotient(a: Dim, b: Dim) -> Dim:
    quotient = dims.exact_quotient(a, b)
    assert quotient is not None
    return quotient
