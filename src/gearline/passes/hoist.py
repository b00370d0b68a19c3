"""Loop-invariant code motion. It also moves constants into the subgraphs that read them."""

from __future__ import annotations

from collections.abc import Iterator

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.ops.base import Movement
from gearline.ops.control import Control, Loop
from gearline.ops.elementwise import Map
from gearline.ops.movement import Concat, Pad
from gearline.ops.products import MatMul
from gearline.ops.reduce import Reduce
from gearline.ops.symbols import Bind, Iota, Require, Sizes
from gearline.passes.rewrite import Settings

# Only operators that cannot fail may run before a loop that may have no rounds.
_WORK = (Map, Reduce, MatMul, Concat, Pad)
_FREE = (Movement, Sizes, Iota)  # they move only along with work that reads them: alone, they would need a buffer


def hoist(graph: Graph, settings: Settings | None = None) -> None:
    nodes: list[Node] = []
    for node in graph.nodes:
        _push_constants(node)
        if isinstance(node.op, Loop):
            nodes += _hoisted(node, node.op)
        nodes.append(node)
    graph.nodes = nodes


def _push_constants(node: Node) -> None:
    """Moves a node's constant inputs into its subgraphs, where they can be folded and packed."""
    if not node.op.subgraphs:
        return
    first = node.op.carried if isinstance(node.op, Loop) else 0
    fixed = {i for i, x in enumerate(node.inputs) if i >= first and x.data is not None}
    for graph in node.op.subgraphs if fixed else ():
        graph.replace({graph.inputs[i]: node.inputs[i] for i in fixed})
        graph.inputs = [x for i, x in enumerate(graph.inputs) if i not in fixed]
        for inner in graph.nodes:
            _push_constants(inner)
    node.inputs = [x for i, x in enumerate(node.inputs) if i not in fixed]


def _hoisted(node: Node, loop: Loop) -> list[Node]:
    """Takes the nodes out of the body, and passes their results in."""
    body = loop.body
    outside = dict(zip(body.inputs[loop.carried :], node.inputs[loop.carried :], strict=True))
    moved, wanted = set[Node](), set[Value]()
    for inner in reversed(list(_invariant(loop))):
        if isinstance(inner.op, (*_WORK, Require)) or wanted.intersection(inner.outputs):
            moved.add(inner)
            wanted.update(inner.inputs)
    if not moved:
        return []
    hoisted = [inner for inner in body.nodes if inner in moved]
    body.nodes = [inner for inner in body.nodes if inner not in moved]
    for inner in hoisted:
        inner.inputs = [outside.get(x, x) for x in inner.inputs]
    used = body.uses()
    passed = {x: Value(x.type, x.name) for inner in hoisted for x in inner.outputs if x in used}
    body.replace(passed)
    kept = [x for x in outside if x in used]
    body.inputs = [*body.inputs[: loop.carried], *kept, *passed.values()]
    node.inputs = [*node.inputs[: loop.carried], *(outside[x] for x in kept), *passed]
    return hoisted


def _invariant(loop: Loop) -> Iterator[Node]:
    """The nodes of the body that give the same in each round, and are safe to run before the first."""
    varying, steady = {loop.index, *loop.binds}, set(loop.body.inputs[loop.carried :])
    runs, guarded = dims.at_most(1, loop.trips), False
    for node in loop.body.nodes:
        op = node.op
        varying.update(op.symbols if isinstance(op, Bind) else op.binds if isinstance(op, Control) else ())
        if not isinstance(op, (*_WORK, *_FREE, Require)):
            continue
        symbols = dims.symbols_of(*op.expressions(), *(n for x in (*node.inputs, *node.outputs) for n in x.shape))
        if isinstance(op, Require):
            if runs and not symbols & varying:
                yield node
            elif not dims.symbols_of(op.test) & varying:
                guarded = True  # it stays, so all that may rely on it stays behind it
        elif (
            not symbols & varying
            and not (guarded and symbols)
            and all(x in steady or x.data is not None for x in node.inputs)
        ):
            steady.update(node.outputs)
            yield node
