"""A 3 x 3 convolution by Winograd's F(size x size, 3 x 3), with the direct method wherever that would lose accuracy.

With `n = size + 2`, each patch `d` of n x n pixels gives size x size results `A' [(G w G') * (B' d B)] A`, summed over
the channels. That is n * n matrix products, and 4 (size 4) or 2.25 (size 2) times fewer multiplications. In a volume,
the planes under the kernel count as further channels.

Every pixel of the patch enters every result, and those outside a result's window cancel only up to rounding. So each
patch is checked, by two more matrix products. For one output, let `total[c]` be the sum of the magnitudes of channel
`c`'s nine taps, and `least[c]` at most the smallest. Let `peak[c]` be the largest magnitude in the patch, and
`floor[c]` the smallest sum of magnitudes that any of its windows has. Then

    E = sum(total * peak)     bounds every number that the method rounds, up to a constant, and
    L = sum(least * floor)    is at most `sum |w| |x|` over any one window, which bounds those of the direct method.

The patch passes if `E < MOST_SPREAD * L`, or if `E` is 0, when all its results are 0. Otherwise its results come from
the direct method. So, underflow aside, a result's error is bounded by `sum |w| |x|` over its own window. A
window whose terms are all 0 has `L = 0`, and gives exactly 0. A NaN, an infinity or an overflow leaves no finite `E`.
Scaling an input channel up and its weights down changes neither sum, and scaling an output's weights scales both.

The check cannot tell when the direct method would not round at all. `suitable` refuses the weights for that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gearline.codegen.builder import Builder
from gearline.codegen.values import Val
from gearline.cpu.kernels import winograd
from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.winograd import BOUNDS, FAR, FLOOR, NEAR, PEAK, PEAK_SCALE, Patches
from gearline.cpu.ops.packed import KernelForm
from gearline.cpu.ops.panels import unpacked
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, Array
from gearline.ops.base import Access
from gearline.ops.movement import numbers
from gearline.ops.products import Conv

MOST_SPREAD = 512  # ResNet-50 on photographs has about 130, and more than this in a few patches of a hundred
ERROR_BOUND = 1e-4  # of `sum |w| |x|`, on the tests' worst inputs. Ordinary ones have a hundredth of it

_HEADROOM = 2.0**10  # with `PEAK_SCALE`, more than the transforms can amplify by: `E` overflows before any result does
_FAINT = 2.0**-100  # smaller weights may underflow when they are transformed, and so err as much as this one
_LARGEST = 2.0**64  # larger weights might overflow
_LEAST_SHARE = 1 / 48  # of `total`, as for random taps. Equal taps would otherwise let far larger outliers pass
_COARSE_BITS = 12
_MOST_FAILING = 0.25  # of the panels
_FILTERS_IN_CACHE = 512


def _g_row(point: float, other: float) -> Array:
    """The powers of a point, over the product of its distances from 0, from its negative and from both `other`s."""
    return np.array([point**n / (2 * point**2 * (point**2 - other**2)) for n in range(3)])


_G = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array(
        [[1, 0, 0], *(_g_row(p, q) for p, q in ((NEAR, FAR), (-NEAR, FAR), (FAR, NEAR), (-FAR, NEAR))), [0, 0, 1]]
    ),
}


def _may_be_exact(w: Array, largest: Array) -> bool:
    """Whether some weights give exact sums of small integers, as those that count do.

    They are the nine taps of a filter if those are integers, or all of an output's if they are short binary fractions.
    `largest` is each output's greatest magnitude. Only filters and outputs whose first taps pass are looked at in full.
    """
    filters = w[:, :, w[0, 0] == np.rint(w[0, 0])]
    shifts = _COARSE_BITS - np.frexp(largest)[1]
    first = np.ldexp(w[0, 0], shifts)
    outputs = (first == np.rint(first)).all(0) & (largest >= np.finfo(F32).tiny)
    steps = np.ldexp(w[..., outputs], shifts[outputs])
    are_integers = (filters == np.rint(filters)).all((0, 1)) & filters.any((0, 1))
    return bool(are_integers.any() or (steps == np.rint(steps)).all((0, 1, 2)).any())


def _magnitudes(w: Array) -> tuple[Array, Array]:
    """`total` and `least`, as `[channels, outputs]`. A product may count denormal weights as 0."""
    total, least = np.zeros(w.shape[2:], F32), np.full(w.shape[2:], np.inf, F32)
    for tap in np.ndindex(w.shape[:2]):  # a ninth at a time, which stays in the cache
        magnitudes = np.abs(w[tap])
        magnitudes[magnitudes < np.finfo(F32).tiny] = 0
        total += magnitudes
        np.minimum(least, magnitudes, out=least)
    return np.where(total > 0, np.maximum(total, _FAINT), 0), np.minimum(least, total * _LEAST_SHARE)


def suitable(w: Array, tile: Tile) -> bool:
    """Whether the check makes the method safe for `[3, 3, channels, outputs]`, and ordinary inputs will pass it.

    They will not where an output's taps are very unequal, as when many are 0.
    """
    largest = np.maximum(w.max((0, 1, 2), initial=0), -w.min((0, 1, 2), initial=0))
    if not w.size or not largest.max() <= _LARGEST or _may_be_exact(w, largest):
        return False
    total, least = _magnitudes(w)
    failing = total.sum(0) > MOST_SPREAD / 2 * least.sum(0)
    return bool(np.logical_or.reduceat(failing, range(0, len(failing), tile.panel)).mean() <= _MOST_FAILING)


def transformed_weights(w: Array, cut: Patches) -> Array:
    """Transforms `[3, 3, channels, outputs]` into the gemms' weights, `[cut.matrices * channels, outputs]`."""
    total, least = _magnitudes(w)
    taps = (w if total.all() else np.where(total > 0, w, 0)).reshape(9, -1)
    matrices = np.empty((cut.matrices, total.size), F32)
    matrices[PEAK] = total.ravel() * _HEADROOM
    matrices[FLOOR] = least.ravel() * (_HEADROOM * PEAK_SCALE * MOST_SPREAD)
    both_axes = np.kron(_G[cut.size], _G[cut.size])  # in float64, so that the order of BLAS's sums does not show
    for start in range(0, total.size, _FILTERS_IN_CACHE):
        filters = slice(start, start + _FILTERS_IN_CACHE)
        matrices[BOUNDS : cut.rows, filters] = both_axes @ taps[:, filters]
    matrices[cut.tap_matrices] = taps
    return matrices.reshape(-1, w.shape[-1])


@dataclass(frozen=True)
class WinogradWeights(KernelForm):
    """Packed `transformed_weights`, for weights in training. Their outputs fill whole panels of this `width`.

    Nobody has found these `suitable`, so an output's patches all fail their check if its weights are too large.
    """

    kind = "winograd_weights"
    takes_epilogue = False
    cut: Patches
    width: int

    def infer(self, w: Value) -> Sequence[Type]:
        return [Type(F32, (w.shape[3] // self.width, self.cut.matrices * w.shape[2], self.width, 1))]

    def evaluate(self, w: Array) -> Sequence[Array]:
        matrices = transformed_weights(w, self.cut)
        return [matrices.reshape(len(matrices), -1, self.width, 1).swapaxes(0, 1)]

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        (w,), (y,), cut = inputs, outputs, self.cut

        def to_points(fma: winograd.MultiplyAdd, taps: Sequence[Val]) -> list[Val]:
            rows = ([tap * float(g) for tap, g in zip(taps, row, strict=True) if g] for row in _G[cut.size])
            return [functools.reduce(Val.__add__, terms) for terms in rows]

        for number, channel in k.grid((y.shape[0], w.shape[2]), 4 * cut.matrices * self.width // k.target.lanes):
            for c in k.vectors(self.width):
                taps = [w.load((i, j, channel, number * self.width + c)) for i, j in np.ndindex(3, 3)]
                sizes = [k.intrinsic("fabs", tap) for tap in taps]
                sizes = [k.select(size < float(np.finfo(F32).tiny), 0, size) for size in sizes]
                total = functools.reduce(Val.__add__, sizes)
                least = functools.reduce(k.smaller, sizes, total * _LEAST_SHARE)
                taps = [k.select(total.eq(0), 0, tap) for tap in taps]
                total = k.select(total.eq(0), 0, k.select(total <= _LARGEST, k.larger(total, _FAINT), math.inf))
                points = winograd.both_axes(to_points, k.fma, [taps[:3], taps[3:6], taps[6:]])
                matrices = dict(enumerate((point for row in points for point in row), BOUNDS))
                matrices |= {PEAK: total * _HEADROOM, FLOOR: least * (_HEADROOM * PEAK_SCALE * MOST_SPREAD)}
                for matrix, value in (matrices | dict(zip(cut.tap_matrices, taps, strict=True))).items():
                    y.store((number, matrix * w.shape[2] + channel, c, 0), value)


@dataclass(frozen=True)
class WinogradInput(Patches, KernelForm):
    """The input transform: `[batch, height, width, channels]` to `[batch, *patches, rows, channels]`."""

    kind = "winograd_input"

    def access(self, position: int) -> Access:
        return Access.ROWS

    def infer(self, x: Value) -> Sequence[Type]:
        return [Type(F32, (x.shape[0], *self.counts, self.rows, x.shape[3]))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        n, size = self.side, self.size
        down, across = (
            np.array([[self.place(axis, patch, i) for i in range(n)] for patch in range(count)], int).reshape(-1, n)
            for axis, count in enumerate(numbers(self.counts))
        )
        after = (places.max(initial=0) + 1 for places in (down, across))
        padded = np.pad(x, [(0, 0), *zip(numbers(self.before), after, strict=True), (0, 0)])
        d = np.array([[padded[:, down[:, i]][:, :, across[:, j]] for j in range(n)] for i in range(n)])
        windows = sliding_window_view(np.abs(d), (3, 3), (0, 1)).sum((-2, -1))
        for i, j in np.ndindex(size, size):
            windows[i, j][:, down[:, i] >= self.image[0]] = windows[i, j][:, :, across[:, j] >= self.image[1]] = np.inf
        peak, floor = np.abs(d).max((0, 1)) * PEAK_SCALE, windows.min((0, 1))
        points = winograd.both_axes(winograd.to_points, lambda a, factor, c: a * factor + c, list(d))
        return [np.stack([peak, floor, *(point for row in points for point in row)], 3)]

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        winograd.transform_input(k, inputs[0], outputs[0], self)


@dataclass(frozen=True, kw_only=True)
class WinogradProduct(Patches, KernelForm):
    """Convolves an input with packed `transformed_weights`. A third input is the result of `WinogradInput`."""

    kind = "winograd"
    tile: Tile
    columns: int

    def access(self, position: int) -> Access:
        return Access.DENSE if position else Access.ROWS

    def infer(self, x: Value, *_: Value) -> Sequence[Type]:
        return [Type(F32, (x.shape[0], *self.image, self.columns))]

    def evaluate(self, x: Array, w: Array, *_: Array) -> Sequence[Array]:
        matrices = unpacked(w, self.tile, self.columns).reshape(self.matrices, -1, self.columns)
        taps = np.moveaxis(matrices[self.tap_matrices].reshape(3, 3, self.planes, -1, self.columns), 2, 0)
        taps, rank = taps if x.ndim == 5 else taps[0], x.ndim - 2
        conv = Conv((1,) * rank, (1, *self.dilations)[-rank:], self.before, (0,) * rank)
        after = tuple(
            n - have for n, have in zip(self.image, conv.lengths(x.shape[1:-1], taps.shape[:-2]), strict=True)
        )
        return replace(conv, after=after).evaluate(x, taps)

    def flops(self, x: Value, *_: Value) -> Dim:
        patches = dims.product((x.shape[0], *self.image[:-2], *self.counts))
        return 2 * patches * self.rows * self.planes * x.shape[-1] * self.columns

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        x, w, *points = inputs
        winograd.convolve(k, x, w, next(iter(points), None), outputs[0], self, self.tile)
