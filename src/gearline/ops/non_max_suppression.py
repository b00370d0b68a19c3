"""The greedy choice at the heart of non-maximum suppression."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.graph import dims
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I64, Array
from gearline.ops.base import Access, Anchor


def overlap(a: Any, b: Any, larger: Callable[..., Any], smaller: Callable[..., Any]) -> Any:
    """Intersection over union. For arrays and `Val`s."""
    height, width = (larger(smaller(a[i + 2], b[i + 2]) - larger(a[i], b[i]), 0) for i in (0, 1))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return height * width / (first + second - height * width)


@dataclass(frozen=True)
class NonMaxSuppression(Anchor):
    """For each image and class, the positions of `count` boxes, and -1 where there are fewer.

    It takes the first of the boxes with the highest score, drops those that overlap it, and starts again. The inputs
    are the boxes `[images, n, 4]` as their low and then their high corner, the scores `[images, classes, n]`, and three
    scalars: the score to exceed, the greatest overlap allowed, and how many boxes to take at most. Nothing is sorted,
    since few boxes exceed that score.
    """

    kind = "suppress"
    takes_epilogue = False

    count: Dim
    inclusive: bool  # whether to reach the score is enough, so that minus infinity excludes none

    def access(self, position: int) -> Access:
        return Access.ROWS if position == 1 else Access.OFTEN

    def passes(self, score: Any, least: Any) -> Any:
        return score >= least if self.inclusive else score > least

    def infer(self, boxes: Value, scores: Value, *scalars: Value) -> Sequence[Type]:
        images, classes, n = scores.shape
        wanted = [Type(F32, (images, n, 4)), Type(F32, scores.shape), Type(F32, ()), Type(F32, ()), Type(I64, ())]
        if (given := [x.type for x in (boxes, scores, *scalars)]) != wanted:
            raise ShapeError(f"the inputs must be {', '.join(map(str, wanted))}, but are {', '.join(map(str, given))}")
        return [Type(I64, (images, classes, self.count))]

    def evaluate(self, boxes: Array, scores: Array, least: Array, allowed: Array, most: Array) -> Sequence[Array]:
        chosen = np.full((*scores.shape[:2], dims.static(self.count)), -1, I64)
        for image, label in np.ndindex(scores.shape[:2]):
            left = np.flatnonzero(self.passes(scores[image, label], least))
            left = left[np.argsort(-scores[image, label, left], kind="stable")]
            for place in range(min(int(most), chosen.shape[2])):
                if not left.size:
                    break
                chosen[image, label, place], left = (best := left[0]), left[1:]
                with np.errstate(all="ignore"):
                    left = left[~(overlap(boxes[image, left].T, boxes[image, best], np.maximum, np.minimum) > allowed)]
        return [chosen]
