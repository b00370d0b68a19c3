"""Operators that connect tensors with symbolic dims."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.casting import astype
from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index
from gearline.codegen.values import Val
from gearline.errors import InvalidInput
from gearline.graph import dims
from gearline.graph.core import Op, Type, Value
from gearline.graph.dims import Dim, Shape, Symbol
from gearline.graph.dtypes import I64, Array, DType
from gearline.ops.base import Indexed

RUN_SEED = Symbol("seed", -(1 << 63), 1 << 63)  # every engine binds it, to a new number for each run


@dataclass(frozen=True)
class Sizes(Indexed):
    """A small tensor of dims, such as a shape. One that only feeds other shapes never exists at run time."""

    items: Shape
    shape: tuple[int, ...]
    dtype: DType = I64

    def infer(self) -> Sequence[Type]:
        return [Type(self.dtype, self.shape)]

    def evaluate(self) -> Sequence[Array]:
        return [astype(np.array(self.items, I64), self.dtype).reshape(self.shape)]

    def element(self, k: Builder, result: Type, index: Index) -> Val:
        position = k.integer(dims.dot(index, dims.dense_strides(self.shape)))
        value = k.integer(self.items[0])
        for i, item in enumerate(self.items[1:], 1):
            value = k.select(position.eq(i), k.integer(item), value)
        return value.to(self.dtype)


@dataclass(frozen=True)
class Iota(Indexed):
    """0, 1, ..., `length - 1`, as int64."""

    length: Dim

    def infer(self) -> Sequence[Type]:
        return [Type(I64, (self.length,))]

    def evaluate(self) -> Sequence[Array]:
        return [np.arange(dims.static(self.length), dtype=I64)]

    def element(self, k: Builder, result: Type, index: Index) -> Val:
        return k.integer(index[0])


@dataclass(frozen=True)
class Bind(Op):
    """Gives symbols the values of an int64 tensor's elements, clamped to plus or minus `dims.LONGEST`.

    `most` may give a bound on each. Work memory for those is then asked for ahead, as if no data decided its size.
    """

    pure = False
    effects = True

    symbols: tuple[Symbol, ...]
    most: Shape = ()

    def infer(self, x: Value) -> Sequence[Type]:
        assert (x.dtype, x.size) == (I64, len(self.symbols))
        return []


@dataclass(frozen=True)
class Require(Op):
    """A guard: the run fails with the error `code` unless `test >= 0`. The dims in `message` show as their values."""

    effects = True

    test: Dim
    message: tuple[str | Dim, ...]
    code: str = InvalidInput.code

    def infer(self) -> Sequence[Type]:
        return []


def contents(value: Value) -> Array | None:
    """What is known of a value's elements at compile time: a constant's data, or an object array of dims."""
    if sizes := value.made_by(Sizes):
        return np.array(sizes[0].items, object).reshape(sizes[0].shape)
    return value.data
