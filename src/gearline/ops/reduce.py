"""Reductions, softmax and normalisation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gearline.codegen.builder import Builder
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dtypes import BOOL, Array, DType, highest, is_arithmetic, is_float, lowest
from gearline.kernels import loops, rows
from gearline.kernels.tensors import Sink, Source
from gearline.ops.base import Anchor
from gearline.ops.elementwise import FUNCTIONS

Combiner = Literal["add", "mul", "max", "min"]


def neutral(function: Combiner, dtype: DType) -> float:
    """The result of combining no elements."""
    return {"add": 0, "mul": 1, "max": lowest(dtype), "min": highest(dtype)}[function]


def _widened(x: Array) -> Array:
    return x.astype(np.float64) if is_float(x.dtype) else x


@dataclass(frozen=True)
class Reduce(Anchor):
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
            return [np.asarray(result).astype(x.dtype)]

    def evaluate_dims(self, x: Array) -> Array | None:
        if x.ndim != 1 or not x.size:
            return None
        combine: Any = FUNCTIONS[self.function].dim
        return np.array([functools.reduce(combine, x)], object)

    def lower(self, k: Builder, inputs: Sequence[Source], outputs: Sequence[Sink]) -> None:
        start, combine = neutral(self.function, inputs[0].dtype), FUNCTIONS[self.function].kernel
        loops.reduce(k, inputs[0], outputs[0], self.axes, start, combine, sums=self.function == "add")


def _row_type(x: Value) -> Sequence[Type]:
    if not is_float(x.dtype) or not x.rank:
        raise ShapeError(f"the input must be floats with at least one axis, but is {x.type}")
    return [x.tensor]


@dataclass(frozen=True)
class Softmax(Anchor):
    """Along the last axis."""

    log: bool = False

    def infer(self, x: Value) -> Sequence[Type]:
        return _row_type(x)

    def evaluate(self, x: Array) -> Sequence[Array]:
        with np.errstate(all="ignore"):
            shifted = _widened(x) - _widened(x).max(-1, keepdims=True, initial=-np.inf)
            powers, peaks = np.exp(shifted), shifted == 0
            rest = np.where(peaks, 0, powers).sum(-1, keepdims=True) + (peaks.sum(-1, keepdims=True) - 1)
            return [(shifted - np.log1p(rest) if self.log else powers / (1 + rest)).astype(x.dtype)]

    def lower(self, k: Builder, inputs: Sequence[Source], outputs: Sequence[Sink]) -> None:
        rows.softmax(k, inputs[0], outputs[0], log=self.log)


@dataclass(frozen=True)
class Norm(Anchor):
    """Scales the last axis to a mean square of 1, after moving its mean to 0 if `centred`."""

    epsilon: float
    centred: bool = True

    def infer(self, x: Value) -> Sequence[Type]:
        return _row_type(x)

    def evaluate(self, x: Array) -> Sequence[Array]:
        def mean(wide: Array) -> Array:
            return np.asarray(wide.sum(-1, keepdims=True) / np.float64(x.shape[-1]))

        with np.errstate(all="ignore"):
            deviation = _widened(x) - mean(_widened(x)) if self.centred else _widened(x)
            return [(deviation / np.sqrt(mean(deviation**2) + self.epsilon)).astype(x.dtype)]

    def lower(self, k: Builder, inputs: Sequence[Source], outputs: Sequence[Sink]) -> None:
        rows.normalise(k, inputs[0], outputs[0], self.epsilon, centred=self.centred)
