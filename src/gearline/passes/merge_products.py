"""Makes one product of several that have the same input, such as those for queries, keys and values."""

from __future__ import annotations

from collections import defaultdict

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import DType
from gearline.graph.marks import Mark
from gearline.ops.products import MatMul
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_WIDEST = 4096  # beyond this the products are long enough apart, and each keeps its own epilogue


def merge_products(graph: Graph, settings: Settings) -> None:
    readers: defaultdict[tuple[Value, DType, Mark], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        w = node.inputs[1] if isinstance(node.op, MatMul) else None
        if w and w.data is not None and w.rank == 2 and w.shape[1] % settings.target.lanes == 0:
            readers[node.inputs[0], w.dtype, settings.marks.of(node)].append(node)
    siblings = {
        node: nodes
        for nodes in readers.values()
        if len(nodes) > 1 and dims.at_most(sum((node.output.shape[-1] for node in nodes), 0), _WIDEST)
        for node in nodes
    }
    parts: dict[Node, Value] = {}

    def rule(b: Rewriter, node: Node) -> Value | None:
        if node in siblings and node not in parts:
            nodes = siblings[node]
            b.absorb(*(sibling.output for sibling in nodes))
            whole = b.emit(MatMul(), node.inputs[0], b.concat([sibling.inputs[1] for sibling in nodes], 1))
            parts.update(zip(nodes, b.split(whole, -1, [sibling.output.shape[-1] for sibling in nodes]), strict=True))
        return parts.get(node)

    rewrite(graph, rule)
