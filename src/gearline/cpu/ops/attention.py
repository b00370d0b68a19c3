"""Attention in two tasks, with the same bits as in one. The first gives a result for each part of the keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.codegen.builder import Builder
from gearline.cpu.kernels.attention import attention_parts, join_parts
from gearline.cpu.kernels.paged import paged_parts
from gearline.cpu.ops.packed import KernelForm
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, Array
from gearline.ops.attention import Attention
from gearline.ops.base import Access
from gearline.ops.paged import PagedAttention


@dataclass(frozen=True)
class AttentionParts(KernelForm):
    """Gives each part's weighted sums, `[..., queries, parts, e]`, and its peak and total, `[..., queries, parts, 2]`.

    There is one part, or one for each block of keys. Weights are relative to the part's peak, and add up to its total.
    """

    kind = "attention"
    takes_epilogue = False
    whole: Attention | PagedAttention
    parts: Dim

    def access(self, position: int) -> Access:
        return self.whole.access(position)

    def infer(self, *inputs: Value) -> Sequence[Type]:
        *rows, width = self.whole.infer(*inputs)[0].shape
        return [Type(F32, (*rows, self.parts, length)) for length in (width, 2)]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        """Only the parts' join has a meaning, so here each is the whole result, with a peak of 0 and a total of 1."""
        sums = np.repeat(self.whole.evaluate(*inputs)[0][..., None, :], dims.static(self.parts), -2)
        return [sums, np.broadcast_to(np.array([0, 1], F32), (*sums.shape[:-1], 2))]

    def flops(self, *inputs: Value) -> Dim:
        return self.whole.flops(*inputs)

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if isinstance(self.whole, PagedAttention):
            paged_parts(self.whole, k, inputs, *outputs)
        else:
            attention_parts(self.whole, k, inputs, *outputs)


@dataclass(frozen=True)
class JoinParts(KernelForm):
    """Gives the attention's result from those of `AttentionParts`."""

    kind = "join_attention"
    guarded: bool

    def access(self, position: int) -> Access:
        return Access.DENSE

    def infer(self, sums: Value, statistics: Value) -> Sequence[Type]:
        return [Type(F32, (*sums.shape[:-2], sums.shape[-1]))]

    def evaluate(self, sums: Array, statistics: Array) -> Sequence[Array]:
        peaks, totals = statistics[..., :1], statistics[..., 1:]
        factors = np.exp(peaks - peaks.max(-2, keepdims=True))
        return [(sums * factors).sum(-2) / (totals * factors).sum(-2)]

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        join_parts(k, inputs[0], inputs[1], outputs[0], guarded=self.guarded)
