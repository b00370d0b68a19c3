"""Printing a graph, and verifying that it is well formed."""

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


def to_text(graph: Graph, indent: str = "") -> str:
    """One line for each node."""
    names: dict[Value, str] = {}

    def name(value: Value) -> str:
        if value.data is not None:
            return f"{value.data.tolist()}" if value.data.size <= 4 else f"<{value.type}>"
        return names.setdefault(value, f"%{len(names)}")

    def declare(values: list[Value]) -> str:
        return ", ".join(f"{name(value)}: {value.type}" for value in values)

    lines = [f"{indent}graph({declare(graph.inputs)})"]
    for node in graph.nodes:
        op = node.op.kind if node.op.subgraphs else node.op
        lines.append(f"{indent}  {declare(node.outputs)} = {op} {' '.join(map(name, node.inputs))}")
        lines += [to_text(subgraph, indent + "    ") for subgraph in node.op.subgraphs]
    lines.append(f"{indent}  return {', '.join(map(name, graph.outputs))}")
    return "\n".join(lines)
