"""Fused attention. `passes/attention.py` makes it from the operators that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, Array
from gearline.ops.base import Access, Anchor
from gearline.ops.chain import Chain
from gearline.ops.elementwise import broadcast_shapes
from gearline.ops.products import MatMul
from gearline.ops.reduce import Softmax


@dataclass(frozen=True)
class Attention(Anchor):
    """`softmax(chain(q @ k')) @ v` in float32, for `q` [..., queries, d], `k` [..., keys, d] and `v` [..., keys, e].

    Further inputs are the chain's extras. With `guarded`, a row of the softmax that is NaN counts as zeros.
    """

    chain: Chain
    guarded: bool

    def access(self, position: int) -> Access:
        return Access.ONCE if position < 3 else Access.OFTEN

    def infer(self, q: Value, k: Value, v: Value, *extras: Value) -> Sequence[Type]:
        return [Type(F32, (*broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], v.shape[-1]))]

    def evaluate(self, q: Array, k: Array, v: Array, *extras: Array) -> Sequence[Array]:
        (scores,) = MatMul().evaluate(q, k.swapaxes(-1, -2))
        (weights,) = Softmax().evaluate(self.chain.evaluate(scores, extras))
        return MatMul().evaluate(np.nan_to_num(weights) if self.guarded else weights, v)

    def flops(self, q: Value, k: Value, v: Value, *extras: Value) -> Dim:
        return 2 * dims.product(self.infer(q, k, v)[0].shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
