"""The values that a file spells out: initializers and attributes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx

from gearline.errors import InvalidModel
from gearline.graph.core import Value
from gearline.graph.dims import LONGEST
from gearline.graph.dtypes import Array
from gearline.onnx_io.boundary import as_value
from gearline.onnx_io.source import Source


def initializers(source: Source, graph: onnx.GraphProto) -> dict[str, Value]:
    arrays = {tensor.name: source.array(tensor) for tensor in graph.initializer}
    arrays.update({sparse.values.name: _dense(source, sparse) for sparse in graph.sparse_initializer})
    return {name: as_value(array, name) for name, array in arrays.items()}


def attributes(source: Source, node: onnx.NodeProto) -> dict[str, Any]:
    """As Python's numbers, strings and lists, and NumPy's arrays. ONNX reserves names with "__" for tools' notes."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        if isinstance(value, onnx.TensorProto):
            return source.array(value)
        if isinstance(value, onnx.SparseTensorProto):
            return _dense(source, value)
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

    return {a.name: plain(onnx.helper.get_attribute_value(a)) for a in node.attribute if not a.name.startswith("__")}


def _dense(source: Source, sparse: onnx.SparseTensorProto) -> Array:
    subject, shape = f"The sparse tensor {sparse.values.name!r}", tuple(sparse.dims)
    if min(shape, default=0) < 0 or math.prod(shape) > LONGEST:
        raise InvalidModel(f"{subject} has the impossible shape {list(shape)}.")
    values, indices = source.array(sparse.values), source.array(sparse.indices)
    if values.ndim != 1 or indices.dtype != np.int64 or indices.shape not in (values.shape, (values.size, len(shape))):
        raise InvalidModel(
            f"{subject} of shape {list(shape)} needs an int64 index for each value, but has values of shape "
            f"{list(values.shape)} and {indices.dtype} indices of shape {list(indices.shape)}."
        )
    limits = shape if indices.ndim == 2 else math.prod(shape)
    if (wrong := indices[(indices < 0) | (indices >= limits)]).size:
        raise InvalidModel(f"{subject} has the index {wrong[0]}, which lies outside its shape, {list(shape)}.")
    dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
    dense.flat[np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices] = values
    return dense
