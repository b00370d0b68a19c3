"""A classifier's loss in one operator, so that a language model stores no logarithm for each word of its vocabulary."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dtypes import I32, I64, Array
from gearline.ops.base import Anchor, Backward, Differentiable
from gearline.ops.build import GraphBuilder
from gearline.ops.indices import checked_indices
from gearline.ops.reduce import Softmax


@dataclass(frozen=True)
class CrossEntropy(Anchor, Differentiable):
    """`-log(softmax(scores))` at each row's label. Labels are not negative, and like the result are `[..., 1]`."""

    kind = "cross_entropy"

    def infer(self, scores: Value, labels: Value) -> Sequence[Type]:
        return [Type(scores.dtype, labels.shape)]

    def evaluate(self, scores: Array, labels: Array) -> Sequence[Array]:
        (logarithms,) = Softmax(log=True).evaluate(scores)
        return [-np.take_along_axis(logarithms, checked_indices(labels, scores.ndim - 1, scores.shape[-1]), -1)]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        scores, labels = at.inputs
        *rows, classes = scores.shape
        own = b.pick(scores, *(b.iota(length, axis, scores.rank) for axis, length in enumerate(rows)), labels)
        chances = b.map("exp", b.sub(b.sub(scores, own), at.y))
        narrow = I32 if dims.at_most(classes, (1 << 31) - 1) else I64
        chosen = b.equal(b.cast(labels, narrow), b.cast(b.iota(classes), narrow))
        # A row that does not count may have an infinite loss.
        return b.where(b.equal(at.dy, 0), 0, b.mul(b.sub(chances, b.cast(chosen, scores.dtype)), at.dy))
