"""Reads an ONNX model from wherever the user has it, without copying its weights."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from gearline.errors import InvalidModel
from gearline.onnx_io import hub
from gearline.onnx_io.files import ModelFiles, file_bytes, refuse_lfs_pointer
from gearline.onnx_io.wire import OWN_BYTES, parse_without_weights
from gearline.system import budget
from gearline.system.disk_cache import GEAR_MAGICS

STAGE_MAGIC = b"GEARSTEP"  # how the file of a stopped compile starts

# ONNX packs these types into fewer bits than the byte that NumPy gives each element.
_PACKED_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


@dataclass(frozen=True)
class Source:
    """A parsed model. `model` may be the caller's own, so it must not be changed.

    Large tensors in it hold a reference in place of their values: read every tensor through `array`.
    """

    model: onnx.ModelProto
    _files: ModelFiles

    def array(self, tensor: onnx.TensorProto) -> NDArray[Any]:
        """The tensor's values, read-only. A view of a mapped file need not be aligned."""
        try:
            dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
        except KeyError:
            raise InvalidModel(
                f"Tensor {tensor.name!r} has the unknown element type {tensor.data_type}.", value=tensor.name
            ) from None
        if any(length < 0 for length in tensor.dims):
            raise InvalidModel(
                f"Tensor {tensor.name!r} has a negative length in its shape, {list(tensor.dims)}.", value=tensor.name
            )
        try:
            array = self._decode(tensor, dtype)
        except (ValueError, TypeError) as error:
            raise InvalidModel(
                f"Tensor {tensor.name!r} has the wrong data for {dtype} of shape {list(tensor.dims)}: {error}",
                value=tensor.name,
            ) from None
        array.flags.writeable = False
        return array

    def external_files(self, tensors: Iterable[onnx.TensorProto]) -> list[memoryview]:
        """The contents of each file, other than the model's own, that these tensors refer to."""
        return [self._files.contents(location) for location in _locations(tensors)]

    def paths(self, tensors: Iterable[onnx.TensorProto]) -> list[Path]:
        """The model's own file, and those that these tensors refer to."""
        return self._files.paths(_locations(tensors))

    def digest(self) -> str:
        """A hash of the model as it is now, and of the file that it was read from. External data is not covered."""
        digest = hashlib.sha256(self.model.SerializeToString(deterministic=True))
        digest.update(self._files.contents(OWN_BYTES))
        return digest.hexdigest()

    def drop_pages(self) -> None:
        """Takes what has been read of mapped files out of this process's resident memory. Arrays stay valid."""
        self._files.drop_pages()

    def _decode(self, tensor: onnx.TensorProto, dtype: np.dtype[Any]) -> NDArray[Any]:
        shape = tuple(tensor.dims)
        if tensor.data_type == onnx.TensorProto.STRING:
            return np.array([text.decode() for text in tensor.string_data], dtype=object).reshape(shape)

        packed_bits = _PACKED_BITS.get(onnx.TensorProto.DataType.Name(tensor.data_type))
        size = (math.prod(shape) * (packed_bits or 8 * dtype.itemsize) + 7) // 8
        if tensor.data_location != onnx.TensorProto.EXTERNAL or packed_bits:
            budget.expect(math.prod(shape) * dtype.itemsize)  # these values are copied
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external(tensor, size)
        elif tensor.HasField("raw_data"):
            data = memoryview(tensor.raw_data)
        else:
            return numpy_helper.to_array(tensor)

        if len(data) != size:
            raise ValueError(f"that takes {size} bytes, and it has {len(data)}.")
        if packed_bits:
            return numpy_helper.to_array(onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=bytes(data)))
        if dtype == np.bool_:  # kernels rely on true being exactly 1
            return np.frombuffer(data, np.uint8).astype(dtype).reshape(shape)
        return np.frombuffer(data, dtype).reshape(shape)

    def _external(self, tensor: onnx.TensorProto, size: int) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
        data = self._files.contents(location)
        if offset < 0 or length < 0 or offset + length > len(data):
            raise InvalidModel(
                f"Tensor {tensor.name!r} needs bytes {offset} to {offset + length} of the external data file "
                f"{location!r}, which has {len(data)}. The file is cut short or belongs to another model.",
                value=tensor.name,
            )
        return data[offset : offset + length]


def read_model(source: str | os.PathLike[str] | bytes | onnx.ModelProto | Source, *, copy: bool = False) -> Source:
    """Reads a path, an address such as "hf://owner/repo[@revision]/path.onnx", serialised bytes, or a proto.

    Files are mapped. With `copy` they are read into memory, for a source that is kept while they may be overwritten.
    """
    if isinstance(source, Source):
        return source
    if isinstance(source, onnx.ModelProto):
        return Source(_with_graph(source, "The model"), ModelFiles(memoryview(b"")))
    if isinstance(source, bytes | bytearray | memoryview):
        data = memoryview(bytes(source))  # the weights are views of it, so it must not change
        refuse_lfs_pointer(data, "The model")
        return Source(_parse(data, "The model"), ModelFiles(data))
    if not isinstance(source, str | os.PathLike):
        raise InvalidModel(f"A model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}.")
    hub_file = hub.HubFile.of(hub.pinned(source))  # so that its external data comes from the same commit
    path = hub_file.fetch() if hub_file else Path(source)
    data = file_bytes(path, "The model", copy)
    return Source(_parse(data, f"The model {path}"), ModelFiles(data, path.absolute(), hub_file, copy))


def is_saved_stage(source: object) -> bool:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source[: len(STAGE_MAGIC)]) == STAGE_MAGIC
    with suppress(OSError, ValueError):
        if isinstance(source, str | os.PathLike) and Path(source).is_file():  # a pipe can be read only once
            with Path(source).open("rb") as file:
                return file.read(len(STAGE_MAGIC)) == STAGE_MAGIC
    return False


def _locations(tensors: Iterable[onnx.TensorProto]) -> list[str]:
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return sorted(locations - {OWN_BYTES})


def _parse(data: memoryview, subject: str) -> onnx.ModelProto:
    if not data:
        raise InvalidModel(f"{subject} is empty.")
    if bytes(data[:8]) in GEAR_MAGICS:
        raise InvalidModel(f"{subject} is a .gear file, which is compiled already. Open it with gearline.load.")
    if is_saved_stage(data):
        raise InvalidModel(f"{subject} is a saved stage of a compile, and this needs the ONNX model itself.")
    if bytes(data[4:8]) == b"ORTM":
        raise InvalidModel(f"{subject} is in ONNX Runtime's own .ort format. Use the .onnx file that it was made from.")
    try:
        return _with_graph(parse_without_weights(data), subject)
    except DecodeError as error:
        raise InvalidModel(
            f"{subject} is not an ONNX file, or is damaged or cut short ({error}). It starts with {bytes(data[:16])!r}."
        ) from None


def _with_graph(model: onnx.ModelProto, subject: str) -> onnx.ModelProto:
    if not model.HasField("graph"):
        raise InvalidModel(f"{subject} is not an ONNX model: it has no graph.")
    return model
