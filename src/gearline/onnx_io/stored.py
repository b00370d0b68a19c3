"""Cuts nodes out of a model, as a model of their own that needs no other file."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx
from google.protobuf.message import EncodeError
from onnx import helper, numpy_helper

from gearline.errors import Unsupported
from gearline.graph.core import Value
from gearline.onnx_io.boundary import OnnxTypes
from gearline.onnx_io.containers import UNPACK, Container
from gearline.onnx_io.order import node_name, reads, subgraphs, walk
from gearline.onnx_io.source import Source

EXACT_SHAPE = "exact shape"  # as the doc_string of an input: specialise for its lengths, not only for its rank


@dataclass(frozen=True)
class Stored:
    model: onnx.ModelProto
    inputs: dict[str, Value]  # what to feed it, in the order of its inputs

    def serialised(self) -> bytes:
        try:
            return bytes(self.model.SerializeToString())
        except (EncodeError, ValueError):
            first = node_name(self.model.graph.node[0])
            raise Unsupported(
                f"The nodes from {first!r} on must be stored as ONNX, but have over 2 GB of weights. Fix the shapes "
                "or values that they wait for, with the options `shapes`, `dims` or `freeze`.",
                node=first,
            ) from None


def cut_out(
    source: Source,
    opsets: Mapping[str, int],
    nodes: Sequence[onnx.NodeProto],
    outputs: Sequence[str],
    scope: Mapping[str, Value],
    exact: Collection[Value] = (),
) -> Stored:
    """Constants that the nodes read from `scope` become initializers, and other values become inputs."""
    imports = [helper.make_opsetid(domain, version) for domain, version in {**opsets, UNPACK[0]: 1}.items()]
    model = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=imports)
    graph, types, inputs = model.graph, OnnxTypes(), {}
    graph.name = "part"

    def provide(name: str, x: Value) -> None:
        if isinstance(x, Container):
            names = [f"{name}::{position}" for position in range(len(x.items))]
            for item_name, item in zip(names, x.items, strict=True):
                provide(item_name, item)
            graph.node.append(x.builder(name, names))
            graph.value_info.add(name=name, type=x.onnx_type)
        elif x.data is not None:
            graph.initializer.append(numpy_helper.from_array(x.data, name))
        else:
            graph.input.add(name=name, type=types.of(x), doc_string=EXACT_SHAPE if x in exact else "")
            inputs[name] = x

    written = {name for node in nodes for name in node.output}
    for name in dict.fromkeys([*(name for node in nodes for name in reads(node)), *outputs]):
        if name not in written:
            provide(name, scope[name])
    graph.node.extend(nodes)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    embed_data(source, model)
    return Stored(model, inputs)


def embed_data(source: Source, model: onnx.ModelProto) -> None:
    """Puts the values into each tensor of `model` that refers to `source`'s files."""
    for tensor in external_tensors(model):
        tensor.CopyFrom(numpy_helper.from_array(source.array(tensor), tensor.name))


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    nodes = [node for owner in (model.graph, *model.functions) for node in walk(owner.node)]
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        tensors += attribute.t, *attribute.tensors
        sparse += attribute.sparse_tensor, *attribute.sparse_tensors
    tensors += [part for tensor in sparse for part in (tensor.values, tensor.indices)]
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]
