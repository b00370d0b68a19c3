"""Operators on *packed tokens*: the positions that a padded batch keeps, laid end to end in one run of rows.

`passes/pack_tokens.py` makes them. A *text* is what one row of the batch keeps.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Source
from gearline.codegen.values import Val
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I64, Array, working
from gearline.ops.attention import Attention, AttentionGradient, by_head
from gearline.ops.base import Access, Anchor, Backward, Differentiable, Indexed
from gearline.ops.build import GraphBuilder
from gearline.ops.scatter import Scatter
from gearline.program.abi import NUMBER_TOKENS


@dataclass(frozen=True)
class NumberTokens(Anchor):
    """Numbers the positions that are kept: those in `keep`, and all of each row that has one in `whole`.

    Both are bool `[batch, sequence]`. The results are int64:

    - The count of tokens, the length of the longest text, and the sum of the texts' squared lengths.
    - `[batch + 1]`: where each text starts, and where the last ends.
    - `[batch, sequence]`: each position's token, or -1.
    - Twice `[batch * sequence]`: each token's row, and its position. Zeros follow the last.
    """

    kind = NUMBER_TOKENS
    takes_epilogue = False

    def infer(self, keep: Value, whole: Value) -> Sequence[Type]:
        return [Type(I64, shape) for shape in ((3,), (keep.shape[0] + 1,), keep.shape, (keep.size,), (keep.size,))]

    def evaluate(self, keep: Array, whole: Array) -> Sequence[Array]:
        keep = keep | whole.any(1, keepdims=True)
        lengths = keep.sum(1)
        sizes, starts = [lengths.sum(), lengths.max(initial=0), lengths @ lengths], [0, *lengths.cumsum()]
        tokens = np.where(keep, keep.cumsum().reshape(keep.shape) - 1, -1)
        rows, positions = (np.pad(each, (0, keep.size - len(each))) for each in keep.nonzero())
        return [np.asarray(x, I64) for x in (sizes, starts, tokens, rows, positions)]


@dataclass(frozen=True)
class Unpack(Indexed, Differentiable):
    """`x[tokens]`, with zeros where a token is negative."""

    def infer(self, x: Value, tokens: Value) -> Sequence[Type]:
        return [Type(x.dtype, (*tokens.shape, *x.shape[1:]))]

    def evaluate(self, x: Array, tokens: Array) -> Sequence[Array]:
        result = np.zeros((*tokens.shape, *x.shape[1:]), x.dtype)
        result[tokens >= 0] = x[tokens[tokens >= 0]]
        return [result]

    def element(self, k: Builder, result: Type, index: Index, x: Source, tokens: Source) -> Val:
        token, rest = tokens.load(index[: len(tokens.shape)]), index[len(tokens.shape) :]
        return k.choose(
            token >= 0,
            lambda: x.load((k.index(token, 0, below=x.shape[0]), *rest)),
            lambda: k.constant(0, working(x.dtype)),
        )

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        x, tokens = at.inputs
        with_spare = b.full((x.shape[0] + 1, *x.shape[1:]), 0, x.dtype)  # the last row, at -1, takes the padding's
        return b.slice(b.emit(Scatter("add"), with_spare, at.dy, tokens), 0, 0, x.shape[0])


@dataclass(frozen=True)
class PackedAttention(Anchor, Differentiable):
    """Attention within each text, for queries, keys and values of the shape `[1, ..., tokens, d]`.

    Next come the texts' starts and the tokens' positions. The other inputs are those of `attention`, and keep their
    padding: they broadcast to `[batch, ..., sequence, sequence]`, and have that rank.
    """

    kind = "attention"

    attention: Attention
    longest: Dim
    pairs: Dim  # of a query and a key

    def access(self, position: int) -> Access:
        return Access.ONCE if position < 3 else Access.ROWS

    def infer(self, q: Value, k: Value, v: Value, *others: Value) -> Sequence[Type]:
        return self.attention.infer(q, k, v)

    def evaluate(
        self, q: Array, k: Array, v: Array, starts: Array, positions: Array, *extras: Array
    ) -> Sequence[Array]:
        result = np.zeros((*np.broadcast_shapes(q.shape[:-1], k.shape[:-1]), v.shape[-1]), F32)
        for text, own in _texts(starts, positions, extras[: len(extras) - (self.attention.gain is not None)]):
            result[..., text, :] = self.attention.evaluate(*(x[..., text, :] for x in (q, k, v)), *own)[0]
        return [result]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        op, inputs = self.attention.backward(at.inputs)
        return by_head(b, b.emit_all(PackedAttentionGradient(op, self.longest, self.pairs), at.dy, *inputs)[position])

    def flops(self, q: Value, k: Value, v: Value, *others: Value) -> Dim:
        return 2 * dims.product(self.infer(q, k, v)[0].shape[:-2]) * self.pairs * (q.shape[-1] + v.shape[-1])


def _texts(starts: Array, positions: Array, extras: Sequence[Array]) -> Iterator[tuple[slice, Sequence[Array]]]:
    """Each text's tokens, and the extras at its positions."""
    for row, (start, end) in enumerate(itertools.pairwise(starts)):
        own = extras
        for axis, taken in (0, np.array([row])), (-2, positions[start:end]), (-1, positions[start:end]):
            own = [x if x.shape[axis] == 1 else x.take(taken, axis) for x in own]
        yield slice(start, end), own


@dataclass(frozen=True)
class PackedAttentionGradient(Anchor):
    """`AttentionGradient` within each text. After the result's gradient come the inputs of `PackedAttention`."""

    kind = AttentionGradient.kind
    takes_epilogue = False

    gradient: AttentionGradient
    longest: Dim
    pairs: Dim

    def access(self, position: int) -> Access:
        return Access.ONCE if position < 4 else Access.ROWS

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return self.gradient.infer(*inputs)

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        tokens, (starts, positions, *extras) = inputs[:4], inputs[4:]
        texts = [(slice(0), [x[:1, ..., :0, :0] for x in extras]), *_texts(starts, positions, extras)]
        parts = [self.gradient.evaluate(*(x[..., text, :] for x in tokens), *own) for text, own in texts]
        return [np.concatenate(each, -3 if each[0].ndim > 3 else -2) for each in zip(*parts, strict=True)]

    def flops(self, dy: Value, q: Value, k: Value, v: Value, *others: Value) -> Dim:
        return 2 * dims.product(dy.shape[:-2]) * self.pairs * (3 * q.shape[-1] + 2 * v.shape[-1])
