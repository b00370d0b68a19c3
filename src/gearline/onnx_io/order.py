"""Puts the nodes of an ONNX graph in an order in which they can run."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

import onnx

from gearline.errors import InvalidModel, Unsupported

MAX_NESTING = 24  # of subgraphs, and of calls to functions


def node_name(node: onnx.NodeProto) -> str:
    return str(node.name or f"{node.op_type}:{next(filter(None, node.output), '')}")


def domain_of(owner: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    return "" if owner.domain == "ai.onnx" else str(owner.domain)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH)


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs at any depth."""
    stack = [iter(nodes)]
    while stack:
        if (node := next(stack[-1], None)) is None:
            stack.pop()
            continue
        if len(stack) > MAX_NESTING + 1:
            raise Unsupported(
                f"Node {node_name(node)!r} lies in subgraphs nested more than {MAX_NESTING} deep.",
                node=node_name(node),
                limit=MAX_NESTING,
            )
        yield node
        if node.attribute:
            stack.append(inner for graph in subgraphs(node) for inner in graph.node)


def defined_in(graph: onnx.GraphProto) -> set[str]:
    """The names that a graph gives to values, not counting its subgraphs."""
    given = (*graph.input, *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    return {value.name for value in given} | {name for node in graph.node for name in node.output if name}


def reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads, those that its subgraphs take from outside included."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = defined_in(graph)
        used = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Container[str]
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, in the file's order wherever that is a valid one."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise InvalidModel(
                    f"Node {node_name(node)!r} writes {name!r}, which another node writes too.",
                    node=node_name(node),
                    value=name,
                )

    def sources(names: Iterable[str], node: str | None) -> list[int]:
        for name in names:
            if name not in producers and name not in given:
                reader = "The graph's output list" if node is None else f"Node {node!r}"
                message = f"{reader} needs the value {name!r}, which no node, input or initializer gives."
                raise InvalidModel(message, node=node, value=name)
        return [producers[name] for name in names if name in producers]

    needs: dict[int, list[int]] = {}
    pending = sources(list(outputs), None)
    while pending:
        if (position := pending.pop()) not in needs:
            needs[position] = sources(reads(nodes[position]), node_name(nodes[position]))
            pending += needs[position]

    placed: dict[int, None] = {}
    for root in sorted(needs):
        path = {root: iter(needs[root])}
        while path and root not in placed:
            position = next(reversed(path))
            source = next((source for source in path[position] if source not in placed), None)
            if source is None:
                placed[path.popitem()[0]] = None
            elif source in path:
                cycle = [node_name(nodes[member]) for member in list(path)[list(path).index(source) :]]
                raise InvalidModel(
                    f"The graph has a cycle, through the nodes {cycle[:10]}.", node=cycle[0], nodes=cycle
                )
            else:
                path[source] = iter(needs[source])
    return [nodes[position] for position in placed]


def unused_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
