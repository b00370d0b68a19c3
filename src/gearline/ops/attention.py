"""Fused attention. `passes/attention.py` makes it from the operators that it stands for."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.values import Val
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, Array
from gearline.kernels.attention import attention
from gearline.kernels.tensors import Index, broadcast_index
from gearline.ops.base import Access, Anchor
from gearline.ops.elementwise import Map, broadcast_shapes
from gearline.ops.products import MatMul
from gearline.ops.reduce import Softmax

Item = TypeVar("Item")


@dataclass(frozen=True)
class Attention(Anchor):
    """`softmax(steps(q @ k')) @ v` in float32, for `q` [..., queries, d], `k` [..., keys, d] and `v` [..., keys, e].

    A step is a map, the position at which it takes the scores, and how many of the remaining inputs it takes too.
    With `guarded`, a row of the softmax that is NaN counts as zeros.
    """

    steps: tuple[tuple[Map, int, int], ...]
    guarded: bool

    def access(self, position: int) -> Access:
        return Access.ONCE if position < 3 else Access.OFTEN

    def infer(self, q: Value, k: Value, v: Value, *extras: Value) -> Sequence[Type]:
        return [Type(F32, (*broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], v.shape[-1]))]

    def _apply(self, scores: Item, extras: Sequence[Item], compute: Callable[[Map, list[Item]], Item]) -> Item:
        remaining = iter(extras)
        for op, position, count in self.steps:
            others = list(itertools.islice(remaining, count))
            scores = compute(op, [*others[:position], scores, *others[position:]])
        return scores

    def evaluate(self, q: Array, k: Array, v: Array, *extras: Array) -> Sequence[Array]:
        (scores,) = MatMul().evaluate(q, k.swapaxes(-1, -2))
        (weights,) = Softmax().evaluate(self._apply(scores, extras, lambda op, args: op.evaluate(*args)[0]))
        return MatMul().evaluate(np.nan_to_num(weights) if self.guarded else weights, v)

    def flops(self, q: Value, k: Value, v: Value, *extras: Value) -> Dim:
        return 2 * dims.product(self.infer(q, k, v)[0].shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        def adjust(index: Index, score: Val) -> Val:
            extras = [x.load(broadcast_index(index, x.shape)) for x in inputs[3:]]
            return self._apply(score, extras, lambda op, args: op.apply(args))

        attention(k, inputs[0], inputs[1], inputs[2], outputs[0], adjust, guarded=self.guarded)
