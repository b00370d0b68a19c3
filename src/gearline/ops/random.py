"""Random bits. They are a hash of their position, so any element can be computed alone, on any thread or engine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index
from gearline.codegen.values import Val
from gearline.graph import dims
from gearline.graph.core import Type
from gearline.graph.dims import Shape
from gearline.graph.dtypes import U64, Array
from gearline.ops.base import Indexed
from gearline.ops.movement import numbers


def _hash(words: Sequence[Any]) -> Any:
    """Each word picks an output of SplitMix64 (Steele, Lea and Flood), which seeds the next. For arrays and `Val`s."""
    state: Any = 0
    for word in words:
        state = state + (word + 1) * 0x9E3779B97F4A7C15
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
        state = (state ^ state >> 27) * 0x94D049BB133111EB
        state = state ^ state >> 31
    return state


@dataclass(frozen=True)
class RandomBits(Indexed):
    """Uniform uint64. Different keys give independent tensors; one with `RUN_SEED` in it differs from run to run."""

    pure = False
    cost = 40

    shape: Shape
    key: Shape

    def infer(self) -> Sequence[Type]:
        return [Type(U64, self.shape)]

    def evaluate(self) -> Sequence[Array]:
        shape = numbers(self.shape)
        key = [np.array([word % (1 << 64)], U64) for word in numbers(self.key)]
        return [_hash([*key, np.arange(math.prod(shape), dtype=U64)]).reshape(shape)]

    def element(self, k: Builder, result: Type, index: Index) -> Val:
        position = dims.dot(index, dims.dense_strides(self.shape))
        bits: Val = _hash([k.integer(word).to(U64) for word in (*self.key, position)])
        return bits
