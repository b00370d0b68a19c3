"""The gradients of `If` and `Loop`. Each is another `If` or `Loop`, which computes its subgraph again and then back.

So a loop keeps only its carried values, for each round. Random numbers are a hash of the round, and come out the same.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Type, Value
from gearline.graph.dims import Dim, Shape, Symbol
from gearline.ops.block_transpose import BlockTranspose, swap_last_axes
from gearline.ops.build import GraphBuilder
from gearline.ops.control import If, Loop
from gearline.ops.copies import copied
from gearline.ops.gather import Gather
from gearline.ops.movement import Reshape, Slice, Transpose, replaced
from gearline.ops.products import MatMul
from gearline.ops.scatter import Scatter

Gradients = Callable[[GraphBuilder, Sequence[tuple[Value, Value]], Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class ControlBackward:
    """What the rules are told of a node. They give the gradient of each input at the positions `wanted`."""

    node: Node
    wanted: Sequence[int]  # for a loop, also the carried values that only come to vary in later rounds
    cotangents: dict[int, Value]  # by the position of the output
    gradients: Gradients


def _input(graph: Graph, type_: Type) -> Value:
    graph.inputs.append(x := Value(type_))
    return x


def _builder(outer: GraphBuilder, graph: Graph) -> GraphBuilder:
    b = GraphBuilder(graph)
    b.origin = outer.origin
    return b


def _as_shape(b: GraphBuilder, x: Value, shape: Shape) -> Value:
    """`x` with other names for its lengths."""
    return x if x.shape == shape else b.emit(Slice((0,) * x.rank, (1,) * x.rank, shape), x)


def _row(b: GraphBuilder, x: Value, index: Dim) -> Value:
    return b.reshape(b.slice(x, 0, index, 1), x.shape[1:])


def if_gradients(b: GraphBuilder, op: If, at: ControlBackward) -> list[Value]:
    def backward(branch: Graph) -> Graph:
        inner = _builder(b, graph := copied(branch, {}))
        results = [(graph.outputs[i], _input(graph, dy.tensor)) for i, dy in at.cotangents.items()]
        results = [(y, _as_shape(inner, dy, y.shape)) for y, dy in results]
        graph.outputs = at.gradients(inner, results, [graph.inputs[i] for i in at.wanted])
        return graph

    types = tuple(at.node.inputs[i].type for i in at.wanted)
    mirror = If(types, (), op.test, backward(op.then), backward(op.otherwise))
    return b.emit_all(mirror, *at.node.inputs, *at.cotangents.values())


def keeps_shapes(op: Loop) -> bool:
    """Whether the carried values have the same shapes in all rounds, as they must to be kept in one tensor each."""
    return dims.symbols_of(*(n for x in op.body.inputs[: op.carried] for n in x.shape)).isdisjoint(op.binds)


class _Deferred(NamedTuple):
    """A term of the gradient of a value that all rounds read. They stack its `parts`, of which `total` makes it."""

    position: int
    parts: Sequence[Value]
    total: Callable[..., Value]


def loop_gradients(b: GraphBuilder, op: Loop, at: ControlBackward) -> list[Value]:
    node, n = at.node, op.carried
    rounds, history = _record_rounds(node, op)
    index = Symbol("round", below=rounds)
    now = rounds - 1 - index.dim
    forward = copied(op.body, {op.index: now})
    inner = _builder(b, body := Graph(forward.inputs[n:]))
    given = list(node.inputs[n:])

    def present(stack: Value) -> Value:
        given.append(stack)
        return _row(inner, _input(body, stack.tensor), now)

    # The forward body's carried inputs stay the values to differentiate by, so each gets a node that makes it.
    for x, stack in zip(forward.inputs, history, strict=False):
        x.producer = Node(Reshape(x.shape), [present(stack)], [x], b.origin)
        body.nodes.append(x.producer)
    body.nodes += forward.nodes
    varying = [i for i in at.wanted if i < n]
    carried = [Value(forward.inputs[i].type) for i in varying]
    results = [(forward.outputs[i], dy) for i, dy in zip(varying, carried, strict=True)]
    for i, dy in at.cotangents.items():
        if i >= n:
            results.append((forward.outputs[i], _as_shape(inner, present(dy), forward.outputs[i].shape)))
    lookups = _lookups(forward, {forward.inputs[i]: i for i in at.wanted if i >= n}, index)
    whole = [i for i in at.wanted if i >= n and i not in lookups.values()]
    by = [*(forward.inputs[i] for i in (*varying, *whole)), *(lookup.output for lookup in lookups)]
    found = iter(at.gradients(inner, results, by))

    body.outputs = [next(found) for _ in varying]
    initial = [at.cotangents.get(i) or b.full(x.shape, 0, x.dtype) for i, x in zip(varying, carried, strict=True)]
    deferred, summed = list[_Deferred](), list[int]()
    for i in whole:
        if product := _deferred_product(inner, i, term := next(found), index):
            deferred.append(product)
            continue
        summed.append(i)
        carried.append(Value(term.type))
        body.outputs.append(inner.add(carried[-1], term))
        initial.append(b.full(term.shape, 0, term.dtype))
    deferred += [_deferred_lookup(inner, i, lookup, next(found)) for lookup, i in lookups.items()]
    parts = [x for each in deferred for x in each.parts]
    body.inputs[:0], body.outputs = carried, body.outputs + parts
    types = *(x.type for x in carried), *(Type(x.dtype, (rounds, *x.shape)) for x in parts)
    outputs = iter(b.emit_all(Loop(types, (), index, rounds, 0, len(carried), body), *initial, *given))

    totals = {i: next(outputs) for i in (*varying, *summed)}
    for i, own, total in deferred:
        term = total(b, *(next(outputs) for _ in own))
        totals[i] = b.add(totals[i], term) if i in totals else term
    return [totals[i] for i in at.wanted]


def _record_rounds(node: Node, op: Loop) -> tuple[Dim, list[Value]]:
    """Makes a loop stack the carried values with which its rounds begin. Gives the number of rounds, and the stacks."""
    rounds, binds, kept = op.trips, op.binds, op.body.inputs[: op.carried]
    if len(node.outputs) > op.carried:
        rounds = node.outputs[op.carried].shape[0]
    elif not dims.at_most(0, op.again):
        binds = *binds, Symbol("rounds")
        rounds = binds[-1].dim
    stacks = [Value(Type(x.dtype, (rounds, *x.shape)), producer=node) for x in kept]
    op.body.outputs = op.body.outputs + kept
    node.op = replace(op, types=(*op.types, *(x.type for x in stacks)), binds=binds)
    node.outputs = node.outputs + stacks
    return rounds, stacks


def _outlives(index: Symbol, body: Graph, *values: Value) -> bool:
    """Whether these values have the same shapes in all rounds."""
    outer = dims.symbols_of(*(length for x in body.inputs for length in x.type.shape or ())) - {index}
    return dims.symbols_of(*(length for x in values for length in x.shape)) <= outer


def _lookups(body: Graph, positions: dict[Value, int], index: Symbol) -> dict[Node, int]:
    """The readers of those inputs of which each round only takes some rows, each with its input's position.

    Adding up a whole gradient in each round would take time that grows with the square of their number.
    """
    readers = [(node, x) for node in body.nodes for x in node.inputs if x in positions]
    others = {x for node, x in readers if _axis_of(node) is None or not _outlives(index, body, node.output)}
    return {node: positions[x] for node, x in readers if x not in others and x not in body.outputs}


def _axis_of(node: Node) -> int | None:
    """The one axis along which a node takes rows, if it does."""
    if not isinstance(op := node.op, Slice):
        return op.axis if isinstance(op, Gather) else None
    spans = zip(op.starts, op.steps, op.shape, node.inputs[0].shape, strict=True)
    cut = [axis for axis, (start, step, length, whole) in enumerate(spans) if (start, step, length) != (0, 1, whole)]
    return cut[0] if len(cut) == 1 else None


def _deferred_lookup(b: GraphBuilder, position: int, node: Node, dy: Value) -> _Deferred:
    x, axis, op = node.inputs[0], _axis_of(node), node.op
    assert axis is not None
    if isinstance(op, Slice):
        rows = b.add(b.mul(b.iota(op.shape[axis]), op.steps[axis]), op.starts[axis])
    else:
        rows = node.inputs[1]

    def total(b: GraphBuilder, updates: Value, rows: Value) -> Value:
        return b.emit(Scatter("add", axis), b.full(x.shape, 0, x.dtype), b.move_axis(updates, 0, axis), rows)

    return _Deferred(position, [dy, rows], total)


def _deferred_product(b: GraphBuilder, position: int, term: Value, index: Symbol) -> _Deferred | None:
    """The sum of all rounds' products is one deeper product, which is much faster where the batch is small."""
    moves: list[Reshape | Transpose] = []
    while term.producer and isinstance(term.producer.op, Reshape | Transpose):
        moves.insert(0, term.producer.op)
        (term,) = term.producer.inputs
    if not (product := term.made_by(MatMul)) or term.rank != 2 or not _outlives(index, b.graph, *product[1]):
        return None
    left, right = product[1]
    swapped = left.made_by(BlockTranspose)

    def total(b: GraphBuilder, *stacks: Value) -> Value:
        p, q = (b.reshape(x, replaced(x.shape[1:], 0, x.shape[0] * x.shape[1])) for x in stacks)
        result = b.matmul(swap_last_axes(b, p), q)
        for move in moves:
            result = b.emit(move, result)
        return result

    return _Deferred(position, [swapped[1][0] if swapped else b.move_axis(left, 0, 1), right], total)
