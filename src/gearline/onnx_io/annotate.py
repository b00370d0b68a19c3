"""Writes inferred types back into a model."""

from __future__ import annotations

from collections.abc import Mapping

import onnx

from gearline.graph.core import Value
from gearline.onnx_io.boundary import OnnxTypes, type_text
from gearline.onnx_io.source import Source
from gearline.onnx_io.stored import embed_data


def annotated(source: Source, values: Mapping[str, Value]) -> onnx.ModelProto:
    """A symbolic length is named by its formula. Where nothing was inferred, the file's own declaration stays."""
    model = onnx.ModelProto()
    model.CopyFrom(source.model)
    embed_data(source, model)
    graph, types = model.graph, OnnxTypes()
    declared = {value.name for value in (*graph.input, *graph.output, *graph.value_info)}
    written = [name for node in graph.node for name in node.output]
    graph.value_info.extend(
        onnx.ValueInfoProto(name=name) for name in written if name in values and name not in declared
    )
    for value in (*graph.input, *graph.output, *graph.value_info):
        if (x := values.get(value.name)) is not None and (not x.opaque or type_text(value.type) == "unknown"):
            value.type.CopyFrom(types.of(x))
    return model
