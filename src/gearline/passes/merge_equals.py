"""Merges equal constants, and nodes that compute the same thing."""

from __future__ import annotations

from collections.abc import Hashable

from gearline.graph.core import Graph, Node, Value
from gearline.graph.interner import Interner
from gearline.passes.rewrite import Rewriter, Settings, rewrite


def equal_constants(graph: Graph, settings: Settings) -> None:
    interner, firsts = Interner(), dict[Hashable, Value]()
    constants = [(x, x.data if x.unrounded is None else x.unrounded) for x in graph.uses() if not x.opaque]
    chosen = {x: firsts.setdefault((x.type, id(interner.intern(data))), x) for x, data in constants if data is not None}
    for node in graph.nodes:
        if not node.op.effects:  # a host call knows its inputs by their names
            node.inputs = [chosen.get(x, x) for x in node.inputs]


def common_subexpressions(graph: Graph, settings: Settings) -> None:
    seen: dict[Hashable, Node] = {}

    def rule(b: Rewriter, node: Node) -> list[Value] | None:
        first = seen.setdefault((node.op, *node.inputs), node) if node.op.pure else node
        return None if first is node else first.outputs

    rewrite(graph, rule)
