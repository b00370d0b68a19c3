"""A pool as one operator, for the kernels that compute one whole. In a graph it is a reduction over windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gearline.graph import dims
from gearline.graph.core import Op, Type, Value
from gearline.graph.dtypes import F32, Array
from gearline.ops.movement import Pad, Reshape, Windows, numbers
from gearline.ops.products import Conv
from gearline.ops.reduce import Combiner, Reduce, neutral


@dataclass(frozen=True)
class Pool(Op):
    """Reduces the windows that a depthwise `conv` reads in float32 `[batch, *image, channels]`."""

    function: Combiner
    conv: Conv
    kernel: tuple[int, ...]

    @property
    def fill(self) -> float:
        """The padding, which adds nothing."""
        return neutral(self.function, F32)

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(x.dtype, (x.shape[0], *self.conv.lengths(x.shape[1:-1], self.kernel), x.shape[-1]))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        conv, counts = self.conv, self.conv.lengths(x.shape[1:-1], self.kernel)
        (x,) = Pad((0, *conv.before, 0), (0, *conv.after, 0)).evaluate(x, np.asarray(self.fill))
        for i, window in enumerate(zip(counts, self.kernel, conv.strides, conv.dilations, strict=True)):
            (x,) = Windows(2 * i + 1, *window).evaluate(x)
        taps = tuple(range(2, x.ndim - 1, 2))
        return [Reduce(self.function, taps).evaluate(x)[0].squeeze(taps)]

    def with_padding_of(self, x: Value, first: int) -> tuple[Pool, Value]:
        """Takes over a padding that has made `x`, whose image begins at the axis `first`. Gives what is left of `x`."""
        if self.conv.pads or not (made := x.made_by(Pad)):
            return self, x
        (pad, (inner, fill)), image = made, slice(first, first + len(self.kernel))
        plain = all(pad.before[axis] == pad.after[axis] == 0 for axis in (0, 1 if first == 2 else -1))
        if plain and fill.data == self.fill and all(dims.at_most(0, amount) for amount in (*pad.before, *pad.after)):
            return replace(self, conv=replace(self.conv, before=pad.before[image], after=pad.after[image])), inner
        return self, x


def pool_of(y: Value) -> tuple[Pool, Value] | None:
    """The pool that gives `y`, and its image. The importer writes padding, windows, a reduction and a reshape."""
    rank, squeezed = y.rank - 2, y.made_by(Reshape)
    if not squeezed or rank not in (1, 2, 3) or y.dtype != F32 or not (made := squeezed[1][0].made_by(Reduce)):
        return None
    (reduce, (x,)), windows = made, list[Windows]()
    while (step := x.made_by(Windows)) and step[0].axis == 2 * (rank - len(windows)) - 1:
        windows, (x,) = [step[0], *windows], step[1]
    if len(windows) != rank or x.rank != y.rank or reduce.axes != tuple(range(2, 2 * rank + 1, 2)):
        return None
    counts, kernel, strides, dilations = zip(*((w.count, w.size, w.stride, w.dilation) for w in windows), strict=True)
    if y.shape != (x.shape[0], *counts, x.shape[-1]) or not dims.is_static(*kernel, *strides, *dilations, x.shape[-1]):
        return None
    conv = Conv(numbers(strides), numbers(dilations), (0,) * rank, (0,) * rank, dims.static(x.shape[-1]))
    pool, x = Pool(reduce.function, conv, numbers(kernel)).with_padding_of(x, 1)
    return (pool, x) if pool.infer(x) == [y.type] else None
