"""Turns a graph into a list of jobs, each a kernel's worth of nodes with a view for every operand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gearline.engines.fusion import fuse, keeps_positions
from gearline.engines.views import View
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dims import Dim, terms_of
from gearline.ops.base import Access, Anchor, Indexed, Movement
from gearline.ops.movement import Concat, Slice, Transpose, replaced
from gearline.plan.memory import Use

_MOST_TERMS = 64


@dataclass(frozen=True)
class Job:
    """A kernel call. `nodes` are in order, and compute `results` from `operands` and constant scalars."""

    nodes: tuple[Node, ...]
    anchor: Node | None
    operands: dict[Value, View]
    results: tuple[tuple[Value, View], ...]

    @functools.cached_property
    def use(self) -> Use:
        reads = tuple(view.buffer for view in self.operands.values())
        (_, target), *others = self.results
        moved: set[Value] = set()  # values read at other positions than the one being written
        for node in reversed(self.nodes):
            for position, value in enumerate(node.inputs):
                if node is self.anchor or node.output in moved or not keeps_positions(node, position):
                    moved.add(value)
        replaces = tuple(
            view.buffer
            for value, view in self.operands.items()
            if value not in moved and view.is_whole and view.buffer.size == target.buffer.size
            and reads.count(view.buffer) == 1 and target.is_whole and not others
        )  # fmt: skip
        return Use(reads, tuple(view.buffer for _, view in self.results), replaces)


@dataclass(frozen=True)
class Call:
    """A node that the plan itself carries out. Its tensors are dense, and None stands for an opaque value."""

    node: Node
    inputs: tuple[View | None, ...]
    outputs: tuple[View | None, ...]

    @property
    def use(self) -> Use:
        return Use(tuple(view.buffer for view in self.inputs if view))


@dataclass(frozen=True)
class Schedule:
    inputs: tuple[View | None, ...]
    steps: tuple[Job | Call, ...]
    outputs: tuple[View | None, ...]


def is_literal(value: Value) -> bool:
    """Round scalars go into the code. Others are operands, so that kernels which differ only in them are shared."""
    if value.data is None or value.data.size != 1 or value.dtype.kind not in "biuf":
        return False
    number = float(value.data.item())
    return value.dtype.kind != "f" or not abs(number) < float("inf") or (number * 64).is_integer()


def schedule(graph: Graph, constant: Callable[[Value], View], *, fused: bool, own_outputs: bool) -> Schedule:
    """With `own_outputs`, each output is all of a buffer that jobs write and that is no other output."""
    scheduler = _Scheduler(graph, constant, fused)
    inputs = tuple(map(scheduler.given, graph.inputs))
    for node in graph.nodes:
        scheduler.visit(node)
    free = {view.buffer for step in scheduler.steps if isinstance(step, Job) for _, view in step.results}
    outputs = []
    for value in graph.outputs:
        view = scheduler.dense(value)
        if view and own_outputs:
            if not (view.is_whole and view.buffer in free):
                view = scheduler.compute(value, View.dense(value.tensor))
            free.discard(view.buffer)
        outputs.append(view)
    return Schedule(inputs, tuple(scheduler.steps), tuple(outputs))


def _serves_as_stored(view: View) -> bool:
    """An offset that has grown along a long chain of slices is ended by a copy, which keeps compile time linear."""
    return view.allows(Access.DENSE) and len(terms_of(view.offset)) <= _MOST_TERMS


class _Scheduler:
    def __init__(self, graph: Graph, constant: Callable[[Value], View], fused: bool) -> None:
        self.steps: list[Job | Call] = []
        self._constant, self._fusion = constant, fuse(graph, enabled=fused)
        self._views: dict[Value, View] = {}
        self._places: dict[Value, View] = {}
        self._starts: dict[Node, list[Dim]] = {}  # of each concatenation's inputs

    def given(self, value: Value) -> View | None:
        if not value.opaque:
            self._views[value] = View.dense(value.tensor)
        return self._views.get(value)

    def _view(self, value: Value) -> View | None:
        return self._views.get(value) if value.data is None else self._constant(value)

    def _suitable(self, value: Value, access: Access) -> View:
        if (view := self._view(value)) and view.allows(access):
            return view
        self._views[value] = self.compute(value, View.dense(value.tensor))
        return self._views[value]

    def dense(self, value: Value) -> View | None:
        return None if value.opaque else self._suitable(value, Access.DENSE)

    def _place(self, value: Value) -> View:
        """Where a stored value goes."""
        chain = [value]
        while chain[-1] not in self._places and chain[-1] in self._fusion.inside:
            chain.append(self._fusion.inside[chain[-1]][0].output)
        self._places.setdefault(chain[-1], View.dense(chain[-1].tensor))
        for inner in reversed(chain[:-1]):
            self._places[inner] = self._part(*self._fusion.inside[inner])
        return self._places[value]

    def _part(self, node: Node, position: int) -> View:
        """Where an input of a concatenation or a transpose lies in the result."""
        x, whole = node.inputs[position], self._place(node.output)
        if isinstance(node.op, Concat):
            if node not in self._starts:
                self._starts[node] = node.op.starts(node.inputs)
            starts = replaced((0,) * x.rank, node.op.axis, self._starts[node][position])
            part = whole.through(Slice(starts, (1,) * x.rank, x.shape), x.tensor)
        else:
            assert isinstance(node.op, Transpose)
            part = whole.through(Transpose(node.op.inverse), x.tensor)
        assert part
        return part

    def visit(self, node: Node) -> None:
        fusion = self._fusion
        if not isinstance(node.op, Indexed | Anchor):
            inputs = tuple(map(self.dense, node.inputs))
            self.steps.append(Call(node, inputs, tuple(map(self.given, node.outputs))))
            return
        result = node.outputs[0]
        if isinstance(node.op, Movement) and node not in fusion.assembled and result not in fusion.inside:
            view = (source := self._view(node.inputs[0])) and source.through(node.op, result.tensor)
            if view and (result not in fusion.stored or _serves_as_stored(view)):
                self._views[result] = view
                return
        if node in fusion.assembled:
            for position, value in enumerate(node.inputs):
                if fusion.inside.get(value) != (node, position) and value.size != 0:
                    self.compute(value, self._part(node, position))
            self._views[result] = self._place(result)
        elif result in fusion.stored:
            self._add_job([(value, self._place(value)) for value in node.outputs], fusion.anchors.get(result))
            self._views.update({value: self._place(value) for value in node.outputs})

    def compute(self, value: Value, target: View) -> View:
        """Writes a value, which may be in memory already, to `target`."""
        self._add_job([(value, target)], None)
        return target

    def _add_job(self, results: Sequence[tuple[Value, View]], anchor: Node | None) -> None:
        nodes: dict[Node, None] = {}
        operands: dict[Value, View] = {}
        if anchor and isinstance(anchor.op, Anchor):
            for position, value in enumerate(anchor.inputs):
                if (access := anchor.op.access(position)) not in (Access.ONCE, Access.OFTEN):
                    operands[value] = self._suitable(value, access)

        def reach(value: Value) -> None:
            if value in operands or value.producer in nodes or is_literal(value):
                return
            if view := self._view(value):
                operands[value] = view
            else:
                assert value.producer
                for x in value.producer.inputs:
                    reach(x)
                nodes[value.producer] = None

        reach(results[0][0])
        self.steps.append(Job(tuple(nodes), anchor, operands, tuple(results)))
