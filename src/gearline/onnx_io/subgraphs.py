"""Builds the core `If` and `Loop` from Python functions that build their subgraphs.

Such a function may read any value from around it. Afterwards the subgraph is closed: those values become its inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gearline.graph import dims
from gearline.graph.core import Graph, Node, ShapeError, Type, Value
from gearline.graph.dims import Dim, Symbol
from gearline.onnx_io.registry import Context, LoopMemo, NotNative
from gearline.ops.control import Control, If, Loop
from gearline.ops.symbols import Bind, Sizes


@dataclass(frozen=True)
class Round:
    """What one round of a loop gives. The loop goes on while `again >= 0`."""

    carried: Sequence[Value]
    stacked: Sequence[Value] = ()
    again: Dim = 0


Body = Callable[[Context, Dim, list[Value]], Round]


def loop(b: Context, trips: Dim, initial: Sequence[Value], body: Body) -> tuple[list[Value], list[Value]]:
    """Runs `body(inner, index, carried)` at most `trips` times. Gives the last carried values, and the stacked ones.

    `body` is called again whenever a carried length turns out to change, so it must only add nodes to `inner`.
    A loop within it then starts from the lengths that it found to change, or the calls would double with each level.
    """
    _require_plain(initial, "carries")
    trips = dims.minimum(dims.maximum(trips, 0), dims.LONGEST)
    index = Symbol("round", below=trips)
    memo = b.memo.next_inner(b.origin)
    types, changing = _recalled(b, [x.tensor for x in initial], memo)
    while True:
        graph = Graph([Value(type_) for type_ in types])
        inner = b.child(graph)
        inner.rounds, inner.memo = (*b.rounds, index.dim), memo
        memo.met.clear()
        result = body(inner, index.dim, list(graph.inputs))
        graph.outputs = [*result.carried, *result.stacked]
        _require_plain(graph.outputs, "carries or stacks")
        if (wider := _widened(b, types, [x.tensor for x in result.carried], changing)) is None:
            break
        types, changing = wider
        groups: dict[Dim, int] = {symbol.dim: group for group, symbol in enumerate(changing)}
        memo.changing = {
            (i, axis): groups[n] for i, x in enumerate(types) for axis, n in enumerate(x.shape) if n in groups
        }

    local = {index, *changing, *_bound_in(graph)}
    lengths = {n: _fresh(b) for x in result.stacked for n in x.shape if dims.symbols_of(n) & local}
    count = () if dims.at_most(0, result.again) else (_fresh(b),)
    rounds = count[0].dim if count else trips
    types += [
        Type(x.dtype, (rounds, *(lengths[n].dim if n in lengths else n for n in x.shape))) for x in result.stacked
    ]
    binds = (*changing, *lengths.values(), *(count if result.stacked else ()))
    op = Loop(tuple(types), binds, index, trips, result.again, len(initial), graph)
    outputs = b.emit_all(op, *initial, *_close(graph))
    return outputs[: len(initial)], outputs[len(initial) :]


def _recalled(b: Context, initial: Sequence[Type], memo: LoopMemo) -> tuple[list[Type], list[Symbol]]:
    """Gives new symbols to the lengths that are known to change. Axes of a group that start equal share one."""
    symbols: dict[tuple[int, Dim], Symbol] = {}

    def length(place: tuple[int, int], start: Dim) -> Dim:
        return symbols.setdefault((memo.changing[place], start), _fresh(b)).dim if place in memo.changing else start

    types = [
        Type(x.dtype, tuple(length((i, axis), n) for axis, n in enumerate(x.shape))) for i, x in enumerate(initial)
    ]
    return types, list(symbols.values())


def _widened(
    b: Context, before: Sequence[Type], after: Sequence[Type], changing: Sequence[Symbol]
) -> tuple[list[Type], list[Symbol]] | None:
    """Types that cover a round's start and its end, with their new symbols, or None if `before` does already.

    Axes that start equal and end equal share a symbol. Such groups only ever split, so this reaches a fixed point.
    """
    ends: dict[Dim, dict[Dim, None]] = {}
    for old, new in zip(before, after, strict=True):
        if old.dtype != new.dtype:
            raise ShapeError(f"a carried value must keep its element type, but {old} becomes {new}")
        if len(old.shape) != len(new.shape):
            raise NotNative(f"a carried value changes its rank, from {old} to {new}")
        for start, end in zip(old.shape, new.shape, strict=True):
            ends.setdefault(start, {})[end] = None
    free = {symbol.dim for symbol in changing}
    if all(len(found) == 1 and (start in free or start in found) for start, found in ends.items()):
        return None
    symbols = {(start, end): _fresh(b) for start in ends for end in ends[start] if start in free or start != end}
    types = [
        Type(old.dtype, tuple(symbols[n].dim if n in symbols else n[0] for n in zip(old.shape, new.shape, strict=True)))
        for old, new in zip(before, after, strict=True)
    ]
    return types, list(symbols.values())


def branch(b: Context, test: Dim, then: Graph, otherwise: Graph) -> list[Value]:
    """The outputs of `then` where `test >= 0`, else those of `otherwise`. Each was built by a child of `b`."""
    _require_plain([*then.outputs, *otherwise.outputs], "gives")
    symbols: dict[tuple[Dim, Dim], Symbol] = {}

    def either(one: Dim, other: Dim) -> Dim:
        return one if one == other else symbols.setdefault((one, other), _fresh(b)).dim

    types = []
    for x, y in zip(then.outputs, otherwise.outputs, strict=True):
        if x.dtype != y.dtype:
            raise ShapeError(f"the branches must give one element type, but give {x.type} and {y.type}")
        if x.rank != y.rank:
            raise NotNative(f"the branches give different ranks, {x.type} and {y.type}")
        types.append(Type(x.dtype, tuple(map(either, x.shape, y.shape))))
    return b.emit_all(If(tuple(types), tuple(symbols.values()), test, then, otherwise), *_close(then, otherwise))


def _bound_in(graph: Graph) -> list[Symbol]:
    """The symbols that the graph's own nodes give values to."""
    ops = [node.op for node in graph.nodes]
    return [
        s for op in ops for s in (op.symbols if isinstance(op, Bind) else op.binds if isinstance(op, Control) else ())
    ]


def _fresh(b: Context) -> Symbol:
    return Symbol(b.origin[0] if b.origin else "length")


def _require_plain(values: Iterable[Value], verb: str) -> None:
    for x in values:
        if x.opaque:
            raise NotNative(f"it {verb} a {x.type}, which machine code cannot hold")


def _close(*graphs: Graph) -> list[Value]:
    """Gives all these graphs an input for each value that one of them reads from outside, and returns those values."""
    outside: dict[Value, None] = {}
    for graph in graphs:
        own = {*graph.inputs, *(x for node in graph.nodes for x in node.outputs)}
        outside.update({x: None for x in graph.uses() if x not in own and x.data is None})
    _require_plain(outside, "reads")
    passed = [x for x in outside if not x.made_by(Sizes)]
    for graph in graphs:
        inside = {x: Value(x.type, x.name) for x in passed}
        graph.inputs += inside.values()
        for x in graph.uses():
            if x in outside and x not in inside and x.producer:  # dims are known inside too, so they need no buffer
                node = Node(x.producer.op, [], [], x.producer.origin)
                inside[x] = Value(x.type, x.name, producer=node)
                node.outputs.append(inside[x])
                graph.nodes.insert(0, node)
        for node in graph.nodes:
            node.inputs = [inside.get(x, x) for x in node.inputs]
        graph.outputs = [inside.get(x, x) for x in graph.outputs]
    return passed
