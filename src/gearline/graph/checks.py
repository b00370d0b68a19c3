"""Verifies that a graph is well formed."""

from __future__ import annotations

from gearline.errors import InternalError
from gearline.graph.core import Graph, Node, Value


def verify(graph: Graph, after: str, sound: set[tuple[Node, tuple[Value, ...]]] | None = None) -> None:
    """Raises unless each value is defined before its use and has the type that its operator's rule gives.

    `sound` remembers the nodes whose types have been checked, for a caller that verifies after each of many steps.
    """
    sound = set() if sound is None else sound
    for part in graph.walk():
        defined = set(part.inputs)
        for node in part.nodes:
            if not all(value in defined or value.data is not None for value in node.inputs):
                raise InternalError(f"after {after}, {node.op} of {node.origin} reads a value that is not defined")
            if (key := (node, tuple(node.inputs))) not in sound:
                if [value.type for value in node.outputs] != list(node.op.infer(*node.inputs)):
                    raise InternalError(f"after {after}, {node.op} of {node.origin} has outputs of the wrong type")
                sound.add(key)
            defined.update(node.outputs)
        if not all(value in defined or value.data is not None for value in part.outputs):
            raise InternalError(f"after {after}, an output of the graph is not defined")
