"""A run-time check of a tensor's elements. Unlike a guard on a bound symbol, it does not end a segment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Source
from gearline.codegen.values import Val
from gearline.errors import Error, InvalidInput
from gearline.graph.core import ShapeError, Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, Array
from gearline.ops.base import Indexed


@dataclass(frozen=True)
class Checked(Indexed):
    """`x`, where `holds` is true. Reading any other element raises `error`. None in `message` shows that element."""

    pure = False

    message: tuple[str | Dim | None, ...]
    error: type[Error] = InvalidInput

    def infer(self, x: Value, holds: Value) -> Sequence[Type]:
        if holds.type != Type(BOOL, x.shape):
            raise ShapeError(f"the test of a {x.type} must be bool of that shape, but is {holds.type}")
        return [x.tensor]

    def evaluate(self, x: Array, holds: Array) -> Sequence[Array]:
        if not holds.all():
            raise self.error("".join(str(x[~holds][0] if part is None else part) for part in self.message))
        return [x]

    def rereads(self, position: int, result: Type, *inputs: Value) -> bool:
        return False

    def element(self, k: Builder, result: Type, index: Index, x: Source, holds: Source) -> Val:
        value = x.load(index)
        k.check(holds.load(index), value, *self.message)
        return value
