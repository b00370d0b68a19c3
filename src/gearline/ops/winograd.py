"""A 3 x 3 convolution by Winograd's F(size x size, 3 x 3), in two steps.

With `n = size + 2`, each patch `d` of n x n pixels gives size x size results `A' [(G w G') * (B' d B)] A`, summed over
the channels. That is n * n matrix products, and 4 (size 4) or 2.25 (size 2) times fewer multiplications. The error
stays within `ERROR_BOUND` of the largest result. A NaN or an infinity spreads over its patch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.codegen.builder import Builder
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, Array
from gearline.kernels import winograd
from gearline.kernels.tiles import Tile
from gearline.ops.base import Access, Anchor
from gearline.ops.movement import numbers
from gearline.ops.panels import unpacked

ERROR_BOUND = 2e-5

_G = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}


def transformed_weights(w: Array, size: int) -> Array:
    """`[3, 3, channels, outputs]` as `[n * n * channels, outputs]`."""
    both_axes = np.kron(_G[size], _G[size]).astype(F32)
    return np.asarray(both_axes @ w.reshape(9, -1)).reshape(-1, w.shape[-1])


def _on_arrays(transform: winograd.Transform, x: Array) -> Array:
    """Along the first two axes."""
    return np.array(winograd.both_axes(transform, lambda a, factor, c: a * factor + c, [list(row) for row in x]))


@dataclass(frozen=True)
class WinogradInput(Anchor):
    """`[batch, height, width, channels]` to `[batch, patch rows, patch columns, n * n, channels]`."""

    size: int
    before: Shape
    image: Shape  # of the convolution's result

    @property
    def kind(self) -> str:
        return "winograd_input"

    def access(self, position: int) -> Access:
        return Access.ROWS

    def infer(self, x: Value) -> Sequence[Type]:
        patches = (dims.ceildiv(length, self.size) for length in self.image)
        return [Type(F32, (x.shape[0], *patches, (self.size + 2) ** 2, x.shape[3]))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        n, (rows, columns) = self.size + 2, (-(-length // self.size) for length in numbers(self.image))
        after = rows * self.size + 2, columns * self.size + 2
        padded = np.pad(x, [(0, 0), *zip(numbers(self.before), after, strict=True), (0, 0)])
        d = np.array(
            [[padded[:, i :: self.size, j :: self.size][:, :rows, :columns] for j in range(n)] for i in range(n)]
        )
        return [np.moveaxis(_on_arrays(winograd.to_points, d).reshape(n * n, *d.shape[2:]), 0, 3)]

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        winograd.transform_input(k, inputs[0], outputs[0], self.size, self.before)


@dataclass(frozen=True)
class WinogradProduct(Anchor):
    """The points from `WinogradInput` and packed `transformed_weights`, to the convolution's result."""

    size: int
    tile: Tile
    image: Shape
    columns: int

    @property
    def kind(self) -> str:
        return "winograd"

    def access(self, position: int) -> Access:
        return Access.DENSE

    def infer(self, points: Value, w: Value) -> Sequence[Type]:
        return [Type(F32, (points.shape[0], *self.image, self.columns))]

    def evaluate(self, points: Array, w: Array) -> Sequence[Array]:
        n, (batch, rows, columns, _, channels) = self.size + 2, points.shape
        weights = unpacked(w, self.tile, self.columns).reshape(n * n, channels, self.columns)
        sums = np.einsum("brcpi,pio->pbrco", points, weights).reshape(n, n, batch, rows, columns, self.columns)
        y = _on_arrays(winograd.to_pixels, sums).transpose(2, 3, 0, 4, 1, 5)
        height, width = numbers(self.image)
        return [y.reshape(batch, rows * self.size, columns * self.size, self.columns)[:, :height, :width]]

    def flops(self, points: Value, w: Value) -> Dim:
        return 2 * points.size * self.columns

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        winograd.multiply_points(k, inputs[0], inputs[1], outputs[0], self.size, self.tile)
