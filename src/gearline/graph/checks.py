"""Verifies that a graph is well formed."""

from __future__ import annotations

from gearline.errors import InternalError
from gearline.graph.core import Graph, Node, Value


def verify(graph: Graph, after: str, sound: dict[Node, list[Value]] | None = None) -> None:
    """Raises unless each value is defined before its use and has the type that its operator's rule gives.

    `sound` remembers the inputs with which nodes were checked, for a caller that verifies after each of many steps.
    """
    sound = {} if sound is None else sound
    for part in graph.walk():
        defined = set(part.inputs)
        for node in part.nodes:
            for value in node.inputs:
                if value not in defined and value.data is None:
                    raise InternalError(f"after {after}, {node.op} of {node.origin} reads a value that is not defined")
            if sound.get(node) != node.inputs:
                if [value.type for value in node.outputs] != list(node.op.infer(*node.inputs)):
                    raise InternalError(f"after {after}, {node.op} of {node.origin} has outputs of the wrong type")
                sound[node] = list(node.inputs)
            defined.update(node.outputs)
        if not all(value in defined or value.data is not None for value in part.outputs):
            raise InternalError(f"after {after}, an output of the graph is not defined")
