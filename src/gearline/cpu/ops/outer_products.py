"""The gradient of a layer's weights as the CPU computes it. `cpu/passes/weight_gradients.py` makes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.codegen.builder import Builder
from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.outer_products import Bands, outer_products
from gearline.cpu.ops.packed import KernelForm
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, Array
from gearline.ops.base import Access
from gearline.ops.movement import numbers
from gearline.ops.products import KernelGradient


@dataclass(frozen=True)
class OuterProducts(KernelForm):
    """A `KernelGradient` from the packed pixels of a padded input and of the result's gradient.

    A pair of bfloat16 holds one pixel of two images. The result is `[parts, *bands.rows, whole panels of outputs]`,
    and is yet to be summed over the parts. A matrix product is the case of images without axes.
    """

    kind = "weight_gradient"
    takes_epilogue = False

    tile: Tile
    bands: Bands
    image: Shape
    parts: Dim

    def access(self, position: int) -> Access:
        return Access.DENSE

    def infer(self, x: Value, dy: Value) -> Sequence[Type]:
        return [Type(F32, (self.parts, *self.bands.rows, dy.shape[0] * self.tile.panel))]

    def evaluate(self, x: Array, dy: Array) -> Sequence[Array]:
        """Only the parts' sum has a meaning, so here the first has all of it."""
        bands = self.bands

        def images(packed: Array, image: Shape) -> Array:
            panels, _, width, group = packed.shape
            pixels = packed.astype(F32).reshape(panels, -1, *numbers(image), width, group)
            return np.moveaxis(pixels, (-1, 0), (1, -2)).reshape(-1, *numbers(image), panels * width)

        x, dy = images(x, self.image)[..., : bands.channels], images(dy, bands.conv.lengths(self.image, bands.kernel))
        (total,) = KernelGradient(bands.conv, bands.kernel).evaluate(x, dy)
        total = total if bands.merged else np.moveaxis(total, -2, 0)
        return [np.pad(total[None], [(0, dims.static(self.parts) - 1), *[(0, 0)] * total.ndim])]

    def flops(self, x: Value, dy: Value) -> Dim:
        return 2 * dy.size * dims.product(self.bands.rows)

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        outer_products(k, self.tile, self.bands, self.image, inputs[0], inputs[1], outputs[0])
