"""Puts the weights that a session's options supply into its model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError
from onnx import numpy_helper

from gearline.errors import InvalidOption, Unsupported
from gearline.onnx_io.files import ModelFiles, file_bytes
from gearline.onnx_io.source import Source, read_model
from gearline.onnx_io.stored import embed_data
from gearline.runtime.arrays import Array
from gearline.system.writing import saving


def assembled(
    source: Path | bytes, folder: Path | None, files: Mapping[str, bytes], initializers: Mapping[str, Array]
) -> onnx.ModelProto:
    """A model that needs no other file. External data comes from `files`, by location, or else from `folder`."""
    data = memoryview(source) if isinstance(source, bytes) else file_bytes(source, "The model", copy=False)
    model = read_model(source).model
    for tensor in model.graph.initializer:
        if (array := initializers.get(tensor.name)) is not None:
            new = numpy_helper.from_array(array, tensor.name)
            if (new.data_type, new.dims) != (tensor.data_type, tensor.dims):
                raise InvalidOption(
                    f"The initializer {tensor.name!r} is {onnx.TensorProto.DataType.Name(tensor.data_type).lower()}"
                    f"{list(tensor.dims)}, and cannot be replaced by {array.dtype}{list(array.shape)}."
                )
            tensor.CopyFrom(new)
    path = source if isinstance(source, Path) else folder and folder / "model.onnx"
    given = {location: memoryview(contents) for location, contents in files.items()}
    embed_data(Source(model, ModelFiles(data, path, given=given)), model)
    return model


def save(model: onnx.ModelProto, path: str) -> None:
    if Path(path).suffix == ".ort":
        raise Unsupported(f"Gearline writes no .ort file. Use `gearline compile`, or a name other than {path!r}.")
    try:
        contents = model.SerializeToString()
    except (EncodeError, ValueError):
        raise Unsupported(f"The model has over 2 GB, which is too much for the one file {path!r}.") from None
    with saving(path) as file:
        file.write(contents)
