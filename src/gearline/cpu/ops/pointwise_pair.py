"""Two 1 x 1 convolutions in one kernel. `cpu/passes/pointwise_pairs.py` makes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gearline.codegen.builder import Builder
from gearline.cpu.kernels.pointwise_pair import Layer, pointwise_pair
from gearline.cpu.ops.packed import KernelForm, PackedConv
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import Array
from gearline.ops.base import Access
from gearline.ops.chain import Activation


@dataclass(frozen=True)
class PointwisePair(KernelForm):
    """`first` and its chain give the first output, from which `second` and its chain give the other.

    Its inputs are the image, two sets of weights, and the extras of both chains.
    """

    kind = "pointwise_pair"
    takes_epilogue = False
    first: PackedConv
    first_chain: Activation
    second: PackedConv
    second_chain: Activation

    def access(self, position: int) -> Access:
        return Access.ROWS if position == 0 else Access.DENSE if position < 3 else Access.OFTEN

    def reads_in_step(self, position: int) -> bool:
        return 3 <= position < 3 + self.first_chain.extras

    def infer(self, x: Value, *_: Value) -> Sequence[Type]:
        return [*self.first.infer(x), *self.second.infer(x)]

    def evaluate(self, x: Array, u: Array, w: Array, *extras: Array) -> Sequence[Array]:
        wide = self.first_chain.evaluate(self.first.evaluate(x, u)[0], extras)
        return wide, self.second_chain.evaluate(self.second.evaluate(wide, w)[0], extras[self.first_chain.extras :])

    def flops(self, x: Value, *_: Value) -> Dim:
        return self.first.flops(x) + self.second.flops(Value(self.first.infer(x)[0]))

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        (x, u, w, *extras), count = inputs, self.first_chain.extras
        first = Layer(u.pointer, self.first_chain.kernel(extras[:count]), outputs[0])
        second = Layer(w.pointer, self.second_chain.kernel(extras[count:]), outputs[1])
        pointwise_pair(k, self.first.tile, x, first, second)
