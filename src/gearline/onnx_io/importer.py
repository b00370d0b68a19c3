"""Walks an ONNX graph and converts node after node."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from gearline.errors import InvalidModel, Unsupported
from gearline.graph.core import Graph, ShapeError, Value, constant
from gearline.graph.dtypes import Array
from gearline.onnx_io import converters  # noqa: F401  (fills the registry)
from gearline.onnx_io.boundary import InputTypes, unknown_name
from gearline.onnx_io.order import needed_nodes, node_name
from gearline.onnx_io.registry import CONVERTERS, Context
from gearline.onnx_io.source import Source


@dataclass(frozen=True)
class ImportOptions:
    shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    freeze: bool = False
    engines: Sequence[str] = ("native", "host")


@dataclass(frozen=True)
class Imported:
    graph: Graph  # its inputs have their ONNX names
    output_names: tuple[str, ...]
    defaults: dict[str, Array]


def import_model(source: Source, options: ImportOptions) -> Imported:
    model = source.model
    scope = {tensor.name: constant(source.array(tensor), tensor.name) for tensor in model.graph.initializer}
    graph, types, defaults = Graph([]), InputTypes(options.shapes, options.ranges), {}
    for declared in model.graph.input:
        if (default := scope.get(declared.name)) is not None:
            if options.freeze or model.ir_version < 4:
                continue
            assert default.data is not None
            defaults[declared.name] = default.data
        graph.inputs.append(Value(types.of(declared), declared.name))
        scope[declared.name] = graph.inputs[-1]
    types.check_options()
    names = tuple(options.outputs or [value.name for value in model.graph.output])
    known = {*scope, *(name for node in model.graph.node for name in node.output if name)}
    for name in options.outputs or ():
        if name not in known:
            raise unknown_name("outputs", name, known)
    opsets = {
        entry.domain.replace("ai.onnx", "", entry.domain == "ai.onnx"): entry.version for entry in model.opset_import
    }
    importer, b = _Importer(source, opsets), Context(graph)
    for node in needed_nodes(model.graph.node, names, scope):
        importer.convert(b, node, scope)
    graph.outputs = [scope[name] for name in names]
    return Imported(graph, names, defaults)


@dataclass
class _Importer:
    source: Source
    opsets: dict[str, int]

    def convert(self, b: Context, node: onnx.NodeProto, scope: MutableMapping[str, Value]) -> None:
        domain = "" if node.domain == "ai.onnx" else node.domain
        if (converter := CONVERTERS.get((domain, node.op_type))) is None:
            raise Unsupported(f"Node {node_name(node)!r}: no engine has the operator {node.op_type}.")
        b.origin, b.op_type, b.opset = (node_name(node),), node.op_type, self.opsets[domain]
        b.wanted = tuple(map(bool, node.output))
        inputs = [scope[name] if name else None for name in node.input]
        try:
            results = converter(b, *inputs, **{a.name: self._attribute(a) for a in node.attribute})
        except ShapeError as error:
            raise InvalidModel(f"Node {node_name(node)!r} ({node.op_type}): {error}.") from None
        for name, value in zip(node.output, [results] if isinstance(results, Value) else results, strict=False):
            if name and value is not None:
                scope[name], value.name = value, value.name or name

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.source.array(value)
        return value.decode() if isinstance(value, bytes) else value
