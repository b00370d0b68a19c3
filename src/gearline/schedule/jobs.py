"""Turns a graph into *jobs*: groups of fused nodes, each of which is one kernel call, with a view for every operand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from gearline.graph.core import Graph, Node, Value
from gearline.graph.dims import Dim, terms_of
from gearline.ops.base import Access, Anchor, Indexed, Movement
from gearline.ops.elementwise import Map
from gearline.ops.in_place import Overwrite, Write
from gearline.ops.movement import Concat, Pad, Slice, Transpose, replaced
from gearline.ops.multi_output import MultiOutput
from gearline.schedule.fusion import Fusion, fuse, keeps_positions
from gearline.schedule.uses import Buffer, Use
from gearline.schedule.views import View

_MOST_TERMS = 64


@dataclass(frozen=True)
class Job:
    """A kernel call. `nodes` are in order, and compute `results` from `operands` and constant scalars."""

    nodes: tuple[Node, ...]
    anchor: Node | None
    operands: dict[Value, View]
    results: tuple[tuple[Value, View], ...]

    @functools.cached_property
    def aligned(self) -> tuple[Buffer, ...]:
        """The input buffers that it may overwrite: it reads each element just before it writes the same place."""
        reads, target = [view.buffer for view in self.operands.values()], self.results[0][1]
        moved: set[Value] = set()  # values read at other positions than the one being written
        for node in reversed(self.nodes):
            for position, value in enumerate(node.inputs):
                if node.outputs[0] in moved or not keeps_positions(node, position):
                    moved.add(value)
        return tuple(
            view.buffer
            for value, view in self.operands.items()
            if value not in moved and view.is_whole and view.buffer.size == target.buffer.size
            and reads.count(view.buffer) == 1 and target.is_whole
        )  # fmt: skip

    @functools.cached_property
    def use(self) -> Use:
        reads, writes = (tuple(view.buffer for _, view in each) for each in (self.operands.items(), self.results))
        return Use(reads, writes, self.aligned)

    @property
    def cannot_fail(self) -> bool:
        return all(isinstance(node.op, Map | Movement | Pad | Concat | MultiOutput) for node in self.nodes)

    def redirected(self, buffers: Mapping[Buffer, Buffer]) -> Job:
        """The same job with some of its buffers replaced."""

        def moved(value: Value, view: View) -> tuple[Value, View]:
            return value, replace(view, buffer=buffers.get(view.buffer, view.buffer))

        operands = dict(moved(*item) for item in self.operands.items())
        return replace(self, operands=operands, results=tuple(moved(*item) for item in self.results))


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
    joined: dict[Value, View]  # the concatenations that jobs write in parts


def is_literal(value: Value) -> bool:
    """Whether a constant goes into the code, as round scalars do. Others are operands, so kernels are shared."""
    if value.data is None or value.data.size != 1 or value.dtype.kind not in "biuf":
        return False
    number = float(value.data.item())
    return value.dtype.kind != "f" or not abs(number) < float("inf") or (number * 64).is_integer()


def schedule(
    graph: Graph, constant: Callable[[Value], View], *, fused: bool, own_outputs: bool, borders: Sequence[Value] = ()
) -> Schedule:
    """Orders a graph's jobs and calls. With `own_outputs`, each output gets a whole buffer that jobs write."""
    scheduler = _Scheduler(constant, fuse(graph, enabled=fused, borders=borders))
    inputs = tuple(map(scheduler.given, graph.inputs))
    scheduler.place_writes(graph)
    for node in graph.nodes:
        scheduler.visit(node)
    free = {view.buffer for step in scheduler.steps if isinstance(step, Job) for _, view in step.results}
    free -= {view.buffer for view in inputs if view}
    outputs = []
    for value in graph.outputs:
        view = scheduler.dense(value)
        if view and own_outputs:
            if not (view.is_whole and view.buffer in free):
                view = scheduler.compute(value, View.dense(value.tensor))
            free.discard(view.buffer)
        outputs.append(view)
    scheduler.overwrite({view.buffer for view in outputs if view})
    return Schedule(inputs, tuple(scheduler.steps), tuple(outputs), scheduler.joined)


def _serves_as_stored(view: View) -> bool:
    """Whether a view can stand for a stored value. A long offset is ended by a copy, to keep compiles linear."""
    return view.allows(Access.DENSE) and len(terms_of(view.offset)) <= _MOST_TERMS


class _Scheduler:
    def __init__(self, constant: Callable[[Value], View], fusion: Fusion) -> None:
        self.steps: list[Job | Call] = []
        self.joined: dict[Value, View] = {}
        self._constant, self._fusion = constant, fusion
        self._views: dict[Value, View] = {}
        self._places: dict[Value, View] = {}
        self._starts: dict[Node, list[Dim]] = {}  # of each concatenation's inputs
        self._overwrites: list[Node] = []

    def given(self, value: Value) -> View | None:
        if not value.opaque:
            self._views[value] = View.dense(value.tensor)
        return self._views.get(value)

    def place_writes(self, graph: Graph) -> None:
        """Places the results of `Write` nodes first, since an earlier job may compute straight into one."""
        for node in graph.nodes:
            if isinstance(node.op, Write):
                self._views[node.output] = self._places[node.output] = self._views[node.inputs[0]]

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
        """Where an input of a concatenation, a write or a transpose lies in the result."""
        x, whole = node.inputs[position], self._place(node.output)
        if isinstance(node.op, Concat):
            if node not in self._starts:
                self._starts[node] = node.op.starts(node.inputs)
            starts = replaced((0,) * x.rank, node.op.axis, self._starts[node][position])
            part = whole.through(Slice(starts, (1,) * x.rank, x.shape), x.tensor)
        elif isinstance(node.op, Write):
            part = whole.through(node.op.place, x.tensor)
        else:
            assert isinstance(node.op, Transpose)
            part = whole.through(Transpose(node.op.inverse), x.tensor)
        assert part
        return part

    def visit(self, node: Node) -> None:
        fusion = self._fusion
        if isinstance(node.op, Write):
            self._fill(node, 1)
            return
        if isinstance(node.op, Overwrite):
            self._overwrites.append(node)
            return
        if not isinstance(node.op, Indexed | Anchor):
            inputs = tuple(map(self.dense, node.inputs))
            self.steps.append(Call(node, inputs, tuple(map(self.given, node.outputs))))
            return
        result = node.outputs[0]
        if isinstance(node.op, Movement) and node not in fusion.assembled:
            view = (source := self._view(node.inputs[0])) and source.through(node.op, result.tensor)
            if view and result not in fusion.inside and (result not in fusion.stored or _serves_as_stored(view)):
                self._views[result] = view
                return
            if view and isinstance(node.op, Slice):  # copied from its view, so that all parts of a split share a kernel
                self._views[result] = view
        if node in fusion.assembled:
            for position in range(len(node.inputs)):
                self._fill(node, position)
            self._views[result] = self._place(result)
            if isinstance(node.op, Concat):
                self.joined[result] = self._views[result]
        elif result in fusion.stored:
            self._add_job([(value, self._place(value)) for value in node.outputs], fusion.anchors.get(result))
            self._views.update({value: self._place(value) for value in node.outputs})

    def _fill(self, node: Node, position: int) -> None:
        """Copies an input to its part of the result, unless it was computed there."""
        value = node.inputs[position]
        if self._fusion.inside.get(value) != (node, position) and value.size != 0:
            self.compute(value, self._part(node, position))

    def overwrite(self, outputs: set[Buffer]) -> None:
        """Ends the schedule with the jobs that put new values in the place of inputs."""
        if not self._overwrites:
            return
        olds = {self._views[node.inputs[0]].buffer for node in self._overwrites}
        pairs = []
        for old, new in (node.inputs for node in self._overwrites):
            view = self._suitable(new, Access.DENSE)
            if view.buffer in olds:  # it would be gone by the time it is read, as in a swap
                view = self.compute(new, View.dense(new.tensor))
            pairs.append((new, view, self._views[old]))
        jobs: list[Job] = []
        while self.steps and isinstance(step := self.steps[-1], Job) and step.cannot_fail:
            jobs.append(step)
            self.steps.pop()
        jobs.reverse()
        earlier = {buffer for step in self.steps for buffer in step.use.writes}
        wanted = {view.buffer: target.buffer for _, view, target in pairs if view.is_whole}
        shared = _in_place(jobs, wanted, outputs | earlier)
        for new, view, target in pairs:
            if shared.get(view.buffer) is not target.buffer:
                jobs.append(Job((), None, {new: view}, ((new, target),)))
        self.steps += [job.redirected(shared) for job in jobs]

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


def _in_place(jobs: Sequence[Job], wanted: Mapping[Buffer, Buffer], kept: Collection[Buffer]) -> dict[Buffer, Buffer]:
    """Picks the pairs of `wanted`, new buffer to old, that can be one and the same memory.

    `jobs` end the run, and none can fail. Buffers in `kept` are needed as they are, before the jobs or after them.
    """
    last_read = {buffer: time for time, job in enumerate(jobs) for buffer in job.use.reads}
    chosen = {}
    for time, job in enumerate(jobs):
        for _, target in job.results:
            if (old := wanted.get(new := target.buffer)) and target.is_whole and new not in kept and old not in kept:
                read = last_read.get(old, -1)
                if read < time or (read == time and old in job.aligned):
                    chosen[new] = old
    return chosen
