"""Finds the variables whose next value is the old one with rows added, and has them grow in place.

The next value is laid over a buffer that holds the old one and has rows to spare. Concatenations, reshapes and
transposes say where each of its parts then lies. A part that is a view of the old value, and lies just where that
view does, needs no work. The other parts are written, and whoever read the concatenation reads the buffer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Type, Value
from gearline.graph.dims import Dim, Symbol
from gearline.graph.dtypes import I64, U8
from gearline.ops.base import Movement
from gearline.ops.build import GraphBuilder
from gearline.ops.in_place import Strided, Write
from gearline.ops.movement import Concat, Pad, Reshape, Slice, Transpose, replaced
from gearline.ops.symbols import Iota
from gearline.passes.rewrite import Rewriter, dead_code, operands, rewrite
from gearline.program.variables import NO_ROOM
from gearline.schedule.views import View

# With a bound on the dims that users never see, `arena_bytes` does not ask for them.
_MOST_ROWS = 1 << 36
_DEEPEST = 16  # movements between a variable and its next value


class Group:
    """Variables of equal lengths. They share their symbols, so that equal layers still share their kernels."""

    def __init__(self, number: int, length: Dim, next_length: Dim) -> None:
        self.number, self.length, self.next_length = number, length, next_length
        self.capacity = Symbol(f"(capacity {number})", 0, _MOST_ROWS, typical=256).dim
        self.reach = Symbol(f"(reach {number})", 0, _MOST_ROWS, typical=0).dim

    def extent(self, name: str) -> Value:
        return Value(Type(U8, (self.length, self.reach, 0)), name)


@dataclass(frozen=True)
class _Place:
    """Where a value lies in the buffer. `rows` gives, in place of each element's address, its row."""

    view: View
    rows: View

    def through(self, op: Movement, result: Type) -> _Place | None:
        view, rows = self.view.through(op, result), self.rows.through(op, result)
        return _Place(view, rows) if view and rows else None

    @property
    def end_row(self) -> Dim:
        return self.rows.offset + dims.dot([length - 1 for length in self.rows.type.shape], self.rows.strides) + 1

    @property
    def op(self) -> Strided:
        return Strided(self.view.offset, self.view.strides, self.view.type.shape)


@dataclass(eq=False)
class _Append:
    """The rewrite of one variable: its old and next values, and the concatenations that become writes."""

    old: Value
    new: Value
    axis: int
    group: Group
    joins: dict[Value, tuple[_Place, list[tuple[int, _Place]]]] = field(default_factory=dict)  # and parts to write

    def __post_init__(self) -> None:
        shape = replaced(self.old.shape, self.axis, self.group.capacity)
        self.input = self.latest = Value(Type(self.old.dtype, shape), self.old.name)

    def _start(self, type_: Type) -> _Place | None:
        whole, rank = View.dense(self.input.tensor), self.input.rank
        rows = View(whole.buffer, whole.type, 0, replaced((0,) * rank, self.axis, 1))
        return _Place(whole, rows).through(Slice((0,) * rank, (1,) * rank, type_.shape), type_)

    def _lies_at(self, value: Value, depth: int = 0) -> _Place | None:
        """Where a value lies in the buffer, if it is a view of the old value."""
        if value is self.old:
            return self._start(value.tensor)
        moved = value.made_by(Movement)
        inner = self._lies_at(moved[1][0], depth + 1) if moved and depth < _DEEPEST else None
        return inner.through(moved[0], value.tensor) if moved and inner else None

    def _holds_old(self, value: Value, place: _Place | None, depth: int = 0) -> bool:
        """Whether some of the value is at its place already. If so, `joins` now says how the rest gets there."""
        if place is None or depth > _DEEPEST:
            return False
        if (found := self._lies_at(value)) and found.op == place.op:
            return True
        if (node := value.producer) is None:
            return False
        op, inputs = node.op, node.inputs
        if isinstance(op, Reshape | Transpose):
            back = Reshape(inputs[0].shape) if isinstance(op, Reshape) else Transpose(op.inverse)
            return self._holds_old(inputs[0], place.through(back, inputs[0].tensor), depth + 1)
        if not isinstance(op, Concat):
            return False
        writes = []
        for position, (x, start) in enumerate(zip(inputs, op.starts(inputs), strict=False)):
            part = place.through(Slice(replaced((0,) * x.rank, op.axis, start), (1,) * x.rank, x.shape), x.tensor)
            assert part
            if not self._holds_old(x, part, depth + 1):
                writes.append((position, part))
        if len(writes) < len(inputs):
            self.joins[value] = place, writes
        return len(writes) < len(inputs)

    def plan(self, *, may_rewrite: bool) -> bool:
        """Finds the concatenations to replace, and says whether the variable can grow in place."""
        if not self._holds_old(self.new, self._start(self.new.tensor)) or not self.joins:
            return False
        firsts = (part.rows.offset for _, writes in self.joins.values() for _, part in writes)
        return may_rewrite or all(dims.at_most(self.group.length, first) for first in firsts)

    def join(self, b: GraphBuilder, node: Node) -> Value:
        """Replaces one concatenation by a guard on the capacity, writes of the new parts, and a view."""
        (place, writes), group = self.joins[node.output], self.group
        # An inner one guards only its own rows, since the lengths of the rest may not be known yet.
        outermost = node.output is next(reversed(self.joins))
        last = group.next_length if outermost else place.end_row
        for axis, (have, want) in enumerate(zip(self.old.shape, self.new.shape, strict=True)):
            if outermost and axis != self.axis:
                b.same(have, want, f"the lengths of axis {axis} of variable {self.old.name!r} and of its next value")
        first = dims.minimum(group.length, *(part.rows.offset for _, part in writes))
        test = dims.minimum(group.capacity - last, first + group.reach - group.length)
        b.require(test, "variables of growth ", group.number, " need rows ", first, " to ", last, code=NO_ROOM)
        for position, part in writes:
            self.latest = b.emit(Write(part.op), self.latest, node.inputs[position])
        return b.emit(place.op, self.latest)


def append_in_place(graph: Graph, candidates: Mapping[Value, tuple[int, int]]) -> dict[Value, Group]:
    """Makes variables grow in place. `candidates` gives each input's growing axis and next value's number.

    Returns the group of each input that it has replaced by a buffer. The caller adds the groups' own inputs.
    """
    rewriting = _split_selections(graph, candidates)
    groups: dict[tuple[Dim, Dim], Group] = {}
    appends = []
    for old, (axis, output) in candidates.items():
        new = graph.outputs[output]
        key = old.shape[axis], new.shape[axis]
        append = _Append(old, new, axis, groups.get(key) or Group(len(groups), *key))
        if append.plan(may_rewrite=old in rewriting):
            groups[key] = append.group
            appends.append(append)

    joins = {value: append for append in appends for value in append.joins}
    rewrite(graph, lambda b, node: joins[node.output].join(b, node) if joins.keys() & node.outputs else None)

    b, rest, graph.nodes = GraphBuilder(graph), graph.nodes, []
    olds = {}
    for append in appends:
        group = append.group
        b.require(group.capacity - group.length, "a variable is longer than its buffer")
        olds[append.old] = b.slice(append.input, append.axis, 0, group.length)
        graph.inputs[graph.inputs.index(append.old)] = append.input
    graph.nodes += rest
    graph.replace(olds)
    dead_code(graph)
    return {append.old: append.group for append in appends}


def _split_selections(graph: Graph, candidates: Mapping[Value, tuple[int, int]]) -> set[Value]:
    """Writes `where(row < start, old, fresh)` as a concatenation, and returns the variables that it did so for.

    That is a cache which is written at positions that come from data. The rows before the least start are the old
    ones. Where that is less than the old length, as in a padded batch, rows in use are written again.
    """
    nexts = {graph.outputs[output]: (old, axis) for old, (axis, output) in candidates.items()}
    least_starts: dict[Value, Dim] = {}
    found = set()

    def rule(b: Rewriter, node: Node) -> Value | None:
        if len(node.outputs) != 1 or node.output not in nexts or not (parts := operands(node.output, "where")):
            return None
        (old, axis), new = nexts[node.output], node.output
        starts = _row_limit(parts[0], axis - new.rank)
        kept = _extended(b, parts[1], old, axis)
        if starts is None or kept is None or parts[1].shape != new.shape:
            return None
        if starts not in least_starts:
            least = b.clip(b.reduce("min", starts, range(starts.rank)), 0, _MOST_ROWS)
            (least_starts[starts],) = b.dims(least, 0, _MOST_ROWS)
        split = dims.minimum(least_starts[starts], old.shape[axis], new.shape[axis])
        tail = b.slice(b.emit(node.op, *parts), axis, split, new.shape[axis] - split)
        found.add(old)
        return b.emit(Concat(axis), b.slice(kept, axis, 0, split), tail)

    rewrite(graph, rule)
    return found


def _row_limit(test: Value, axis: int) -> Value | None:
    """The `limit` of `row < limit`, where `row` counts along an axis, given from the end."""
    if not (pair := operands(test, "less")) or pair[0].dtype != I64 or pair[0].rank < -axis:
        return None
    rows, limit = pair
    counted = shaped[1][0] if (shaped := rows.made_by(Reshape)) else rows
    return limit if counted.made_by(Iota) and rows.shape[axis] == rows.size == test.shape[axis] else None


def _extended(b: Rewriter, x: Value, old: Value, axis: int) -> Value | None:
    """What `x` pads at the end of an axis, if that is the old value and nothing else reads either."""
    padded = x.made_by(Pad)
    if not padded or not _zeros(padded[0].before) or not _zeros(replaced(padded[0].after, axis)):
        return None
    source = inner = padded[1][0]
    if fitted := inner.made_by(Slice):
        if not _zeros(fitted[0].starts) or set(fitted[0].steps) != {1} or inner.shape[axis] != old.shape[axis]:
            return None
        source = fitted[1][0]
    return inner if source is old and all(b.uses[value] == 1 for value in (x, inner, old)) else None


def _zeros(amounts: Sequence[Dim]) -> bool:
    return all(amount == 0 for amount in amounts)
