"""The moves of a layout conversion, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gearline.graph.dims import Dim, static
from gearline.graph.dtypes import Array


class ArrayMoves:
    def pad(self, x: Array, before: Sequence[Dim], after: Sequence[Dim]) -> Array:
        amounts = [(static(a), static(b)) for a, b in zip(before, after, strict=True)]
        return np.pad(x, amounts) if any(map(any, amounts)) else x

    def reshape(self, x: Array, shape: Sequence[Dim]) -> Array:
        return x.reshape([static(length) for length in shape])

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        return x.transpose(order)

    def slice(self, x: Array, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Array:
        return x[(*[slice(None)] * axis, slice(static(start), static(start + count * step), static(step)))]
