"""Decision trees: the walk from each root to a leaf, and the sum of the leaves' weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I32, I64, Array
from gearline.ops.base import Access, Anchor
from gearline.ops.elementwise import FUNCTIONS
from gearline.ops.reduce import Combiner, neutral

STEPS = 8  # about the length of a walk, for costs
MOST_COLUMNS = 1 << 24  # so that an offset into a block of rows fits 32 bits


@dataclass(frozen=True)
class Forest(Anchor):
    """For each row of integer `keys` and each group of trees, combines the weights of the leaves that the row reaches.

    `nodes` holds pairs of a link and a cut, and begins with the roots. A negative link is the complement of a row of
    `weights`. Any other is `child << bits | column`: the walk goes on at `child + (key[column] > cut)`.
    Group `g` has the trees from `starts[g]` up to `starts[g + 1]`, and they are combined in that order.

    The kernel checks nothing. Whoever makes the tables sees to it that all links are in range and form no cycle.
    """

    function: Combiner
    trees: int
    bits: int

    def infer(self, keys: Value, nodes: Value, weights: Value, starts: Value) -> Sequence[Type]:
        if keys.dtype not in (I32, I64) or nodes.dtype != keys.dtype or (keys.rank, nodes.shape[1:]) != (2, (2,)):
            raise ShapeError(f"keys and nodes must be matrices of one integer type, but are {keys.type}, {nodes.type}")
        return [Type(weights.dtype, (keys.shape[0], starts.shape[0] - 1, weights.shape[1]))]

    def evaluate(self, keys: Array, nodes: Array, weights: Array, starts: Array) -> Sequence[Array]:
        combine: Any = FUNCTIONS[self.function].array
        shape = (len(keys), len(starts) - 1, weights.shape[1])
        result = np.full(shape, neutral(self.function, weights.dtype), weights.dtype)
        for tree, group in enumerate(np.repeat(np.arange(shape[1]), np.diff(starts))):
            at = np.full(len(keys), tree)
            while (rows := np.flatnonzero(nodes[at, 0] >= 0)).size:
                link, cut = nodes[at[rows]].T
                at[rows] = (link >> self.bits) + (keys[rows, link & ((1 << self.bits) - 1)] > cut)
            with np.errstate(all="ignore"):
                result[:, group] = combine(result[:, group], weights[~nodes[at, 0]])
        return [result]

    def access(self, position: int) -> Access:
        return Access.DENSE

    def flops(self, *inputs: Any) -> Dim:
        keys: Value = inputs[0]
        return keys.shape[0] * self.trees * STEPS
