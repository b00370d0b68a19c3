"""Several elementwise results from one loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import Array
from gearline.ops.base import Anchor


@dataclass(frozen=True)
class MultiOutput(Anchor):
    """Computes its inputs, which have one shape, in one loop. What they share is read and computed only once.

    All results at an index are computed before any is stored, so each may take the place of an operand.
    """

    kind = "together"
    takes_epilogue = False

    def reads_in_step(self, position: int) -> bool:
        return True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        if len({x.shape for x in inputs}) != 1:
            raise ShapeError(f"the inputs must have one shape, but are {', '.join(str(x.type) for x in inputs)}")
        return [x.tensor for x in inputs]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return inputs

    def flops(self, *inputs: Value) -> Dim:
        return inputs[0].size * len(inputs)
