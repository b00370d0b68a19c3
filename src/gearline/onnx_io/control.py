"""ONNX's If, Loop and Scan, as branches and loops in machine code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx

from gearline.graph import dims
from gearline.graph.core import Graph, ShapeError, Value
from gearline.graph.dims import Dim, Symbol
from gearline.graph.dtypes import BOOL
from gearline.onnx_io.boundary import declared_shape, element_type, fed_inputs
from gearline.onnx_io.passing import branch_with_sequences, loop_with_sequences
from gearline.onnx_io.registry import Context, NeedsValue, NotNative
from gearline.onnx_io.schemas import BadShapes
from gearline.onnx_io.subgraphs import Round, loop

# Converts a subgraph's nodes into a builder, on these inputs and the values around it, and gives its outputs.
Inline = Callable[[Context, onnx.GraphProto, Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class Taken:
    """The result of an `If` of which only this branch can run."""

    graph: onnx.GraphProto


def _check_arity(name: str, graph: onnx.GraphProto, inputs: int, outputs: int) -> None:
    for what, have, want in (("inputs", len(fed_inputs(graph)), inputs), ("outputs", len(graph.output), outputs)):
        if have != want:
            raise ShapeError(f"{name} must have {want} {what}, but has {have}")


def _holds(b: Context, condition: Value) -> Dim:
    """A test that is `>= 0` just when the condition is true."""
    if condition.opaque:
        raise NeedsValue(condition)
    if condition.dtype != BOOL:
        raise ShapeError(f"a condition must be a bool, but is {condition.type}")
    return b.dims(b.scalar(condition), 0, 1)[0] - 1


def if_(
    b: Context, inline: Inline, condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> list[Value] | Taken:
    _check_arity("then_branch", then_branch, 0, len(b.wanted))
    _check_arity("else_branch", else_branch, 0, len(b.wanted))
    test = _holds(b, condition)
    sides = (then_branch, test), (else_branch, -1 - test)
    for side, taken in sides:
        if b.proves(taken):
            return Taken(side)
    graphs, builders, start = (Graph([]), Graph([])), [], Symbol("start")
    try:
        for graph, (side, taken), (other, other_taken) in zip(graphs, sides, sides[::-1], strict=True):
            builders.append(inner := b.child(graph))
            inner.assume(taken)
            try:
                graph.outputs = inline(inner, side, [])
            except BadShapes as error:
                b.require(other_taken, f"the branch that was taken cannot run. {str(error).rstrip('.')}")
                if graph is graphs[0]:
                    return Taken(other)
                b.graph.nodes += graphs[0].nodes  # to convert it again would double the work with each level of nesting
                return graphs[0].outputs
        return branch_with_sequences(b, test, builders[0], builders[1], start)
    except (NeedsValue, NotNative):  # once the condition is known, the branch is part of the graph around it
        raise NeedsValue(condition) from None


def loop_(
    b: Context,
    inline: Inline,
    most: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: onnx.GraphProto,
) -> list[Value]:
    count = len(initial)
    _check_arity("the body", body, 2 + count, 1 + max(len(b.wanted), count))
    trips = dims.LONGEST if most is None else b.dims(b.scalar(most))[0]
    if condition is not None:
        trips = dims.select(_holds(b, condition), trips, 0)

    def step(inner: Context, index: Dim, carried: list[Value]) -> Round:
        counters = inner.sizes(index), inner.constant(True, BOOL)
        shapes = [(1,) * len(declared_shape(declared.type) or ()) for declared in fed_inputs(body)[:2]]
        again, *results = inline(inner, body, [*map(inner.reshape, counters, shapes), *carried])
        # Without a condition to start from, the specification has the body's own ignored.
        return Round(results[:count], results[count:], 0 if condition is None else _holds(inner, again))

    try:
        with b.attempt():
            last, stacked = loop_with_sequences(b, trips, initial, step)
    except BadShapes as error:
        if dims.at_most(1, trips):
            raise
        b.require(-trips, f"the body cannot run. {str(error).rstrip('.')}")
        return [*initial, *(_nothing_stacked(b, declared, error) for declared in body.output[1 + count :])]
    return [*last, *stacked]


def _nothing_stacked(b: Context, declared: onnx.ValueInfoProto, error: BadShapes) -> Value:
    """The body could not say what it stacks, so its declaration has to."""
    if (dtype := element_type(declared.type)) is None:
        raise error
    return b.full([0, *(n if isinstance(n, int) else 0 for n in declared_shape(declared.type) or ())], 0, dtype)


def scan(
    b: Context,
    inline: Inline,
    *inputs: Value,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> list[Value]:
    lengths, values = (inputs[0], inputs[1:]) if b.opset < 9 else (None, inputs)
    if not 1 <= num_scan_inputs <= len(values):
        raise ShapeError(f"num_scan_inputs must be from 1 to {len(values)}, but is {num_scan_inputs}")
    if opaque := [x for x in values if x.opaque]:
        raise NotNative(f"it scans a {opaque[0].type}, which machine code cannot hold")
    count = len(values) - num_scan_inputs
    _check_arity("the body", body, len(values), max(len(b.wanted), count))
    results = len(body.output) - count

    def each(name: str, given: Sequence[int] | None, number: int) -> Sequence[int]:
        if given is not None and len(given) != number:
            raise ShapeError(f"{name} must have {number} elements, but is {list(given)}")
        for item in given if given and name.endswith("directions") else ():
            b.choice(f"each of {name}", item, 0, 1)
        return given or [0] * number

    if b.opset < 9:
        scanner = _Scanner(inline, body, count, each("directions", directions, num_scan_inputs))
        return scanner.batched(b, lengths, values)
    scanner = _Scanner(inline, body, count, each("scan_input_directions", scan_input_directions, num_scan_inputs))
    axes = each("scan_input_axes", scan_input_axes, num_scan_inputs)
    scanned = [b.move_axis(x, axis, 0) for x, axis in zip(values[count:], axes, strict=True)]
    last, stacked = scanner.run(b, values[:count], scanned, _common_length(b, scanned, 0))
    backwards = each("scan_output_directions", scan_output_directions, results)
    for y, axis, backward in zip(stacked, each("scan_output_axes", scan_output_axes, results), backwards, strict=True):
        ordered = b.slice(y, 0, y.shape[0] - 1, y.shape[0], -1) if backward else y
        last.append(b.move_axis(ordered, 0, axis))
    return last


def _common_length(b: Context, values: Sequence[Value], axis: int) -> Dim:
    length = values[0].shape[b.axis(axis, values[0].rank)]
    for x in values:
        length = b.same(length, x.shape[b.axis(axis, x.rank)], f"the inputs' lengths on axis {axis}")
    return length


def _row(b: Context, x: Value, index: Dim) -> Value:
    return b.reshape(b.slice(x, 0, index, 1), x.shape[1:])


@dataclass(frozen=True)
class _Scanner:
    inline: Inline
    body: onnx.GraphProto
    states: int
    backwards: Sequence[int]

    def run(
        self, b: Context, initial: Sequence[Value], scanned: Sequence[Value], steps: Dim
    ) -> tuple[list[Value], list[Value]]:
        """Over the first `steps` elements of axis 0."""

        def step(inner: Context, t: Dim, states: list[Value]) -> Round:
            pairs = zip(scanned, self.backwards, strict=True)
            rows = [_row(inner, x, steps - 1 - t if backward else t) for x, backward in pairs]
            results = self.inline(inner, self.body, [*states, *rows])
            return Round(results[: self.states], results[self.states :])

        return loop(b, steps, initial, step)

    def batched(self, b: Context, lengths: Value | None, values: Sequence[Value]) -> list[Value]:
        """Opset 8 scans axis 1, for each element of axis 0 and as far as its length. What lies beyond is zeros here."""
        batch, longest = _common_length(b, values, 0), _common_length(b, values[self.states :], 1)
        limits = None if lengths is None else b.fit(lengths, (batch,), "the number of sequence_lens and the batch")

        def example(inner: Context, i: Dim, _: list[Value]) -> Round:
            rows = [_row(inner, x, i) for x in values]
            steps = longest if limits is None else inner.length(inner.dims(_row(inner, limits, i))[0], "a length")
            inner.require(longest - steps, "a sequence's length must be at most ", longest, ", but is ", steps)
            last, stacked = self.run(inner, rows[: self.states], rows[self.states :], steps)
            for y in stacked:
                padded = inner.pad(y, [0] * y.rank, [longest - y.shape[0], *[0] * (y.rank - 1)])
                last.append(padded)
            return Round([], last)

        return loop(b, batch, [], example)[1]


CONTROL_CONVERTERS: dict[str, Callable[..., list[Value] | Taken]] = {"If": if_, "Loop": loop_, "Scan": scan}
