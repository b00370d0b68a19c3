"""A depthwise convolution fused with its neighbours. `cpu/passes/expand_depthwise.py` makes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Stored
from gearline.cpu.kernels.depthwise import Window
from gearline.cpu.kernels.expand_depthwise import Expansion, Projection, Steps, expand_depthwise
from gearline.cpu.ops.packed import KernelForm, PackedConv
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, Array
from gearline.ops.base import Access
from gearline.ops.chain import Activation
from gearline.ops.products import Conv


class _Inputs(NamedTuple):
    x: Any
    expanding: Any
    window: Any
    first_extras: Sequence[Any]
    projecting: Any = None
    last_extras: Sequence[Any] = ()


@dataclass(frozen=True)
class ExpandDepthwise(KernelForm):
    """`first`, a chain and a depthwise `conv` on float32 images; and perhaps another chain and a 1 x 1 `last`.

    Its inputs are the image, two sets of weights and the first chain's extras; then those of `last` and its chain.
    """

    kind = "expand_depthwise"
    first: PackedConv
    chain: Activation
    conv: Conv
    last: PackedConv | None = None
    last_chain: Activation | None = None

    def _named(self, inputs: Sequence[Any]) -> _Inputs:
        (x, expanding, window), end = inputs[:3], 3 + self.chain.extras
        if not self.last:
            return _Inputs(x, expanding, window, inputs[3:])
        return _Inputs(x, expanding, window, inputs[3:end], inputs[end], inputs[end + 1 :])

    def access(self, position: int) -> Access:
        dense = position in (1, 3 + self.chain.extras)
        return Access.DENSE if dense else Access.ROWS if position < 3 else Access.OFTEN

    def infer(self, *inputs: Value) -> Sequence[Type]:
        batch, *image, _ = self.first.infer(inputs[0])[0].shape
        return [Type(F32, (batch, *self.conv.lengths(image, inputs[2].shape[:2]), (self.last or self.first).columns))]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        given = self._named(inputs)
        (wide,) = self.first.evaluate(given.x, given.expanding)
        (y,) = self.conv.evaluate(self.chain.evaluate(wide, given.first_extras), given.window)
        if self.last and self.last_chain:
            return self.last.evaluate(self.last_chain.evaluate(y, given.last_extras), given.projecting)
        return [y]

    def flops(self, *inputs: Value) -> Dim:
        each = dims.product(inputs[2].shape[:2]) + (self.last.columns if self.last else 0)
        pixels = dims.product(self.infer(*inputs)[0].shape[:3])
        return self.first.flops(inputs[0]) + 2 * pixels * self.first.columns * each

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        given = self._named(inputs)
        first = expansion(k, self.first, given.x, given.expanding, self.chain.kernel(given.first_extras))
        projection = None
        if self.last and self.last_chain:
            projection = Projection(self.last.tile, given.projecting.pointer, self.last_chain.kernel(given.last_extras))
        expand_depthwise(k, first, Window.weighted(k, given.window, self.conv), projection, outputs[0])


def expansion(k: Builder, conv: PackedConv, x: Any, w: Stored, after: Steps) -> Expansion:
    """A convolution as the first step of the fused kernel."""
    taps, addresses = dims.static(dims.product(conv.kernel)), conv.addresses(k, x, conv.padding(k, x))
    return Expansion(conv.tile, w.pointer, conv.infer(x)[0].shape, taps, x.shape[3], addresses, after)
