"""Several elementwise results from one loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gearline.codegen.builder import Builder
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import Array
from gearline.kernels import loops
from gearline.kernels.tensors import Source, Stored
from gearline.ops.base import Anchor

_COST = 12  # instructions for one vector of one result


@dataclass(frozen=True)
class Together(Anchor):
    """Gives back its inputs, which have one shape. What they have in common is read and computed only once.

    All results at an index are computed before any is stored, so each may take the place of an operand.
    """

    streams = False

    def infer(self, *inputs: Value) -> Sequence[Type]:
        if len({x.shape for x in inputs}) != 1:
            raise ShapeError(f"the inputs must have one shape, but are {', '.join(str(x.type) for x in inputs)}")
        return [x.tensor for x in inputs]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return inputs

    def flops(self, *inputs: Value) -> Dim:
        return inputs[0].size * len(inputs)

    def lower(self, k: Builder, inputs: Sequence[Source], outputs: Sequence[Stored]) -> None:
        for index in loops.elements(k, inputs[0].shape, [*inputs, *outputs], _COST * len(inputs)):
            for y, value in zip(outputs, [x.load(index) for x in inputs], strict=True):
                y.store(index, value)
