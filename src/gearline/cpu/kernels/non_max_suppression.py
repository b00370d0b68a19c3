"""Non-maximum suppression, with one class of one image in each chunk."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gearline.codegen.builder import Builder
from gearline.codegen.values import Val
from gearline.cpu.kernels.rows import fold_row
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I32, I64, highest, lowest
from gearline.ops.non_max_suppression import NonMaxSuppression, overlap

_GONE = lowest(I32)


def non_max_suppression(op: NonMaxSuppression, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    (boxes, scores, *scalars), (y,) = inputs, outputs
    n, lanes, (least, allowed, most) = scores.shape[2], k.target.lanes, (x.load(()) for x in scalars)
    sides, ranks, positions = [k.scratch(F32, n) for _ in range(4)], k.scratch(I32, n), k.scratch(I64, n)
    for image, label in k.grid(scores.shape[:2], 4 * n):
        found = k.variable(k.constant(0, I64))
        for vector in k.vectors(n):
            with k.when(k.any(k.active(op.passes(scores.load((image, label, vector)), least)))), k.unmasked():
                for i in k.loop(vector - k.lane, dims.minimum(vector - k.lane + lanes, n)):
                    with k.when(op.passes(score := scores.load((image, label, i)), least)):
                        slot = k.index(found.get(), 0)
                        ranks[slot], positions[slot] = _rank(score), k.integer(i)
                        for number, side in enumerate(sides):
                            side[slot] = boxes.load((image, i, number))
                        found += 1
        count, taken = k.index(found.get(), 0), k.variable(k.constant(0, I64))
        with k.forever() as stop:
            top = fold_row(k, count, I32, _GONE, k.larger, ranks.__getitem__)
            with k.when(top.eq(_GONE) | (taken.get() >= k.smaller(most, k.integer(op.count)))):
                stop()

            def if_top(i: Dim, top: Val = top) -> Val:
                return k.select(ranks[i].eq(top), k.integer(i), highest(I64))

            best = k.index(fold_row(k, count, I64, highest(I64), k.smaller, if_top), 0)
            y.store((image, label, k.index(taken.get(), 0)), positions[best])
            box, ranks[best] = [side[best] for side in sides], _GONE
            for i in k.vectors(count):
                overlaps = overlap([side[i] for side in sides], box, k.larger, k.smaller)
                ranks[i] = k.select(overlaps > allowed, _GONE, ranks[i])
            taken += 1
        for place in k.vectors(k.index(taken.get(), 0), op.count):
            y.store((image, label, place), k.constant(-1, I64))


def _rank(score: Val) -> Val:
    """An int32 that is above `_GONE`, and in the order of the scores."""
    bits = (score + 0).view(I32)  # the sum makes 0 of -0
    return bits ^ (bits >> 31 & highest(I32))
