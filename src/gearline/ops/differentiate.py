"""Reverse-mode differentiation of a graph of core operators.

`gradients` appends the backward graph to the forward one, in core operators, so that the same passes, fusion and memory
plan serve both. It finds the nodes that lie between the values to differentiate by and the outputs, and visits them
last to first. Each is `Differentiable`: its rule turns the gradient of its result into a term of the gradient of each
input. The terms are summed over the axes along which the input was broadcast, and added up in the order of the visit.
Only floats carry gradients, so comparisons, indices and casts to integers end a path. `control_gradients.py` has the
rules of branches and loops.

Differentiate after the passes that recognise norms, GELU and attention, whose rules are faster than those of their
parts, and before those that choose kernels, whose forms have no rules. Do not run `layout` afterwards: the backward
graph already has the layout of the forward one, and the pass would push the transposes that end the gradients of
weights into whatever reads those.

Where there is no derivative, the rules choose as PyTorch does. Relu has 0 at 0, and Clip has 0 at its limits, like
`relu6` and `hardtanh`. Equal operands of a maximum share the gradient, but in a pool the first one gets it all.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from gearline.errors import Unsupported
from gearline.graph import dims
from gearline.graph.core import Node, ShapeError, Value
from gearline.graph.dims import Shape
from gearline.graph.dtypes import is_float
from gearline.ops.base import Backward, Differentiable
from gearline.ops.build import GraphBuilder
from gearline.ops.control import If, Loop
from gearline.ops.control_gradients import ControlBackward, if_gradients, keeps_shapes, loop_gradients
from gearline.ops.elementwise import Map
from gearline.ops.movement import Expand
from gearline.ops.pool_gradients import pool_gradient
from gearline.ops.reduce import Softmax, SoftmaxGradient

BACKWARD = " (backward)"  # follows the user's name for a node, in the origin of the nodes that compute its gradients

_LARGE_ITEM = 4096  # elements


def gradients(b: GraphBuilder, outputs: Sequence[tuple[Value, Value]], by: Sequence[Value]) -> list[Value]:
    """The gradient, for each value in `by`, of the sum of `output * cotangent` over the pairs in `outputs`.

    A cotangent broadcasts to its output. The values in `by` are floats, and no constants, of which the builder leaves
    no trace: see `independent`. One on which no output depends gets zeros. If some nodes on the way have no gradient,
    `Unsupported` names them all, and the graph stays as it was.
    """
    for x in (*by, *(y for y, _ in outputs)):
        if x.opaque or not is_float(x.dtype):
            raise ShapeError(f"only tensors of floats have gradients, but {x.name!r} is a {x.type}")
    assert all(x.data is None for x in by), "a constant must be made independent before it is used"
    path, varied = _path(b.graph.nodes, [y for y, _ in outputs], by)
    _refuse(list(_without_rules(path, varied)))

    caller, totals = b.origin, dict[Value, Value]()

    def add(x: Value, term: Value) -> None:
        assert term.type == x.type, f"in {b.origin}, the gradient of a {x.type} is a {term.type}"
        totals[x] = b.add(totals[x], term) if x in totals else term

    for y, cotangent in outputs:
        add(y, b.expand(b.cast(cotangent, y.dtype), y.shape))
    for node in reversed(path):
        if not (cotangents := {position: totals[y] for position, y in enumerate(node.outputs) if y in totals}):
            continue
        b.origin = tuple(name.removesuffix(BACKWARD) + BACKWARD for name in node.origin)
        if isinstance(op := node.op, If | Loop):
            told = ControlBackward(node, _varied_inputs(node, varied), cotangents, gradients)
            terms = if_gradients(b, op, told) if isinstance(op, If) else loop_gradients(b, op, told)
            for position, found in zip(told.wanted, terms, strict=True):
                if node.inputs[position] in varied:
                    add(node.inputs[position], found)
            continue
        assert isinstance(node.op, Differentiable)
        if scores := _guarded_scores(node):
            add(scores, b.emit(SoftmaxGradient(log=False), node.output, totals[node.output]))
            continue
        if pooled := pool_gradient(b, node, totals[node.output]):
            add(*pooled)
            continue
        at = Backward(tuple(node.inputs), tuple(x in varied for x in node.inputs), node.output, totals[node.output])
        for position, x in enumerate(node.inputs):
            if x in varied and (term := node.op.gradient(b, at, position)) is not None:
                add(x, _summed_to(b, term, x.shape))
    b.origin = caller
    return [totals.get(x) or b.full(x.shape, 0, x.dtype) for x in by]


def independent(b: GraphBuilder, x: Value) -> Value:
    """A copy of `x` to differentiate by. It is never a constant, and no earlier node reads it."""
    node = Node(Map("identity", x.dtype), [x], [], b.origin)
    node.outputs = [Value(x.type, x.name, producer=node)]
    b.graph.nodes.append(node)
    return node.output


def varied_values(nodes: Sequence[Node], by: Collection[Value]) -> set[Value]:
    """The values in `by`, and all floats that depend on one."""
    varied = set(by)
    for node in nodes:
        if not varied.isdisjoint(node.inputs):
            varied.update(y for y in node.outputs if y.type.dtype is None or is_float(y.type.dtype))
    return varied


def _path(nodes: Sequence[Node], outputs: Sequence[Value], by: Sequence[Value]) -> tuple[list[Node], set[Value]]:
    """The nodes through which an output depends on a value in `by`, and all floats that depend on one."""
    varied = varied_values(nodes, by)
    needed, path = varied.intersection(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) and not varied.isdisjoint(node.inputs):
            path.append(node)
            needed.update(x for x in node.inputs if x in varied)
    return path[::-1], varied


def _varied_inputs(node: Node, varied: Collection[Value]) -> list[int]:
    """The positions of the inputs of a node's subgraphs that vary, in any round."""
    found = {position for position, x in enumerate(node.inputs) if x in varied}
    while isinstance(op := node.op, Loop):
        inside = varied_values(op.body.nodes, [op.body.inputs[position] for position in found])
        if not (more := {i for i, y in enumerate(op.body.outputs[: op.carried]) if y in inside} - found):
            break
        found |= more
    return sorted(found)


def _without_rules(path: Sequence[Node], varied: Collection[Value]) -> Iterator[Node]:
    for node in path:
        if isinstance(op := node.op, If) or (isinstance(op, Loop) and keeps_shapes(op)):
            wanted = _varied_inputs(node, varied)
            for part in op.subgraphs:
                yield from _without_rules(*_path(part.nodes, part.outputs, [part.inputs[i] for i in wanted]))
        elif not (isinstance(op, Differentiable) and op.has_gradient):
            yield node


def _guarded_scores(node: Node) -> Value | None:
    """`x`, if the node is `where(isnan(p), 0, p)` with `p = softmax(x)`: exporters' guard for rows that are all masked.

    The softmax's rule would multiply the zero gradient of such a row by its NaN. Given the guarded result, it gives 0.
    """
    if not (isinstance(node.op, Map) and node.op.function == "where"):
        return None
    test, fill, p = node.inputs
    tested, softmax = test.made_by(Map), p.made_by(Softmax)
    if not (tested and softmax and tested[0].function == "isnan" and tested[1] == [p] and not softmax[0].log):
        return None
    while spread := fill.made_by(Expand):
        fill = spread[1][0]
    return softmax[1][0] if fill.data is not None and not fill.data.any() and p.type == node.output.type else None


def _refuse(nodes: Sequence[Node]) -> None:
    if names := dict.fromkeys(f"{name!r} ({node.op.kind})" for node in nodes for name in node.origin or ("",)):
        raise Unsupported(
            f"These nodes have no gradient, but lie on the way of one: {', '.join(names)}", nodes=list(names)
        )


def _summed_to(b: GraphBuilder, term: Value, shape: Shape) -> Value:
    """Undoes broadcasting."""
    spread = (1,) * (term.rank - len(shape)) + shape
    axes = [axis for axis, length in enumerate(spread) if length != term.shape[axis]]
    assert all(spread[axis] == 1 for axis in axes), f"in {b.origin}, {list(shape)} does not broadcast to {term.type}"
    if len(axes) > 1 and dims.typical(dims.product(term.shape[axes[0] + 1 :])) >= _LARGE_ITEM:
        # A sum down columns passes over its rows once for each vector. Those of one item of a batch stay in the cache.
        term, axes = b.reduce("add", term, axes[1:]), axes[:1]
    return b.reshape(b.reduce("add", term, axes), shape)
