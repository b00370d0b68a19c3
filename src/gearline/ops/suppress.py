"""The greedy choice at the heart of non-maximum suppression."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.codegen.builder import Builder
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dtypes import BOOL, F32, I64, Array
from gearline.kernels.tensors import Sink, Source
from gearline.ops.base import Anchor


def _overlap(a: Any, b: Any, larger: Callable[..., Any], smaller: Callable[..., Any]) -> Any:
    """Intersection over union. For arrays and `Val`s."""
    height, width = (larger(smaller(a[i + 2], b[i + 2]) - larger(a[i], b[i]), 0) for i in (0, 1))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return height * width / (first + second - height * width)


@dataclass(frozen=True)
class Suppress(Anchor):
    """Which boxes are kept, when each that is eligible is kept unless it overlaps an earlier one that was.

    The inputs are the boxes `[..., n, 4]` as their low and then their high corner, whether each is eligible `[..., n]`,
    and two scalars: the greatest overlap allowed, and how many boxes to keep at most.
    """

    def infer(self, boxes: Value, eligible: Value, allowed: Value, most: Value) -> Sequence[Type]:
        wanted = [Type(F32, (*eligible.shape, 4)), Type(BOOL, eligible.shape), Type(F32, ()), Type(I64, ())]
        if (given := [x.type for x in (boxes, eligible, allowed, most)]) != wanted:
            raise ShapeError(f"the inputs must be {', '.join(map(str, wanted))}, but are {', '.join(map(str, given))}")
        return [eligible.tensor]

    def evaluate(self, boxes: Array, eligible: Array, allowed: Array, most: Array) -> Sequence[Array]:
        keep = np.zeros(eligible.shape, BOOL)
        for outer in np.ndindex(eligible.shape[:-1]):
            kept: list[int] = []
            for i in np.flatnonzero(eligible[outer]).tolist():
                if len(kept) >= most:
                    break
                with np.errstate(all="ignore"):
                    overlaps = _overlap(boxes[outer][kept].T, boxes[outer][i], np.maximum, np.minimum)
                if not (overlaps > allowed).any():
                    kept.append(i)
            keep[outer][kept] = True
        return [keep]

    def lower(self, k: Builder, inputs: Sequence[Source], outputs: Sequence[Sink]) -> None:
        (boxes, eligible, allowed, most), (y,) = inputs, outputs
        n = eligible.shape[-1]
        kept = [k.scratch(F32, n) for _ in range(4)]
        for outer in k.grid(eligible.shape[:-1], 64 * n):
            count, limit, threshold = k.variable(k.constant(0, I64)), most.load(()), allowed.load(())
            for i in k.loop(n):
                keep = k.variable(eligible.load((*outer, i)) & (count.get() < limit))
                with k.when(keep.get()):
                    box, slot = [boxes.load((*outer, i, side)) for side in range(4)], k.index(count.get(), 0)
                    for j in k.vectors(slot):
                        overlaps = _overlap([side[j] for side in kept], box, k.larger, k.smaller)
                        keep.set(keep.get() & ~k.any(k.active(overlaps > threshold)))
                    for side, value in zip(kept, box, strict=True):
                        side[slot] = value
                    count += keep.get().to(I64)
                y.store((*outer, i), keep.get())
