"""Writes a program's debug info: which tensors each task reads and writes. It adds no step and no register."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence

from gearline.graph import dims
from gearline.graph.core import Alias, Graph, Op, Value
from gearline.graph.dims import Atom, Derived, Dim, Symbol
from gearline.ops.base import Movement
from gearline.ops.control import Host
from gearline.ops.movement import Reshape, Slice, Transpose
from gearline.ops.packed_tokens import NumberTokens
from gearline.ops.symbols import Sizes
from gearline.passes.lineage import Decode, Repad
from gearline.plan.assembler import Assembler
from gearline.plan.memory import Layout
from gearline.plan.overlap import Entry
from gearline.plan.places import Places
from gearline.program.debug_info import Block, DebugInfo, Formula, Held, Layer, Move, Stored, Work
from gearline.schedule.jobs import Call, is_literal
from gearline.schedule.uses import Buffer
from gearline.schedule.views import View

_LONGEST_TEXT = 40
_LONGEST_VIEW = 8


def layers_of(graph: Graph, names: Iterable[tuple[str, str]]) -> list[Layer]:
    """Lists the model's nodes with their tensors, from the imported graph and each node's name and type.

    The nodes of a function's body all have the name of the call, and make one layer.
    """
    values = [y for part in graph.walk() for y in (*part.inputs, *(y for node in part.nodes for y in node.outputs))]
    aliases = [alias for y in values if not y.made_by(Sizes) for alias in y.holds]
    varying = {alias.name for alias in aliases}
    types = dict(names)
    groups: dict[str, list[tuple[Sequence[str], Sequence[str]]]] = {name: [] for name in types}
    readers: dict[str, set[str]] = {alias.name: {""} for y in graph.outputs for alias in y.holds}
    for node in dict.fromkeys(alias.layer for alias in aliases if alias.layer):
        groups.setdefault(node.name, []).append((node.inputs, node.outputs))
        types.setdefault(node.name, node.op_type)
        for name in node.inputs:
            readers.setdefault(name, set()).add(node.name)
    layers = []
    for name, nodes in groups.items():
        inputs, outputs = ([x for node in nodes for x in node[side]] for side in (0, 1))
        if len(nodes) > 1:
            inner = set(outputs)
            inputs = [x for x in dict.fromkeys(inputs) if x in varying and x not in inner]
            outputs = [y for y in outputs if y in varying and readers.get(y) != {name}]
        layers.append(Layer(name, types[name], *([x * (x in varying) for x in side] for side in (inputs, outputs))))
    return layers


def _unmoved(value: Value) -> Value:
    for _ in range(_LONGEST_VIEW):
        if moved := value.made_by(Movement):
            value = moved[1][0]
    return value


class DebugInfoWriter:
    def __init__(self, asm: Assembler, places: Places) -> None:
        self._asm, self._places = asm, places
        self._numbers: dict[Dim | Atom, int] = {}
        self._formulas: list[Formula] = []
        self._texts: list[str] = []
        self._known: dict[tuple[Value, View], int] = {}
        self._values: list[Stored] = []
        self._buffers: dict[Buffer, int] = {}
        self._tasks: list[Work] = []
        self._host_calls: list[Work] = []
        self._ends: list[Work] = []
        self._stops: list[int] = []
        self._blocks: list[Block] = []
        self._tokens = -1  # the value that gives each position's packed token. It lasts for the whole run.

    def tasks(self, entries: Sequence[Entry], joined: Mapping[Value, View]) -> None:
        for entry in entries:
            job = entry.job
            if job.anchor and isinstance(job.anchor.op, NumberTokens):
                self._tokens = self._value(*job.results[2])
            literals = (
                x.data.item() for node in job.nodes for x in node.inputs if is_literal(x) and x.data is not None
            )
            # No task writes all of a concatenation, so it shows only where some view of it is read.
            wholes = {x: joined[x] for x in map(_unmoved, job.operands) if x in joined}
            work = self._work((), ()) if entry.fetch else self._work((job.operands | wholes).items(), job.results)
            self._tasks.append(work._replace(finite=all(map(math.isfinite, literals))))

    def call(self, call: Call) -> None:
        """Records a host call, after its steps have been written."""
        if isinstance((node := call.node).op, Host):
            reads, writes = zip(node.inputs, call.inputs, strict=True), zip(node.outputs, call.outputs, strict=True)
            self._host_calls.append(self._work(reads, writes))

    def end(self, outputs: Sequence[Value], views: Sequence[View | None]) -> None:
        """Records the outputs, after the step that ends a run."""
        self._ends.append(self._work(zip(outputs, views, strict=True), ()))
        self._stops.append(len(self._asm.steps))

    def layout(self, layout: Layout) -> None:
        typical = functools.cache(dims.typical)
        offsets, _ = layout.offsets(typical, operator.add, functools.partial(max, default=0))
        self._blocks += [Block(self._buffer(x), offset, typical(x.size)) for x, offset in offsets.items()]

    def packed(self, layers: Sequence[Layer], symbols: Sequence[Symbol]) -> bytes:
        typical = {symbol.name: symbol.typical for symbol in symbols}
        plan = self._values, self._tasks, self._host_calls, self._ends, self._stops, self._blocks
        return DebugInfo(layers, self._formulas, self._texts, typical, *plan).packed()

    def _work(self, reads: Iterable[tuple[Value, View | None]], writes: Iterable[tuple[Value, View | None]]) -> Work:
        position = len(self._tasks) + len(self._host_calls) + len(self._ends)
        return Work(self._all(reads), self._all(writes), position=position, gear=len(self._ends))

    def _all(self, pairs: Iterable[tuple[Value, View | None]]) -> list[int]:
        return [self._value(value, view) for value, view in pairs if view]

    def _value(self, value: Value, view: View) -> int:
        if (value, view) not in self._known:
            shape, strides = self._dims(view.type.shape), self._dims(view.strides)
            buffer = self._buffer(view.buffer) if self._places.offset_in_weights(view.buffer) is None else -1
            holds: dict[tuple[str, str], Held] = {}
            for alias in sorted(filter(self._is_bound, value.holds), key=lambda alias: len(alias.moves)):
                if (key := (alias.name, alias.layer.name if alias.layer else "")) not in holds:
                    holds[key] = Held(*key, [self._move(op) for op in alias.moves])
            place = self._dim(view.offset), *self._places.start(view.buffer), buffer
            self._known[value, view] = len(self._values)
            self._values.append(Stored(view.type.dtype.name, shape, strides, *place, list(holds.values())))
        return self._known[value, view]

    def _buffer(self, buffer: Buffer) -> int:
        return self._buffers.setdefault(buffer, len(self._buffers))

    def _is_bound(self, alias: Alias) -> bool:
        """Whether all symbols in an alias have registers yet. A slice may start where a later task says."""
        lengths = [length for op in alias.moves for length in op.expressions()]
        return all(symbol in self._asm.symbols for symbol in dims.symbols_of(*lengths))

    def _move(self, op: Op) -> Move:
        if isinstance(op, Decode):
            return "decode", op.scale, op.zero
        if isinstance(op, Repad):
            return "repad", self._tokens
        if isinstance(op, Transpose):
            return "transpose", op.order
        if isinstance(op, Reshape):
            return "reshape", self._dims(op.shape)
        assert isinstance(op, Slice)
        return "slice", self._dims(op.starts), self._dims(op.steps), self._dims(op.shape)

    def _dims(self, lengths: Iterable[Dim]) -> list[int]:
        return [self._dim(length) for length in lengths]

    def _dim(self, dim: Dim | Atom) -> int:
        if dim not in self._numbers:
            formula: Formula
            if isinstance(dim, Symbol):
                formula = "register", self._asm.symbols[dim]
            elif isinstance(dim, Derived):
                formula = dim.kind, *self._dims(dim.args)
            elif isinstance(dim, dims.Expr):
                formula = "sum", *([c, *map(self._dim, monomial)] for monomial, c in dims.ordered_terms(dim))
            else:
                assert not isinstance(dim, Atom)
                formula = int(dim)
            self._numbers[dim] = len(self._formulas)
            self._formulas.append(formula)
            self._texts.append(text if len(text := str(dim)) <= _LONGEST_TEXT else "?")
        return self._numbers[dim]
