"""Elementwise steps inside a fused operator, between two of its stages."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from gearline.codegen.tensors import Index, Source, broadcast_index
from gearline.codegen.values import Val
from gearline.graph.core import Graph, Type, Value
from gearline.graph.dtypes import F32, Array, DType
from gearline.ops.build import GraphBuilder
from gearline.ops.differentiate import gradients
from gearline.ops.elementwise import Map

Item = TypeVar("Item")
Term: TypeAlias = "int | tuple[Map, tuple[Term, ...]]"  # an extra, by its number, or a map of terms


class Elementwise:
    """A function of each element of a tensor `x`, and of *extras*, which are other tensors that broadcast to it."""

    def apply(self, x: Item, extras: Sequence[Item], compute: Callable[[Map, list[Item]], Item]) -> Item:
        """Takes `x` through the steps, in whatever arithmetic `compute` does."""
        raise NotImplementedError

    def evaluate(self, x: Array, extras: Sequence[Array]) -> Array:
        return self.apply(x, extras, lambda op, args: op.evaluate(*args)[0])

    def gradient(
        self,
        operands: Sequence[Item],
        dtypes: Sequence[DType],
        compute: Callable[[Map, list[Item]], Item],
        constant: Callable[[Array], Item],
    ) -> Item:
        """The gradient of a float32 `x`. The operands are `x`, the result's gradient, and extras of these types."""
        b = GraphBuilder(graph := Graph([Value(Type(dtype, ())) for dtype in (F32, F32, *dtypes)]))
        x, dy, *extras = graph.inputs
        (dx,) = gradients(b, [(self.apply(x, extras, lambda op, inputs: b.emit(op, *inputs)), dy)], [x])
        known = dict(zip(graph.inputs, operands, strict=True))

        def item(value: Value) -> Item:
            return known[value] if value.data is None else constant(value.data)

        for node in graph.nodes:
            assert isinstance(node.op, Map)
            known[node.output] = compute(node.op, [*map(item, node.inputs)])
        return item(dx)

    def kernel(self, extras: Sequence[Source]) -> Callable[[Index, Val], Val]:
        """A function that takes the element at an index through the steps."""
        return lambda index, x: self.apply(x, [e.load(broadcast_index(index, e.shape)) for e in extras], Map.apply)


@dataclass(frozen=True)
class Activation(Elementwise):
    """Steps that may read any earlier result, as `x * sigmoid(x)` does.

    Each is a map and the numbers of its operands, which count `x`, the extras, and the results of the steps.
    """

    steps: tuple[tuple[Map, tuple[int, ...]], ...]
    extras: int

    def apply(self, x: Item, extras: Sequence[Item], compute: Callable[[Map, list[Item]], Item]) -> Item:
        known = [x, *extras[: self.extras]]
        for op, operands in self.steps:
            known.append(compute(op, [known[number] for number in operands]))
        return known[-1] if self.steps else x


@dataclass(frozen=True)
class Chain(Elementwise):
    """Elementwise steps in a row. Each is a map, the position of the running value, and its count of extra inputs."""

    steps: tuple[tuple[Map, int, int], ...]

    @property
    def extras(self) -> int:
        return sum(count for _, _, count in self.steps)

    def apply(self, x: Item, extras: Sequence[Item], compute: Callable[[Map, list[Item]], Item]) -> Item:
        remaining = iter(extras)
        for op, position, count in self.steps:
            others = list(itertools.islice(remaining, count))
            x = compute(op, [*others[:position], x, *others[position:]])
        return x


@dataclass(frozen=True)
class NestedChain(Chain):
    """A chain that computes the other operands of its steps from its extras, so that they need not be stored."""

    terms: tuple[Term, ...]

    @property
    def extras(self) -> int:
        def count(term: Term) -> int:
            return term + 1 if isinstance(term, int) else max(map(count, term[1]))

        return max(map(count, self.terms), default=0)

    def apply(self, x: Item, extras: Sequence[Item], compute: Callable[[Map, list[Item]], Item]) -> Item:
        def value(term: Term) -> Item:
            return extras[term] if isinstance(term, int) else compute(term[0], [*map(value, term[1])])

        return super().apply(x, [*map(value, self.terms)], compute)
