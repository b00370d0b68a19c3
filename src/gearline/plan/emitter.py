"""Writes the plan for a graph that a backend's passes have prepared.

A segment's first steps check its guards, work out its buffers' offsets and ask for memory. Buffers that die within
their segment lie in one region that all segments share. Those that outlive it lie in a region of their own.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from gearline.codegen.builder import THREAD_COUNT
from gearline.graph import dims
from gearline.graph.core import Graph, Value
from gearline.graph.dims import Derived, Dim, Symbol
from gearline.ops.control import Host
from gearline.ops.symbols import RUN_SEED, Bind, Require
from gearline.plan.assembler import Register
from gearline.plan.backend import Backend
from gearline.plan.control import ControlFlow
from gearline.plan.debug_info import DebugInfoWriter
from gearline.plan.memory import Layout, lay_out
from gearline.plan.overlap import Arrangement, Arranger, Overlap
from gearline.plan.weight_pool import fetched_bytes
from gearline.plan.weights import Weights
from gearline.program.abi import Context, Status
from gearline.program.opcodes import Opcode
from gearline.program.record import Image, Region, Results, Slot
from gearline.schedule.jobs import schedule
from gearline.schedule.segments import Segment, segments
from gearline.schedule.uses import Buffer
from gearline.schedule.views import View


class Emitter:
    """Writes the plan of a model, and gathers all that the plan refers to."""

    def __init__(
        self,
        graph: Graph,
        output_names: Sequence[str],
        backend: Backend,
        disabled: Collection[str],
        overlap: Overlap | None = None,
    ) -> None:
        overlap = overlap or Overlap()
        self.weights = Weights()
        self.asm, self._places, self._tasks = asm, places, _ = backend.new_plan(self.weights)
        self.results: list[Results] = []
        self.input_symbols = _input_symbols(graph)
        self.debug_info = DebugInfoWriter(asm, places)
        self._control = ControlFlow(asm, places, self._block)
        self._arranger = Arranger(overlap, self._tasks.cost, places.offset_in_weights)
        self._arena = asm.region()
        self._reuse_memory, self._fused = "reuse_memory" not in disabled, "fusion" not in disabled
        self._graph, self._output_names, self._marks = graph, output_names, overlap.marks
        self._outputs: dict[int, Slot] = {}
        self._output_addresses = [asm.fresh() for _ in graph.outputs]
        self._own_regions: defaultdict[int, Region] = defaultdict(asm.region)  # all main graphs use the same ones

        asm.symbols[RUN_SEED] = Register(Context.SEED)
        asm.symbols[THREAD_COUNT] = asm.set(asm.fresh(), Register(Context.THREADS))
        for symbol in self.input_symbols:
            asm.symbol(symbol)
        if overlap.weight_pool:
            self._tasks.reserve_pool()
        self.inputs = tuple(places.slot(value.name, value, asm.fresh()) for value in graph.inputs)
        for main in self._main_graphs(graph):
            self._graph, self._region_numbers = main, itertools.count()
            self._tasks.begin(_input_symbols(main))
            views = self._block(main, [Register(slot.address) for slot in self.inputs])
            asm.emit(Opcode.PAUSE, Status.DONE, 0)
            self.debug_info.end(main.outputs, views)
        self.outputs = tuple(
            self._outputs.get(number) or places.slot(name, value, places.handle(value, None))
            for number, (name, value) in enumerate(zip(output_names, graph.outputs, strict=True))
        )
        self.tasks, self.stages = self._tasks.finish(), self._tasks.stage_count
        self.pooled_bytes = fetched_bytes(self._tasks.fetches)
        self.host_calls, self.attachments = self._control.host_calls, self._control.attachments

    def link(self, progress: Callable[[int, int], None]) -> Image:
        """Generates the machine code. After this the plan's steps are final."""
        return self._tasks.link(progress)

    def _main_graphs(self, graph: Graph) -> Iterable[Graph]:
        """The graphs to write whole runs for. A subclass may give several, and branch among them."""
        return [graph]

    def _output_slot(self, number: int, own: Slot) -> Slot:
        """How the runtime sees an output of the present main graph."""
        return own

    def _block(self, graph: Graph, inputs: Sequence[Register]) -> Sequence[View | None]:
        """Writes the steps of a graph whose inputs' addresses are in these registers, and gives its outputs."""
        main, places, tasks = graph is self._graph, self._places, self._tasks
        borders = self._marks.borders(graph)
        steps = schedule(graph, places.constant, fused=self._fused, own_outputs=main, borders=borders)
        for value, view, register in zip(graph.inputs, steps.inputs, inputs, strict=True):
            places.receive(value, view, register)
        outputs = {view.buffer: (number, view) for number, view in enumerate(steps.outputs) if view and main}
        for buffer, (number, _) in outputs.items():
            places.put(buffer, self._output_addresses[number])
        parts, ahead, first_site = segments(steps, outputs), None, len(self._control.host_calls)
        early = list(itertools.takewhile(bool, map(_early_call, parts if main else ())))
        known = {*_input_symbols(graph), *(symbol for op in early if op for symbol in op.binds)}
        for number, segment in enumerate(parts):
            self._check_guards(segment)
            arrangement, layout = ahead or self._arranged(segment, staged=main)
            bounds = _bounds(segment) if main and number == 0 else {}
            ahead = self._arranged(parts[1], staged=main) if bounds else None
            arena, scratch = self._most_memory(*ahead, bounds) if ahead else ([], [])
            self._place_buffers(segment, layout, arena)
            batch = tasks.prepare(arrangement, scratch)
            touched = (buffer for use in segment.uses for buffer in (*use.reads, *use.writes))
            wanted = dict(outputs.pop(buffer) for buffer in touched if buffer in outputs)
            if main and number == 0:  # which spares most runs a return to Python
                wanted |= dict(map(outputs.pop, _sized_at_entry(outputs, parts, _input_symbols(graph))))
            sites: tuple[int, ...] = ()
            if main and number == len(early):  # a run with the last one's shapes starts here, and need not stop again
                wanted |= dict(outputs.pop(x) for x, (_, view) in list(outputs.items()) if _is_settled(view, known))
                sites = tuple(range(first_site, first_site + number))
                start = len(self.results)
            self._ask_for_outputs(wanted, sites, at_entry=main and number == 0)
            tasks.start(batch)
            self.debug_info.tasks(arrangement.entries, steps.joined)
            if segment.end:
                if main:
                    tasks.enter_stage(self._marks.of(segment.end.node).stage or tasks.stage)
                self._control.emit(segment.end)
                self.debug_info.call(segment.end)
        if main and len(parts) > len(early) + 1 and _ends_with_call(*parts[-2:]):
            self.results[start] = replace(self.results[start], last_call=len(self._control.host_calls) - 1)
        return steps.outputs

    def _check_guards(self, segment: Segment) -> None:
        for node in segment.guards:
            assert isinstance(node.op, Require)
            message = self._tasks.message(node, node.op.message, [node.op.test])
            name, causes = next(iter(node.origin), None), self._tasks.causes(node.op.test)
            self.asm.require(self.asm.dim(node.op.test), node.op.code, message, name, causes)

    def _arranged(self, segment: Segment, *, staged: bool) -> tuple[Arrangement, Layout]:
        arrangement = self._arranger.arrange(segment.jobs, segment.commit, self._tasks.stage, staged=staged)
        uses = [*(entry.use for entry in arrangement.entries), *segment.uses[len(segment.jobs) :]]
        return arrangement, lay_out(uses, segment.local if self._reuse_memory else (), arrangement.order)

    def _most_memory(
        self, arrangement: Arrangement, layout: Layout, bounds: Mapping[Symbol, Dim]
    ) -> tuple[list[Register], list[Register]]:
        """The sizes of a later segment's shared region and of its scratch memory, with symbols at their bounds."""
        asm = self.asm
        most = functools.cache(lambda size: asm.dim(dims.substitute(size, bounds)))
        scratch = {self._tasks.scratch_bytes(entry.job): None for entry in arrangement.entries}
        return [layout.offsets(most, asm.add, asm.largest)[1]], [most(size) for size in scratch if size != 0]

    def _place_buffers(self, segment: Segment, layout: Layout, later: Sequence[Register]) -> None:
        """The shared region also gets room for the `later` sizes."""
        asm = self.asm
        for buffer in segment.lasting if self._reuse_memory else (*segment.lasting, *segment.local):
            region = self._own_regions[next(self._region_numbers)]
            self._places.put(buffer, asm.reserve(region, asm.dim(buffer.padded)))
        if self._reuse_memory and (segment.local or later):
            self.debug_info.layout(layout)
            offsets, size = layout.offsets(asm.dim, asm.add, asm.largest)
            base = asm.reserve(self._arena, asm.largest([size, *later]))
            for buffer, offset in offsets.items():
                self._places.put(buffer, base, offset)

    def _ask_for_outputs(self, wanted: Mapping[int, View], early_calls: tuple[int, ...], *, at_entry: bool) -> None:
        for number, view in wanted.items():
            address = self._places.base(view.buffer)
            slot = self._places.slot(self._output_names[number], Value(view.type), address)
            self._outputs[number] = self._output_slot(number, slot)
        if wanted or at_entry or early_calls:
            self.results.append(Results(tuple(wanted), at_entry, early_calls))
            self.asm.emit(Opcode.PAUSE, Status.NEED_RESULTS, len(self.results) - 1)


def _bounds(segment: Segment) -> dict[Symbol, Dim]:
    """The bounds that are given for the symbols which a segment ends by binding."""
    op = segment.end and segment.end.node.op
    return dict(zip(op.symbols, op.most, strict=False)) if isinstance(op, Bind) else {}


def _early_call(segment: Segment) -> Host | None:
    """The host call that is all a segment does, if the runtime can make it without the plan's help."""
    if segment.jobs or not segment.end or any(segment.end.inputs):
        return None
    return op if isinstance(op := segment.end.node.op, Host) and op.role else None


def _ends_with_call(before: Segment, last: Segment) -> bool:
    """Whether a run's last two segments end in a plain host call, of which machine code needs nothing."""
    if not before.end or not isinstance(op := before.end.node.op, Host):
        return False
    return bool(op.role) and not (any(before.end.outputs) or last.jobs or last.guards)


def _is_settled(view: View, known: Collection[Symbol]) -> bool:
    """Whether an output's shape needs no guard to be sensible: all its lengths are numbers, but one that is known.

    That may be what known lengths broadcast to, which is one of them.
    """
    atoms = [dims.as_atom(length) for length in view.type.shape if not isinstance(length, int)]
    if len(atoms) == 1 and isinstance(atom := atoms[0], Derived) and atom.kind == "broadcast":
        return all(dims.as_atom(length) in known for length in atom.args)
    return len(atoms) <= 1 and all(atom in known for atom in atoms)


def _sized_at_entry(
    outputs: Mapping[Buffer, tuple[int, View]], parts: Sequence[Segment], symbols: Sequence[Symbol]
) -> list[Buffer]:
    """The outputs whose shapes follow from the inputs' shapes, and depend on no guard of a later segment."""
    branches = any(part.end and not isinstance(part.end.node.op, Bind) for part in parts)
    if branches or any(part.guards for part in parts[1:]):
        return []
    return [buffer for buffer, (_, view) in outputs.items() if dims.symbols_of(*view.type.shape) <= set(symbols)]


def _input_symbols(graph: Graph) -> list[Symbol]:
    lengths = [length for value in graph.inputs for length in value.type.shape or ()]
    return list(dict.fromkeys(atom for atom in map(dims.as_atom, lengths) if isinstance(atom, Symbol)))
