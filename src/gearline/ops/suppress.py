"""The greedy choice at the heart of non-maximum suppression."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.values import Val
from gearline.graph import dims
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I32, I64, Array, highest, lowest
from gearline.kernels.rows import fold_row
from gearline.ops.base import Access, Anchor

_GONE = lowest(I32)


def _overlap(a: Any, b: Any, larger: Callable[..., Any], smaller: Callable[..., Any]) -> Any:
    """Intersection over union. For arrays and `Val`s."""
    height, width = (larger(smaller(a[i + 2], b[i + 2]) - larger(a[i], b[i]), 0) for i in (0, 1))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return height * width / (first + second - height * width)


def _rank(score: Val) -> Val:
    """An int32 that is above `_GONE`, and in the order of the scores."""
    bits = (score + 0).view(I32)  # the sum makes 0 of -0
    return bits ^ (bits >> 31 & highest(I32))


@dataclass(frozen=True)
class Suppress(Anchor):
    """For each image and class, the positions of `count` boxes, and -1 where there are fewer.

    It takes the first of the boxes with the highest score, drops those that overlap it, and starts again. The inputs
    are the boxes `[images, n, 4]` as their low and then their high corner, the scores `[images, classes, n]`, and three
    scalars: the score to exceed, the greatest overlap allowed, and how many boxes to take at most. Nothing is sorted,
    since few boxes exceed that score.
    """

    streams = False

    count: Dim
    inclusive: bool  # whether to reach the score is enough, so that minus infinity excludes none

    def access(self, position: int) -> Access:
        return Access.ROWS if position == 1 else Access.OFTEN

    def _passes(self, score: Any, least: Any) -> Any:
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
            left = np.flatnonzero(self._passes(scores[image, label], least))
            left = left[np.argsort(-scores[image, label, left], kind="stable")]
            for place in range(min(int(most), chosen.shape[2])):
                if not left.size:
                    break
                chosen[image, label, place], left = (best := left[0]), left[1:]
                with np.errstate(all="ignore"):
                    left = left[~(_overlap(boxes[image, left].T, boxes[image, best], np.maximum, np.minimum) > allowed)]
        return [chosen]

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        (boxes, scores, *scalars), (y,) = inputs, outputs
        n, lanes, (least, allowed, most) = scores.shape[2], k.target.lanes, (x.load(()) for x in scalars)
        sides, ranks, positions = [k.scratch(F32, n) for _ in range(4)], k.scratch(I32, n), k.scratch(I64, n)
        for image, label in k.grid(scores.shape[:2], 4 * n):
            found = k.variable(k.constant(0, I64))
            for vector in k.vectors(n):
                with k.when(k.any(k.active(self._passes(scores.load((image, label, vector)), least)))), k.unmasked():
                    for i in k.loop(vector - k.lane, dims.minimum(vector - k.lane + lanes, n)):
                        with k.when(self._passes(score := scores.load((image, label, i)), least)):
                            slot = k.index(found.get(), 0)
                            ranks[slot], positions[slot] = _rank(score), k.integer(i)
                            for number, side in enumerate(sides):
                                side[slot] = boxes.load((image, i, number))
                            found += 1
            count, taken = k.index(found.get(), 0), k.variable(k.constant(0, I64))
            with k.forever() as stop:
                top = fold_row(k, count, I32, _GONE, k.larger, ranks.__getitem__)
                with k.when(top.eq(_GONE) | (taken.get() >= k.smaller(most, k.integer(self.count)))):
                    stop()

                def if_top(i: Dim, top: Val = top) -> Val:
                    return k.select(ranks[i].eq(top), k.integer(i), highest(I64))

                best = k.index(fold_row(k, count, I64, highest(I64), k.smaller, if_top), 0)
                y.store((image, label, k.index(taken.get(), 0)), positions[best])
                box, ranks[best] = [side[best] for side in sides], _GONE
                for i in k.vectors(count):
                    overlaps = _overlap([side[i] for side in sides], box, k.larger, k.smaller)
                    ranks[i] = k.select(overlaps > allowed, _GONE, ranks[i])
                taken += 1
            for place in k.vectors(k.index(taken.get(), 0), self.count):
                y.store((image, label, place), k.constant(-1, I64))
