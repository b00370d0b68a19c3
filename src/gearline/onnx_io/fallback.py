"""Adds `Host` nodes, which run stored ONNX in Python, and gives their results types."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Literal

import onnx

from gearline.graph.core import Opaque, ShapeError, Type, Value
from gearline.graph.dims import Symbol
from gearline.graph.dtypes import is_storable
from gearline.onnx_io.boundary import declared_shape, element_type, opaque, tensor_proto
from gearline.onnx_io.constants import attributes
from gearline.onnx_io.host_operators import OPERATORS, Prepared
from gearline.onnx_io.order import domain_of, subgraphs
from gearline.onnx_io.registry import Context
from gearline.onnx_io.source import Source
from gearline.onnx_io.stored import Stored
from gearline.ops.control import Host
from gearline.string_codes import MARK


def call_host(
    b: Context,
    mode: Literal["reference", "interpret", "specialise"],
    stored: Stored,
    types: Sequence[onnx.TypeProto],
    constants: Sequence[str] = (),
    *,
    waits: bool = False,
    role: Literal["plain", "codes"] | None = None,
) -> list[Value]:
    """Results that are numeric tensors of known rank come back to machine code, with a new symbol for each dim."""
    symbols: list[Symbol] = []
    results: list[Type | Opaque] = []
    for output, type_ in zip(stored.model.graph.output, types, strict=True):
        dtype, lengths = element_type(type_), declared_shape(type_)
        if dtype is None or lengths is None or not is_storable(dtype):
            results.append(opaque(type_))
            continue
        new = {axis: Symbol(f"{output.name}[{axis}]") for axis, n in enumerate(lengths) if isinstance(n, str)}
        symbols += new.values()
        results.append(Type(dtype, tuple(n if isinstance(n, int) else new[i].dim for i, n in enumerate(lengths))))
    op = Host(tuple(results), tuple(symbols), mode, stored.serialised(), tuple(constants), waits, role)
    return b.emit_all(op, *stored.inputs.values())


def role_of(node: onnx.NodeProto) -> Literal["plain", "codes"] | None:
    """The `Host.role` of a node of a built-in operator."""
    if any(subgraphs(node)):
        return None
    return "codes" if any(attribute.name == MARK for attribute in node.attribute) else "plain"


def prepared(source: Source, node: onnx.NodeProto, stored: onnx.GraphProto) -> Prepared | None:
    """Gearline's own function for a node of a stored graph, if it has one. Raises `ShapeError` for bad attributes."""
    if (entry := OPERATORS.get((domain_of(node), node.op_type))) is None:
        return None
    known = {value.name: value.type for value in (*stored.input, *stored.value_info)}
    known |= {x.name: onnx.helper.make_tensor_type_proto(x.data_type, x.dims) for x in stored.initializer}
    types, keywords = [known.get(name, onnx.TypeProto()) for name in node.input], attributes(source, node)
    try:
        inspect.signature(entry).bind(*types, **keywords)
    except TypeError as mismatch:
        raise ShapeError(f"its inputs and attributes do not fit the operator: {mismatch}") from None
    return entry(*types, **keywords)


def inferred_types(stored: Stored) -> list[onnx.TypeProto]:
    """The outputs' types by ONNX's own inference, less what it only takes on trust."""
    graph = stored.model.graph
    try:
        inferred = onnx.shape_inference.infer_shapes(stored.model).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        inferred = graph
    found = {value.name: value.type for value in (*inferred.output, *inferred.value_info) if value.type.ByteSize()}
    types = [found.get(value.name, onnx.TypeProto()) for value in graph.output]
    if any(any(subgraphs(node)) for node in graph.node):  # the shapes that a subgraph declares are mere hints
        return [without_shapes(type_) for type_ in types]
    if all(value.type.HasField("tensor_type") for value in graph.input):
        return types
    # Nothing checks the lengths that a sequence or an optional declares for its items.
    return [_rank_only(type_) for type_ in types]


def without_shapes(type_: onnx.TypeProto) -> onnx.TypeProto:
    bare = onnx.TypeProto()
    bare.CopyFrom(type_)
    inner = bare
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return bare


def _rank_only(type_: onnx.TypeProto) -> onnx.TypeProto:
    dtype, lengths = element_type(type_), declared_shape(type_)
    return type_ if dtype is None or lengths is None else tensor_proto(dtype, [None] * len(lengths))
