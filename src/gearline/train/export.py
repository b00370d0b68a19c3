"""Writes a model with new values for some initializers, as a standard ONNX file."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import numpy_helper

from gearline.graph.dtypes import Array
from gearline.onnx_io.saving import save_model
from gearline.onnx_io.source import Source
from gearline.onnx_io.stored import embed_data
from gearline.system.writing import PathLike
from gearline.train.protos import editable_copy


def with_values(source: Source, values: Mapping[str, Array]) -> Source:
    """A copy of the model whose initializers hold copies of these values."""
    source = editable_copy(source)
    for tensor in source.model.graph.initializer:
        if tensor.name in values:
            tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))
    return source


def export(source: Source, values: Mapping[str, Array], path: PathLike) -> None:
    model = with_values(source, values).model
    embed_data(source, model)
    save_model(model, path)
