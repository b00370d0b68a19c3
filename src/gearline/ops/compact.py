"""The positions of the elements that are true."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I64, Array
from gearline.ops.base import Access, Anchor

BLOCK = 1024  # elements of the mask that share a running count


@dataclass(frozen=True)
class Compact(Anchor):
    """`numpy.flatnonzero` of a vector of bool, of which `count` elements are true.

    The second input says, for each `BLOCK` of the vector, how many are true before it. So blocks can run in any order.
    """

    takes_epilogue = False

    count: Dim

    def access(self, position: int) -> Access:
        return Access.DENSE

    def infer(self, mask: Value, starts: Value) -> Sequence[Type]:
        return [Type(I64, (self.count,))]

    def evaluate(self, mask: Array, starts: Array) -> Sequence[Array]:
        return [np.flatnonzero(mask).astype(I64)]
