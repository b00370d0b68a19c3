"""A stable sort."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.graph import dims
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I64, Array, is_integer
from gearline.ops.base import Access, Anchor


@dataclass(frozen=True)
class Argsort(Anchor):
    """For integers of shape `[..., n, width]`: the positions of the first `count` of the `n` rows in ascending order.

    Rows compare as words do in a dictionary, and equal ones keep their order. `count` must not exceed `n`.
    It takes `O(n log count)` comparisons.
    """

    count: Dim

    def infer(self, keys: Value) -> Sequence[Type]:
        if not is_integer(keys.dtype) or keys.rank < 2:
            raise ShapeError(f"the keys must be integers with at least two axes, but are {keys.type}")
        return [Type(I64, (*keys.shape[:-2], self.count))]

    def evaluate(self, keys: Array) -> Sequence[Array]:
        columns = np.moveaxis(keys, -1, 0)[::-1]
        order = np.lexsort(columns) if len(columns) else np.indices(keys.shape[:-1])[-1]
        return [order[..., : dims.static(self.count)].astype(I64)]

    def access(self, position: int) -> Access:
        return Access.STRIDED
