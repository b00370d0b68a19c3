"""Saves an ONNX model, with its weights in a second file if they are too large for one."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx

from gearline.onnx_io.source import Source
from gearline.onnx_io.wire import as_initializer
from gearline.system.writing import PathLike, checked_path, saving, saving_together

LARGEST_FILE = 2_000_000_000  # bytes of initializers; Protocol Buffers stop at 2 GiB
_SMALL = 1024  # bytes: shapes and the like stay in the model, where shape inference can read them
_PAGE = 4096


def data_path(model: onnx.ModelProto, path: PathLike) -> Path | None:
    """Where `save_model` puts the weights, unless they fit into the model's own file."""
    size = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    return Path(f"{checked_path(path)}.data") if size > LARGEST_FILE else None


def save_model(model: onnx.ModelProto, path: PathLike) -> None:
    """Saves a model that holds all its values. Those that go to a second file are taken out of `model`."""
    if (data := data_path(model, path)) is None:
        with saving(path) as file:
            file.write(model.SerializeToString())
        return
    with saving_together([data, path]) as (weights, file):
        for tensor in model.graph.initializer:
            if len(values := tensor.raw_data) > _SMALL:
                weights.write(bytes(-weights.tell() % _PAGE))
                onnx.external_data_helper.set_external_data(tensor, data.name, weights.tell(), len(values))
                weights.write(values)
                tensor.ClearField("raw_data")
        file.write(model.SerializeToString())


def serialised_parts(source: Source) -> Iterator[bytes | memoryview]:
    """One file's bytes, with no copy of the external initializers. Beyond 2 GiB, only Gearline can read it."""
    rest, tensors = onnx.ModelProto(), source.model.graph.initializer
    rest.CopyFrom(source.model)
    del rest.graph.initializer[:]
    rest.graph.initializer.extend(tensor for tensor in tensors if not tensor.external_data)
    yield rest.SerializeToString()
    for tensor in (tensor for tensor in tensors if tensor.external_data):
        header = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        yield from as_initializer(header, source.array(tensor).reshape(-1).view("u1").data)
