"""Non-maximum suppression, with one class of one image in each chunk."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gearline.codegen.builder import Builder
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.rows import fold_row
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, F32, I32, I64, highest, lowest
from gearline.ops.non_max_suppression import NonMaxSuppression, overlap

_GONE = lowest(I32)
_BLOCK = 128


def non_max_suppression(op: NonMaxSuppression, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    (boxes, scores, *scalars), (y,) = inputs, outputs
    n, lanes, (least, allowed, most) = scores.shape[2], k.target.lanes, (x.load(()) for x in scalars)
    sides = [k.scratch(F32, op.count) for _ in range(4)]  # of the boxes taken
    ranks, peaks, positions = k.scratch(I32, n), k.scratch(I32, dims.ceildiv(n, _BLOCK)), k.scratch(I64, n)
    for image, label in k.grid(scores.shape[:2], 4 * n):
        found = k.variable(k.constant(0, I64))
        for vector in k.vectors(n):
            with k.when(k.any(k.active(op.passes(scores.load((image, label, vector)), least)))), k.unmasked():
                for i in k.loop(vector - k.lane, dims.minimum(vector - k.lane + lanes, n)):
                    with k.when(op.passes(score := scores.load((image, label, i)), least)):
                        slot = k.index(found.get(), 0)
                        ranks[slot], positions[slot] = _rank(score), k.integer(i)
                        found += 1
        count, taken = k.index(found.get(), 0), k.variable(k.constant(0, I64))
        queue = _Queue(k, ranks, peaks, count)
        with k.forever() as stop:
            top = queue.top()
            with k.when(top.eq(_GONE) | (taken.get() >= k.smaller(most, k.integer(op.count)))):
                stop()
            best, place = positions[queue.take(top)], k.index(taken.get(), 0)
            box = [boxes.load((image, k.index(best, 0, below=n), number)) for number in range(4)]
            clashes = k.variable(k.spread(k.constant(False, BOOL)))
            for i in k.vectors(place):
                overlaps = overlap(box, [side[i] for side in sides], k.larger, k.smaller)
                clashes.set(clashes.get() | k.active(overlaps > allowed))
            with k.when(~k.any(clashes.get())):
                y.store((image, label, place), best)
                for side, value in zip(sides, box, strict=True):
                    side[place] = value
                taken += 1
        for place in k.vectors(k.index(taken.get(), 0), op.count):
            y.store((image, label, place), k.constant(-1, I64))


class _Queue:
    """Gives the candidates best first. It keeps the highest rank of each block, so that none need be sorted."""

    def __init__(self, k: Builder, ranks: Pointer, peaks: Pointer, count: Dim) -> None:
        self._k, self._ranks, self._peaks, self._count = k, ranks, peaks, count
        self._blocks = dims.ceildiv(count, _BLOCK)
        for block in k.loop(self._blocks):
            peaks[block] = self._highest(*self._block(block))

    def _block(self, number: Dim) -> tuple[Pointer, Dim]:
        return self._ranks + number * _BLOCK, dims.minimum(self._count - number * _BLOCK, _BLOCK)

    def _highest(self, ranks: Pointer, count: Dim) -> Val:
        return fold_row(self._k, count, I32, _GONE, self._k.larger, ranks.__getitem__)

    def _first(self, ranks: Pointer, count: Dim, rank: Val) -> Dim:
        k, none = self._k, highest(I32)

        def place(i: Dim) -> Val:
            return k.select(
                ranks[i].eq(rank), k.integer(i - k.lane).to(I32) + k.vector(range(k.target.lanes), I32), none
            )

        return k.index(fold_row(k, count, I32, none, k.smaller, place), 0)

    def top(self) -> Val:
        return self._highest(self._peaks, self._blocks)

    def take(self, rank: Val) -> Dim:
        """Removes the first candidate that has this rank, and gives its slot."""
        block = self._first(self._peaks, self._blocks, rank)
        slot = block * _BLOCK + self._first(*self._block(block), rank)
        self._ranks[slot] = _GONE
        self._peaks[block] = self._highest(*self._block(block))
        return slot


def _rank(score: Val) -> Val:
    """An int32 that is above `_GONE`, and in the order of the scores."""
    bits = (score + 0).view(I32)  # the sum makes 0 of -0
    return bits ^ (bits >> 31 & highest(I32))
