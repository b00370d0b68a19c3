"""A softmax of long rows in two tasks. `cpu/kernels/long_softmax.py` says what passes between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.codegen.builder import Builder
from gearline.cpu.kernels.long_softmax import join_softmax, softmax_pieces
from gearline.cpu.ops.packed import KernelForm
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dtypes import Array
from gearline.ops.base import Access
from gearline.ops.reduce import Softmax


@dataclass(frozen=True)
class _InPieces(KernelForm):
    whole: Softmax
    piece: int


@dataclass(frozen=True)
class SoftmaxPieces(_InPieces):
    """Gives the rows' terms, padded to whole pieces, and the pieces' statistics, `[..., 2, pieces]`."""

    kind = "softmax"
    takes_epilogue = False

    def infer(self, x: Value) -> Sequence[Type]:
        rows, count = x.shape[:-1], dims.ceildiv(x.shape[-1], self.piece)
        return [Type(x.dtype, (*rows, count * self.piece)), Type(x.dtype, (*rows, 2, count))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        """Only the join has a meaning, so here the terms are the elements, and there are no statistics."""
        rows, extra = x.shape[:-1], -x.shape[-1] % self.piece
        terms = np.pad(x, [*[(0, 0)] * len(rows), (0, extra)])
        return [terms, np.zeros((*rows, 2, terms.shape[-1] // self.piece), x.dtype)]

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        softmax_pieces(k, inputs[0], outputs[0], outputs[1], self.piece, log=self.whole.log)


@dataclass(frozen=True)
class JoinSoftmax(_InPieces):
    kind = "join_softmax"
    length: int

    def access(self, position: int) -> Access:
        return Access.DENSE

    def infer(self, terms: Value, statistics: Value) -> Sequence[Type]:
        return [Type(terms.dtype, (*terms.shape[:-1], self.length))]

    def evaluate(self, terms: Array, statistics: Array) -> Sequence[Array]:
        return self.whole.evaluate(terms[..., : self.length])

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        join_softmax(k, inputs[0], inputs[1], outputs[0], self.piece, log=self.whole.log)
