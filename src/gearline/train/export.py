"""Writes a model with new values for some initializers, as a standard ONNX file."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import numpy_helper

from gearline.graph.dtypes import Array
from gearline.onnx_io.source import Source
from gearline.onnx_io.stored import embed_data
from gearline.program.writing import PathLike, checked_path, replacing
from gearline.train.protos import twin

LARGEST_FILE = 2_000_000_000  # bytes of initializers; Protocol Buffers stop at 2 GiB
_SMALL = 1024  # bytes: shapes and the like stay in the model, where shape inference can read them
_PAGE = 4096


def with_values(source: Source, values: Mapping[str, Array]) -> Source:
    """A twin whose initializers hold copies of these."""
    source = twin(source)
    for tensor in source.model.graph.initializer:
        if tensor.name in values:
            tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))
    return source


def export(source: Source, values: Mapping[str, Array], path: PathLike) -> None:
    model = with_values(source, values).model
    size = sum(source.array(tensor).nbytes for tensor in source.model.graph.initializer)
    embed_data(source, model)
    with replacing(path) as draft:
        if size > LARGEST_FILE:
            _move_data_out(model, path)
        draft.write_bytes(model.SerializeToString())


def _move_data_out(model: onnx.ModelProto, path: PathLike) -> None:
    name = checked_path(path).name + ".data"
    with replacing(checked_path(path).with_name(name)) as draft, draft.open("wb") as file:
        for tensor in model.graph.initializer:
            if len(data := tensor.raw_data) > _SMALL:
                file.write(bytes(-file.tell() % _PAGE))
                onnx.external_data_helper.set_external_data(tensor, name, file.tell(), len(data))
                file.write(data)
                tensor.ClearField("raw_data")
