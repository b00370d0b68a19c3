"""Reductions, softmax and normalisation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gearline.casting import astype
from gearline.graph import dims
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, F64, I32, I64, Array, DType, highest, is_arithmetic, is_float, lowest
from gearline.ops.base import Anchor, Backward, Differentiable
from gearline.ops.elementwise import FUNCTIONS
from gearline.ops.movement import Windows

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder

Combiner = Literal["add", "mul", "max", "min"]


def neutral(function: Combiner, dtype: DType) -> float:
    """The result of combining no elements."""
    return {"add": 0, "mul": 1, "max": lowest(dtype), "min": highest(dtype)}[function]


def _widened(x: Array) -> Array:
    return x.astype(np.float64) if is_float(x.dtype) else x


def term_gradients(
    b: GraphBuilder,
    function: Combiner,
    at: Backward,
    terms: Sequence[Value],
    combine: Callable[[Combiner, Sequence[Value]], Value],
    spread: Callable[[Value], Sequence[Value]],
) -> list[Value]:
    """The gradients of the tensors whose elements a product, a maximum or a minimum has combined.

    `combine` groups other tensors as the operator did these. `spread` gives each element the value of its group.
    """
    wide = F64 if at.y.dtype == F64 else I32  # for counts, in lanes as wide as those of the terms
    if function != "mul":  # ties share
        hits = [_is_result(b, x, y) for x, y in zip(terms, spread(at.y), strict=True)]
        shares = b.div(at.dy, b.cast(combine("add", [b.cast(hit, wide) for hit in hits]), at.dy.dtype))
        return [b.where(hit, share, 0) for hit, share in zip(hits, spread(shares), strict=True)]
    # The product of the others. Zeros are counted and left out, since they could not be divided out again.
    zeros = [b.cast(b.equal(x, 0), wide) for x in terms]
    factors = [b.where(b.equal(x, 0), 1, x) for x in terms]
    counts, wholes = spread(combine("add", zeros)), spread(b.mul(at.dy, combine("mul", factors)))
    groups = zip(zeros, factors, counts, wholes, strict=True)
    return [b.where(b.equal(count, zero), b.div(whole, factor), 0) for zero, factor, count, whole in groups]


def first_extreme(b: GraphBuilder, x: Value, y: Value, taps: Value, count: Dim) -> Value:
    """The number of the first of a window's `count` taps that is the maximum or minimum `y`."""
    axes = [axis for axis, length in enumerate(taps.shape) if length != 1]
    return b.reduce("min", b.where(_is_result(b, x, y), taps, count), axes)


def _is_result(b: GraphBuilder, x: Value, extreme: Value) -> Value:
    return b.map("or", b.equal(x, extreme), b.map("isnan", x))


@dataclass(frozen=True)
class Reduce(Anchor, Differentiable):
    """Combines the elements along `axes`, which stay with length 1."""

    function: Combiner
    axes: tuple[int, ...]

    def infer(self, x: Value) -> Sequence[Type]:
        if not is_arithmetic(x.dtype) or (x.dtype == BOOL and self.function in ("add", "mul")):
            raise ShapeError(f"{self.function} is not defined for {x.dtype.name}")
        return [Type(x.dtype, tuple(1 if axis in self.axes else length for axis, length in enumerate(x.shape)))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        ufunc: Any = FUNCTIONS[self.function].array
        with np.errstate(all="ignore"):
            result = ufunc.reduce(_widened(x), self.axes, keepdims=True, initial=neutral(self.function, x.dtype))
            return [astype(result, x.dtype)]

    def evaluate_dims(self, x: Array) -> Array | None:
        if x.ndim != 1 or not x.size:
            return None
        combine: Any = FUNCTIONS[self.function].dim
        return np.array([functools.reduce(combine, x)], object)

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        (x,) = at.inputs
        if self.function == "add":
            return b.expand(at.dy, x.shape)
        if self.function != "mul" and x.made_by(Windows):  # a pool, in which the first of equal taps wins
            window = [length if axis in self.axes else 1 for axis, length in enumerate(x.shape)]
            count = dims.product(window)
            taps = b.cast(b.reshape(b.iota(count), window), I32 if dims.at_most(count, (1 << 31) - 1) else I64)
            return b.where(b.equal(taps, first_extreme(b, x, at.y, taps, count)), at.dy, 0)
        return term_gradients(
            b, self.function, at, [x], lambda function, terms: b.reduce(function, terms[0], self.axes), lambda y: [y]
        )[0]


@dataclass(frozen=True)
class _AlongRows(Anchor, Differentiable):
    """An operator that works along the last axis of floats, and whose result has its first input's type."""

    def infer(self, x: Value, *others: Value) -> Sequence[Type]:
        if not is_float(x.dtype) or not x.rank:
            raise ShapeError(f"the input must be floats with at least one axis, but is {x.type}")
        return [x.tensor]


@dataclass(frozen=True)
class Softmax(_AlongRows):
    """Softmax, or its logarithm, along the last axis."""

    log: bool = False

    def evaluate(self, x: Array) -> Sequence[Array]:
        with np.errstate(all="ignore"):
            shifted = _widened(x) - _widened(x).max(-1, keepdims=True, initial=-np.inf)
            powers, peaks = np.exp(shifted), shifted == 0
            rest = np.where(peaks, 0, powers).sum(-1, keepdims=True) + (peaks.sum(-1, keepdims=True) - 1)
            return [astype(shifted - np.log1p(rest) if self.log else powers / (1 + rest), x.dtype)]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        return b.emit(SoftmaxGradient(self.log), at.y, at.dy)


@dataclass(frozen=True)
class SoftmaxGradient(_AlongRows):
    """The gradient of a softmax's input, from its result `p` and that result's gradient `g`.

    Gives `p * (g - sum(g * p))`, or with `log`, `g - exp(p) * sum(g)`.
    """

    kind = "softmax_gradient"
    log: bool

    def evaluate(self, p: Array, g: Array) -> Sequence[Array]:
        dtype, p, g = p.dtype, _widened(p), _widened(g)
        with np.errstate(all="ignore"):
            total = (g if self.log else g * p).sum(-1, keepdims=True)
            return [astype(g - np.exp(p) * total if self.log else p * (g - total), dtype)]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        p, g = at.inputs
        if self.log:
            weighted = b.mul(at.dy, b.map("exp", p))
            if position == 0:
                return b.map("neg", b.mul(weighted, b.reduce("add", g, [-1])))
            return b.sub(at.dy, b.reduce("add", weighted, [-1]))
        if position == 0:
            of_g, of_dy = (b.reduce("add", b.mul(each, p), [-1]) for each in (g, at.dy))
            return b.sub(b.mul(at.dy, b.sub(g, of_g)), b.mul(g, of_dy))
        return b.emit(self, p, at.dy)


def _mean(x: Array) -> Array:
    return np.asarray(x.sum(-1, keepdims=True) / np.float64(x.shape[-1]))


@dataclass(frozen=True)
class Norm(_AlongRows):
    """Scales the last axis to a mean square of 1, after moving its mean to 0 if `centred`."""

    epsilon: float
    centred: bool = True

    def evaluate(self, x: Array) -> Sequence[Array]:
        with np.errstate(all="ignore"):
            deviation = _widened(x) - _mean(_widened(x)) if self.centred else _widened(x)
            return [astype(deviation / np.sqrt(_mean(deviation**2) + self.epsilon), x.dtype)]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        return b.emit(NormGradient(self), at.inputs[0], at.dy)


@dataclass(frozen=True)
class NormGradient(_AlongRows):
    """The gradient of a norm's input `x`, from the gradient `g` of its result `n`, the deviation times `r`.

    Gives `r * (g - mean(g) - n * mean(g * n))`, without `mean(g)` unless the norm is centred.
    """

    kind = "norm_gradient"
    norm: Norm

    def evaluate(self, x: Array, g: Array) -> Sequence[Array]:
        with np.errstate(all="ignore"):
            d, g = (each - _mean(each) if self.norm.centred else each for each in (_widened(x), _widened(g)))
            square = _mean(d**2) + self.norm.epsilon
            return [astype((g - d * _mean(g * d) / square) / np.sqrt(square), x.dtype)]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        """It is a symmetric linear map `G` of `g`. For the gradient `u` of its result, that of `x` is therefore
        `-r * (n * mean(u * G(g)) + G(u) * mean(g * n) + G(g) * mean(u * n))`."""
        x, g = at.inputs
        mapped = b.emit(self, x, at.dy)
        if position == 1:
            return mapped
        n, deviation = b.emit(self.norm, x), b.sub(x, b.mean(x, [-1])) if self.norm.centred else x
        spread = b.map("sqrt", b.add(b.mean(b.mul(deviation, deviation), [-1]), self.norm.epsilon))
        triples = (n, at.dy, at.y), (mapped, g, n), (at.y, at.dy, n)
        terms = [b.mul(factor, b.mean(b.mul(p, q), [-1])) for factor, p, q in triples]
        return b.div(functools.reduce(b.add, terms), b.map("neg", spread))
