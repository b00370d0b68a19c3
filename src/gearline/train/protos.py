"""Small questions about ONNX protos, and edits of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from gearline.onnx_io.order import defined_in, domain_of, needed_nodes, reads
from gearline.onnx_io.source import Source

STATISTICS = (3, 4)  # among the inputs of a BatchNormalization


def is_a(node: onnx.NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and domain_of(node) == ""


def remove(items: Iterable[object], unwanted: Callable[..., bool]) -> None:
    """Removes items from a repeated field of a proto, without copying the others."""
    for position in reversed([position for position, item in enumerate(items) if unwanted(item)]):
        del items[position]  # type: ignore[attr-defined]


def editable_copy(source: Source) -> Source:
    """A copy of a source, whose model may be changed."""
    model = onnx.ModelProto()
    model.CopyFrom(source.model)
    return replace(source, model=model)


def needed_by(graph: onnx.GraphProto, results: Sequence[str]) -> set[str]:
    """These names, and all that are read or written by the nodes that they depend on."""
    nodes = needed_nodes(graph.node, results, defined_in(graph))
    return {*results}.union(*map(reads, nodes), *(filter(None, node.output) for node in nodes))


def used_in(graph: onnx.GraphProto) -> set[str]:
    """The names that a graph's nodes read, and those of its outputs."""
    return {y.name for y in graph.output}.union(*map(reads, graph.node))


def attribute_of(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)
