"""A convolution fused with the pool after it. `cpu/passes/pooled_convolutions.py` makes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gearline.codegen.builder import Builder
from gearline.cpu.kernels.depthwise import Window
from gearline.cpu.kernels.expand_depthwise import expand_depthwise
from gearline.cpu.ops.expand_depthwise import expansion
from gearline.cpu.ops.packed import KernelForm, PackedConv
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import Array
from gearline.ops.base import Access
from gearline.ops.chain import Activation
from gearline.ops.pools import Pool


@dataclass(frozen=True)
class PooledConv(KernelForm):
    """`first`, a chain and a pool on float32 images. Its inputs are the image, the weights and the chain's extras."""

    kind = "pooled_conv"
    first: PackedConv
    chain: Activation
    pool: Pool

    def access(self, position: int) -> Access:
        return self.first.access(position) if position < 2 else Access.OFTEN

    def infer(self, x: Value, *_: Value) -> Sequence[Type]:
        return self.pool.infer(Value(self.first.infer(x)[0]))

    def evaluate(self, x: Array, w: Array, *extras: Array) -> Sequence[Array]:
        return self.pool.evaluate(self.chain.evaluate(self.first.evaluate(x, w)[0], extras))

    def flops(self, x: Value, *_: Value) -> Dim:
        return self.first.flops(x)

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        x, w, *extras = inputs
        first = expansion(k, self.first, x, w, self.chain.kernel(extras))
        expand_depthwise(k, first, Window.pooling(self.pool), None, outputs[0])
