"""Builds a job's kernel, by wiring its nodes together as sources and sinks."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from gearline.codegen.builder import Builder, Kernel
from gearline.codegen.values import Val
from gearline.engines.schedule import Job
from gearline.engines.views import View
from gearline.graph.core import Type, Value
from gearline.graph.dims import Shape
from gearline.graph.dtypes import DType, working
from gearline.kernels import loops
from gearline.kernels.tensors import Index, Sink, Source, Stored, reshaped_index
from gearline.ops.base import Anchor, Indexed
from gearline.ops.elementwise import Map
from gearline.target import Target


@dataclass(eq=False)
class _Typed:
    type: Type

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def merges(self, outer: int, inner: int) -> bool:
        return True


@dataclass(eq=False)
class _Given(_Typed):
    """A source whose element is at hand: a literal, or what the anchor has just computed."""

    value: Val | None = None

    def load(self, index: Index) -> Val:
        assert self.value is not None
        return self.value


@dataclass(eq=False)
class _Computed(_Typed):
    k: Builder
    op: Indexed
    inputs: Sequence[Source]
    blame: int
    merged: dict[tuple[int, int], bool] = field(default_factory=dict)  # shared inputs are asked many times

    def load(self, index: Index) -> Val:
        return self.k.remember((self, tuple(index), self.k.mask), lambda: self._compute(index))

    def _compute(self, index: Index) -> Val:
        reader, self.k.blame = self.k.blame, self.blame
        value = self.op.element(self.k, self.type, index, *self.inputs)
        self.k.blame = reader
        return value

    def merges(self, outer: int, inner: int) -> bool:
        def input_merges(x: Source) -> bool:
            new = len(self.shape) - len(x.shape)
            spread = [axis < new or x.shape[axis - new] == 1 for axis in (outer, inner)]
            return all(spread) or (not any(spread) and x.merges(outer - new, inner - new))

        if (outer, inner) not in self.merged:
            self.merged[outer, inner] = isinstance(self.op, Map) and all(map(input_merges, self.inputs))
        return self.merged[outer, inner]


@dataclass(eq=False)
class _Epilogue(_Typed):
    """Takes an anchor's result, and stores what the operators after it make of that."""

    given: _Given
    root: Source
    target: Stored

    def store(self, index: Index, value: Val) -> None:
        self.given.value = value
        place = reshaped_index(index, self.shape, self.target.shape)
        self.target.store(place, self.root.load(place))

    def merges(self, outer: int, inner: int) -> bool:
        return self.shape == self.target.shape and self.root.merges(outer, inner) and self.target.merges(outer, inner)


def views_of(job: Job) -> list[View]:
    """By the numbers that a kernel's arguments use."""
    return [*job.operands.values(), *(view for _, view in job.results)]


def kind_of(job: Job) -> str:
    return job.anchor.op.kind if job.anchor else "loop"


class Lowering:
    """Builds one kernel for each distinct job: equal layers share theirs."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._kernels: dict[Hashable, Kernel] = {}

    def kernel(self, job: Job) -> Kernel:
        numbers: dict[Value, Hashable] = {
            value: n for n, value in enumerate([*job.operands, *(y for node in job.nodes for y in node.outputs)])
        }

        def name(value: Value) -> Hashable:
            return numbers[value] if value in numbers or value.data is None else (value.type, value.data.tobytes())

        key = (
            tuple((view.type, view.strides) for view in views_of(job)),
            tuple((node.op, *map(name, node.inputs)) for node in job.nodes),
            tuple(name(value) for value, _ in job.results),
        )
        if key not in self._kernels:
            self._kernels[key] = self._build(job)
        return self._kernels[key]

    def _build(self, job: Job) -> Kernel:
        k, numbers = Builder(self._target), itertools.count()

        def stored(view: View, read_only: bool) -> Stored:
            return Stored(k.operand(next(numbers), view.type.dtype), view.type.shape, view.strides, read_only)

        sources: dict[Value, Source] = {value: stored(view, True) for value, view in job.operands.items()}
        targets = [stored(view, False) for _, view in job.results]

        def source(value: Value) -> Source:
            if value not in sources and value.data is not None:
                return _Given(value.tensor, k.constant(value.data.item(), working(value.dtype)))
            return sources[value]

        given, cost = None, 4
        for blame, node in enumerate(job.nodes):
            result = node.outputs[0]
            if isinstance(node.op, Indexed):
                sources[result] = _Computed(result.tensor, k, node.op, [*map(source, node.inputs)], blame)
                cost += node.op.cost
            else:
                sources[result] = given = _Given(result.tensor)
                k.blame = blame
        root = source(job.results[0][0])
        if job.anchor and given:
            assert isinstance(job.anchor.op, Anchor)
            sinks: Sequence[Sink] = targets if root is given else [_Epilogue(given.type, given, root, targets[0])]
            job.anchor.op.lower(k, [*map(source, job.anchor.inputs)], sinks)
        else:
            loops.copy(k, root, targets[0], cost)
        return k.finish(kind_of(job))
