"""Fused attention. `passes/attention.py` makes it from the operators that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, I64, Array
from gearline.ops.base import Access, Anchor, Backward, Differentiable
from gearline.ops.build import GraphBuilder
from gearline.ops.chain import Chain
from gearline.ops.elementwise import broadcast_shapes
from gearline.ops.movement import numbers
from gearline.ops.products import MatMul
from gearline.ops.reduce import Softmax, SoftmaxGradient

LEAST_GAP = 1024  # below a row's largest score, from which on a mask counts as hiding a key
WIDEST_MARGIN = 1 << 62


@dataclass(frozen=True)
class Attention(Anchor, Differentiable):
    """`softmax(chain(q @ k')) @ v` in float32, for `q` [..., queries, d], `k` [..., keys, d] and `v` [..., keys, e].

    Further inputs are the chain's extras. With `guarded`, a row of the softmax that is NaN counts as zeros. With
    `drops`, one more input says which weights dropout keeps. Only the first three inputs have gradients.

    The rest only saves work. Each `group` of neighbours along the last of the leading axes has equal keys and values.
    If there is a `gain`, the chain magnifies a change of a score by no more than that, and a last input is the chain's
    `VisibleKeys`.
    """

    chain: Chain
    guarded: bool
    group: int = 1
    gain: float | None = None
    drops: bool = False

    def access(self, position: int) -> Access:
        return Access.ONCE if position < 3 else Access.OFTEN

    def infer(self, q: Value, k: Value, v: Value, *extras: Value) -> Sequence[Type]:
        return [Type(F32, (*broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], v.shape[-1]))]

    def evaluate(self, q: Array, k: Array, v: Array, *extras: Array) -> Sequence[Array]:
        return [_product(self.dropped(self.weights(_product(q, k.swapaxes(-1, -2)), extras), extras), v)]

    def weights(self, scores: Array, extras: Sequence[Array]) -> Array:
        (weights,) = Softmax().evaluate(self.chain.evaluate(scores, extras))
        return np.nan_to_num(weights) if self.guarded else weights

    def dropped(self, x: Array, extras: Sequence[Array]) -> Array:
        return np.where(extras[self.chain.extras], x, 0) if self.drops else x

    def backward(self, inputs: Sequence[Value]) -> tuple[AttentionGradient, Sequence[Value]]:
        """The operator for its gradients, and the inputs that it needs. It has no use for what only saves work."""
        return AttentionGradient(replace(self, group=1, gain=None)), inputs[: len(inputs) - (self.gain is not None)]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        op, inputs = self.backward(at.inputs)
        return by_head(b, b.emit_all(op, at.dy, *inputs)[position])

    def flops(self, q: Value, k: Value, v: Value, *extras: Value) -> Dim:
        return 2 * dims.product(self.infer(q, k, v)[0].shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])


def _product(a: Array, b: Array) -> Array:
    return MatMul().evaluate(a, b)[0]


def by_token(axes: Sequence[Dim]) -> Shape:
    """Turns a shape or an index `[batch, ..., heads, tokens, d]` into `[batch, ..., tokens, heads, d]`."""
    return (*axes[:-3], axes[-2], axes[-3], axes[-1]) if len(axes) > 3 else tuple(axes)


def by_head(b: GraphBuilder, x: Value) -> Value:
    """Undoes `by_token`."""
    return b.move_axis(x, -2, -3) if x.rank > 3 else x


@dataclass(frozen=True)
class AttentionGradient(Anchor):
    """The gradients of an attention's queries, keys and values, from that of its result and from its inputs.

    They have the result's leading axes, and lie `by_token`, as the products before an attention want them.
    """

    kind = "attention_gradient"
    takes_epilogue = False
    attention: Attention

    def access(self, position: int) -> Access:
        return Access.ONCE if position < 4 else Access.OFTEN

    def infer(self, dy: Value, *inputs: Value) -> Sequence[Type]:
        return [Type(F32, by_token((*dy.shape[:-2], *x.shape[-2:]))) for x in inputs[:3]]

    def evaluate(self, dy: Array, q: Array, k: Array, v: Array, *extras: Array) -> Sequence[Array]:
        op, scores = self.attention, _product(q, k.swapaxes(-1, -2))
        p, dp = op.weights(scores, extras), op.dropped(_product(dy, v.swapaxes(-1, -2)), extras)
        operands, dtypes = (scores, *SoftmaxGradient(log=False).evaluate(p, dp), *extras), [x.dtype for x in extras]
        ds = op.chain.gradient(operands, dtypes, lambda step, args: step.evaluate(*args)[0], np.asarray)
        ds, kept = np.broadcast_to(ds, p.shape), op.dropped(p, extras)
        results = _product(ds, k), _product(ds.swapaxes(-1, -2), q), _product(kept.swapaxes(-1, -2), dy)
        return [x.transpose(numbers(by_token(range(x.ndim)))) for x in results]

    def flops(self, dy: Value, q: Value, k: Value, v: Value, *extras: Value) -> Dim:
        return 2 * dims.product(dy.shape[:-1]) * k.shape[-2] * (3 * q.shape[-1] + 2 * v.shape[-1])


@dataclass(frozen=True)
class VisibleKeys(Anchor):
    """Finds the keys that the masks in a chain leave to each query, by taking scores of 0 through it.

    The inputs are the chain's extras, which broadcast to `[..., keys]`. A key is hidden if its result lies below the
    row's largest by both `LEAST_GAP` and half of that one's size, so that no rounding comes near the gap. The result is
    `[..., 3]`: the first visible key, one more than the last, and the *margin*, which is half of the smallest gap.
    """

    kind = "visible_keys"
    takes_epilogue = False
    chain: Chain

    def access(self, position: int) -> Access:
        return Access.OFTEN

    def infer(self, *extras: Value) -> Sequence[Type]:
        return [Type(I64, (*broadcast_shapes(*(x.shape for x in extras))[:-1], 3))]

    def evaluate(self, *extras: Array) -> Sequence[Array]:
        bias = self.chain.evaluate(np.zeros((), F32), extras)
        keys, top = np.arange(bias.shape[-1]), np.fmax.reduce(bias, -1, keepdims=True, initial=-np.inf)
        with np.errstate(all="ignore"):
            hidden = bias < top - np.maximum(abs(top) / 2, LEAST_GAP)
            margin = np.fmin((top[..., 0] - bias.max(-1, initial=-np.inf, where=hidden)) / 2, WIDEST_MARGIN)
        first, stop = np.where(hidden, len(keys), keys), np.where(hidden, 0, keys + 1)
        return [np.stack([first.min(-1, initial=len(keys)), stop.max(-1, initial=0), margin.astype(I64)], -1)]

    def flops(self, *extras: Value) -> Dim:
        return dims.product(broadcast_shapes(*(x.shape for x in extras)))
