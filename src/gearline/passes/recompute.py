"""Gives each reader its own copy of a cheap step from a value that is in memory anyway, such as `x - mean`.

Fusion stores what several kernels read. In a training step that memory is held until the backward pass, and writing it
costs more than the step.
"""

from __future__ import annotations

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.ops.base import Access, Anchor, Indexed, Movement
from gearline.ops.build import GraphBuilder
from gearline.ops.elementwise import Map
from gearline.passes.rewrite import Settings, dead_code

_CHEAP = ("add", "sub", "mul", "cast")
_LONGEST = 3  # steps in a row
_LARGE = 1 << 12  # elements


def recompute(graph: Graph, settings: Settings) -> None:
    b, stored, nodes = GraphBuilder(graph), _read_in_place(graph), graph.nodes
    uses, steps, graph.nodes = graph.uses(), dict[Value, int](), []

    def copy(x: Value) -> Value:
        if x not in steps:
            return x
        assert x.producer
        inputs = [*map(copy, x.producer.inputs)]
        b.origin = x.producer.origin
        twin = b.emit(x.producer.op, *inputs)
        twin.holds = list(x.holds)
        return twin

    for node in nodes:
        source = _source(node)
        if source and uses[node.output] > 1 and node.output not in stored and steps.get(source, 0) < _LONGEST:
            narrower = source.dtype.itemsize < node.output.dtype.itemsize
            if narrower or (uses[source] > 1 and source.dtype == node.output.dtype):
                steps[node.output] = steps.get(source, 0) + 1
                continue
        copies = {x: copy(x) for x in dict.fromkeys(node.inputs)}
        node.inputs = [copies[x] for x in node.inputs]
        graph.nodes.append(node)
    dead_code(graph)


def _source(node: Node) -> Value | None:
    """The one input of a cheap step that is not broadcast."""
    if not isinstance(node.op, Map) or node.op.function not in _CHEAP or dims.typical(node.output.size) < _LARGE:
        return None
    large = [x for x in node.inputs if x.size == node.output.size]
    return large[0] if len(large) == 1 else None


def _read_in_place(graph: Graph) -> set[Value]:
    """The values that some reader needs in memory."""
    found = set(graph.outputs)
    for node in reversed(graph.nodes):
        if isinstance(op := node.op, Anchor):
            found.update(x for position, x in enumerate(node.inputs) if op.access(position) != Access.ONCE)
        elif not isinstance(op, Indexed) or (isinstance(op, Movement) and node.output in found):
            found.update(node.inputs)
    return found
