"""Moves each wait for work on another thread to just before the first node that needs its result."""

from __future__ import annotations

from gearline.graph import dims
from gearline.graph.core import Graph, Node
from gearline.ops.control import Host
from gearline.ops.movement import Slice
from gearline.ops.symbols import Require
from gearline.passes.rewrite import Settings


def defer_waits(graph: Graph, settings: Settings) -> None:
    """Moves a wait together with its guards, which must be all that uses the wait's symbols."""
    nodes: list[Node] = []
    waits: list[list[Node]] = []
    held: dict[object, list[Node]] = {}  # for a value or a symbol, the wait that gives it and the nodes that check it
    for node in graph.nodes:
        op = node.op
        needs = dims.symbols_of(op.test) if isinstance(op, Require) else node.inputs
        awaited = [held[x] for x in needs if held.get(x)]
        if isinstance(op, Host) and op.waits:
            waits.append(wait := [node])
            held.update(dict.fromkeys((*node.outputs, *op.binds), wait))
        elif awaited and isinstance(op, Require | Slice) and node.origin == awaited[0][0].origin:
            awaited[0].append(node)
            held.update(dict.fromkeys(node.outputs, awaited[0]))
        else:
            for wait in awaited:
                nodes += wait
                wait.clear()
            nodes.append(node)
    graph.nodes = nodes + [node for wait in waits for node in wait]
