"""Merges equal constants, and nodes that compute the same thing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import Array
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_SAMPLE = 64


def equal_constants(graph: Graph, settings: Settings) -> None:
    """Equal in their bits, so that 0 and -0 stay apart. Only constants with equal samples are read in full."""
    by_sample: defaultdict[Hashable, list[Value]] = defaultdict(list)
    chosen: dict[Value, Value] = {}

    def first_equal(value: Value) -> Value:
        if value.data is None or value.data.dtype == object:
            return value
        if value not in chosen:
            data = value.data
            twins = by_sample[value.type, data.flat[:: max(data.size // _SAMPLE, 1)].tobytes()]
            equal = (x for x in twins if x.data is not None and np.array_equal(_bits(x.data), _bits(data)))
            if (twin := next(equal, None)) is None:
                twins.append(value)
            chosen[value] = twin or value
        return chosen[value]

    for node in graph.nodes:
        if not node.op.effects:  # a host call knows its inputs by their names
            node.inputs = [first_equal(value) for value in node.inputs]


def _bits(data: Array) -> Array:
    return data.view(f"u{data.itemsize}") if data.itemsize <= 8 else data


def common_subexpressions(graph: Graph, settings: Settings) -> None:
    seen: dict[Hashable, Node] = {}

    def rule(b: Rewriter, node: Node) -> list[Value] | None:
        first = seen.setdefault((node.op, *node.inputs), node) if node.op.pure else node
        return None if first is node else first.outputs

    rewrite(graph, rule)
