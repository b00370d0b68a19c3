"""Finds the look-ups in embedding tables, which may be rounded like weights, and the heads that are tied to them.

Other tables of floats must stay exact: those of whole numbers, such as masks and maps of labels, and those whose rows
multiply activations, such as the sines of rotary positions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import BF16, F16, F32, Array
from gearline.ops.base import Indexed
from gearline.ops.elementwise import Map
from gearline.ops.gather import Gather
from gearline.ops.products import MatMul

_SHORTEST = 32  # rows, and elements of a row
_MINOR_SHARE = 1 / 20


class Table(NamedTuple):
    matrix: Array  # the table's transpose, in float32
    head: Value | None  # the weights of a product that are that matrix
    minor: bool  # whether it has no head and is so small a part of the model that its size hardly counts


def embedding_tables(graph: Graph, kept: frozenset[str]) -> dict[Node, Table]:
    """The table of each look-up. The ONNX nodes in `kept` count neither as look-ups nor as heads."""
    nodes = [node for node in graph.nodes if kept.isdisjoint(node.origin)]
    heads = [node.inputs[1] for node in nodes if isinstance(node.op, MatMul)]
    total = sum(x.data.size for x in graph.uses() if x.data is not None)
    readers, tables = graph.readers(), {}
    for node in nodes:
        if node.op == Gather(0) and (matrix := _transposed(node.inputs[0])) is not None:
            head = next((w for w in heads if _equal(w.data, matrix)), None)
            if head or not _multiplies(node.output, readers):
                tables[node] = Table(matrix, head, not head and matrix.size < _MINOR_SHARE * total)
    return tables


def _transposed(table: Value) -> Array | None:
    data = table.data
    if data is None or table.dtype not in (F32, F16, BF16) or data.ndim != 2 or min(data.shape) < _SHORTEST:
        return None
    data = data.astype(F32, copy=False)
    return data.T if np.isfinite(data).all() and any((row % 1).any() for row in data) else None


def _equal(w: Array | None, matrix: Array) -> bool:
    return w is not None and w.shape == matrix.shape and np.array_equal(w[0], matrix[0]) and np.array_equal(w, matrix)


def _multiplies(rows: Value, readers: Mapping[Value, Sequence[Node]]) -> bool:
    """Whether looked-up rows, only moved or cast, are multiplied by something that is not constant."""
    pending, seen = [rows], set[Node]()
    while pending:
        for node in set(readers.get(pending.pop(), ())) - seen:
            seen.add(node)
            function = node.op.function if isinstance(node.op, Map) else None
            if function == "mul" and all(x.data is None for x in node.inputs):
                return True
            if isinstance(node.op, Indexed) and function in (None, "cast", "neg", "where"):
                pending.append(node.output)
    return False
