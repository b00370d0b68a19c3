"""Wires a job's nodes together as the sources and sinks of its kernel."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Sink, Source, Stored, reshaped_index
from gearline.codegen.values import Val
from gearline.graph.core import Type, Value
from gearline.graph.dims import Shape
from gearline.graph.dtypes import DType, working
from gearline.ops.base import Indexed, Movement
from gearline.ops.elementwise import Map
from gearline.schedule.jobs import Job
from gearline.schedule.views import View


@dataclass(eq=False)
class _Typed:
    dtype: DType
    shape: Shape

    def merges(self, outer: int, inner: int) -> bool:
        return True

    def prefetch(self, index: Index) -> None:
        pass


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

    def prefetch(self, index: Index) -> None:
        if isinstance(self.op, Movement):
            self.inputs[0].prefetch(self.op.source(index, self.inputs[0].shape))
        elif isinstance(self.op, Map) and (main := next((x for x in self.inputs if x.shape == self.shape), None)):
            main.prefetch(index)

    def _compute(self, index: Index) -> Val:
        reader, self.k.blame = self.k.blame, self.blame
        value = self.op.element(self.k, Type(self.dtype, self.shape), index, *self.inputs)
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
    """The sink of an anchor. It runs the operators that are fused after the anchor, and stores their result."""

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
    """A job's operands and then its results, in the order by which its kernel's arguments number them."""
    return [*job.operands.values(), *(view for _, view in job.results)]


def kind_of(job: Job) -> str:
    return job.anchor.op.kind if job.anchor else "loop"


def key_of(job: Job) -> Hashable:
    """A key for a job's code: jobs with equal keys can share a kernel."""
    numbers: dict[Value, Hashable] = {
        value: n for n, value in enumerate([*job.operands, *(y for node in job.nodes for y in node.outputs)])
    }

    def name(value: Value) -> Hashable:
        return numbers[value] if value in numbers or value.data is None else (value.type, value.data.tobytes())

    return (
        tuple((view.type, view.strides) for view in views_of(job)),
        tuple((node.op, *map(name, node.inputs)) for node in job.nodes),
        tuple(name(value) for value, _ in job.results),
    )


@dataclass(frozen=True)
class Wiring:
    """What a job's anchor reads and writes. A job without an anchor copies its one source to its one sink."""

    sources: Sequence[Source]
    sinks: Sequence[Sink]
    cost: int  # of the indexed operators, in instructions for one vector

    @classmethod
    def of(cls, k: Builder, job: Job, tensors: Sequence[Stored]) -> Wiring:
        """`tensors` are in the order of `views_of`."""
        sources: dict[Value, Source] = dict(zip(job.operands, tensors, strict=False))
        targets = tensors[len(job.operands) :]

        def source(value: Value) -> Source:
            if value not in sources and value.data is not None:
                return _Given(value.dtype, value.shape, k.constant(value.data.item(), working(value.dtype)))
            return sources[value]

        given, cost = None, 4
        for blame, node in enumerate(job.nodes):
            result = node.outputs[0]
            if isinstance(node.op, Indexed):
                sources[result] = _Computed(result.dtype, result.shape, k, node.op, [*map(source, node.inputs)], blame)
                cost += node.op.cost
            else:
                sources[result] = given = _Given(result.dtype, result.shape)
                k.blame = blame
        k.fused_cost = cost
        root = source(job.results[0][0])
        if not (job.anchor and given):
            return cls([root], targets, cost)
        sinks: Sequence[Sink] = (
            targets if root is given else [_Epilogue(given.dtype, given.shape, given, root, targets[0])]
        )
        return cls([*map(source, job.anchor.inputs)], sinks, cost)
