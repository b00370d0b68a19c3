"""Scans: running sums, products and log-sum-exps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gearline.casting import astype
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dtypes import F64, I64, Array, DType, is_float, is_integer
from gearline.ops.base import Anchor, Backward, Differentiable
from gearline.ops.elementwise import FUNCTIONS
from gearline.ops.movement import reversed_along

if TYPE_CHECKING:
    from gearline.ops.build import GraphBuilder

NEUTRALS = {"add": 0, "mul": 1, "logaddexp": -math.inf}


def carried_type(dtype: DType) -> DType:
    return F64 if is_float(dtype) else dtype


@dataclass(frozen=True)
class Cumulate(Anchor, Differentiable):
    """Element `i` along `axis` combines the input's elements 0 to `i`. Floats are carried in float64."""

    function: Literal["add", "mul", "logaddexp"]
    axis: int

    def infer(self, x: Value) -> Sequence[Type]:
        if not is_float(x.dtype) and not (is_integer(x.dtype) and "i" in FUNCTIONS[self.function].kinds):
            raise ShapeError(f"{self.function} is not defined for {x.dtype.name}")
        return [x.tensor]

    def evaluate(self, x: Array) -> Sequence[Array]:
        ufunc: Any = FUNCTIONS[self.function].array
        with np.errstate(all="ignore"):
            return [astype(ufunc.accumulate(x.astype(carried_type(x.dtype)), self.axis), x.dtype)]

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        (x,), sums = at.inputs, Cumulate("add", self.axis)

        def from_the_end(op: Cumulate, terms: Value) -> Value:
            return reversed_along(b, b.emit(op, reversed_along(b, terms, self.axis)), self.axis)

        if self.function == "add":
            return from_the_end(sums, at.dy)
        if self.function == "mul":
            # A factor is divided out of the later results. For the first zero they are taken again without it.
            zero = b.equal(x, 0)
            first = b.map("and", zero, b.equal(b.emit(sums, b.cast(zero, I64)), 1))
            at_first = from_the_end(sums, b.mul(at.dy, b.emit(self, b.where(first, 1, x))))
            return b.where(first, at_first, b.div(from_the_end(sums, b.mul(at.dy, at.y)), b.where(zero, 1, x)))

        def positive_part(dy: Value) -> Value:
            """The sum over j >= i of `dy[j] * exp(x[i] - y[j])`, by logarithms, so that nothing overflows."""
            logs = b.where(b.map("less_equal", dy, 0), -math.inf, b.sub(b.map("log", dy), at.y))
            return b.map("exp", b.add(x, from_the_end(self, logs)))

        return b.sub(positive_part(at.dy), positive_part(b.map("neg", at.dy)))
