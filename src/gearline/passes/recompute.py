"""Gives each reader its own copy of cheap steps from a value that is in memory anyway: `x - mean`, `x * sigmoid(x)`.

Fusion stores what several kernels read. In a training step that memory is held until the backward pass, and writing it
costs more than the steps.
"""

from __future__ import annotations

from typing import NamedTuple

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.ops.base import Access, Anchor, Indexed, Movement
from gearline.ops.build import GraphBuilder
from gearline.ops.elementwise import Map
from gearline.passes.rewrite import Settings, dead_code

_MOST_COST = 30  # instructions for a vector, which leaves room for one function such as a sigmoid
_MOST_STEPS = 6
_LARGE = 1 << 12  # elements


class _Recipe(NamedTuple):
    """How a value is computed from one other, and from any that are broadcast."""

    source: Value
    steps: frozenset[Node] = frozenset()


def recompute(graph: Graph, settings: Settings) -> None:
    b, stored, nodes = GraphBuilder(graph), _read_in_place(graph), graph.nodes
    uses, recipes, graph.nodes = graph.uses(), dict[Value, _Recipe](), []

    def copy(x: Value, copies: dict[Value, Value]) -> Value:
        if x in recipes and x not in copies:
            assert x.producer
            inputs = [copy(operand, copies) for operand in x.producer.inputs]
            b.origin = x.producer.origin
            copies[x] = b.emit(x.producer.op, *inputs)
            copies[x].holds = list(x.holds)
        return copies.get(x, x)

    for node in nodes:
        if (recipe := _recipe(node, recipes)) and (y := node.output) not in stored:
            growth = y.dtype.itemsize - recipe.source.dtype.itemsize
            if growth > 0 or (growth == 0 and (uses[y] == 1 or uses[recipe.source] > 1)):
                recipes[y] = recipe
                continue
        copies: dict[Value, Value] = {}
        node.inputs = [copy(x, copies) for x in node.inputs]
        graph.nodes.append(node)
    dead_code(graph)


def _recipe(node: Node, known: dict[Value, _Recipe]) -> _Recipe | None:
    if not isinstance(node.op, Map) or dims.typical(size := node.output.size) < _LARGE:
        return None
    parts = [known.get(x, _Recipe(x)) for x in node.inputs if x.size == size]
    steps = frozenset([node]).union(*(part.steps for part in parts))
    cheap = len(steps) <= _MOST_STEPS and sum(each.op.cost for each in steps if isinstance(each.op, Map)) <= _MOST_COST
    return _Recipe(parts[0].source, steps) if cheap and len({part.source for part in parts}) == 1 else None


def _read_in_place(graph: Graph) -> set[Value]:
    """The values that some reader needs in memory."""
    found = set(graph.outputs)
    for node in reversed(graph.nodes):
        if isinstance(op := node.op, Anchor):
            found.update(x for position, x in enumerate(node.inputs) if op.access(position) != Access.ONCE)
        elif not isinstance(op, Indexed) or (isinstance(op, Movement) and node.output in found):
            found.update(node.inputs)
    return found
