"""Compiles a session's model, or finds it in the cache, and fails with ONNX Runtime's exceptions."""

from __future__ import annotations

import os
from pathlib import Path

from gearline.api.create import compile
from gearline.api.model import Model
from gearline.compat import exceptions
from gearline.compat.options import SessionOptions
from gearline.errors import Error, InvalidModel
from gearline.system.cache_folder import cache_folder

ModelSource = str | os.PathLike[str] | bytes


def open_model(source: ModelSource, options: SessionOptions) -> Model:
    if not isinstance(source, str | os.PathLike | bytes):
        raise TypeError(f"A model is a path or bytes, not {type(source).__name__}.")
    if not isinstance(source, bytes) and not Path(source).is_file():
        raise exceptions.NoSuchFile(f"The model {os.fspath(source)} does not exist, or is not a file.")
    threads = options.intra_op_num_threads or None
    cache = cache_folder() / "models"
    try:
        return compile(source, threads=threads, shapes=_overridden_shapes(source, options), cache=cache)
    except Error as error:
        if isinstance(error, InvalidModel) and not _parses(source):
            raise exceptions.InvalidProtobuf(str(error)) from error
        raise exceptions.translate(error) from error


def _overridden_shapes(source: ModelSource, options: SessionOptions) -> dict[str, list[int | str]] | None:
    """Overrides that match no dim are dropped, since programs use one set of options for several models."""
    if not (options._lengths_by_name or options._lengths_by_denotation):
        return None
    from gearline.onnx_io.boundary import declared_shape
    from gearline.onnx_io.source import read_model

    shapes = {}
    for value in read_model(source).model.graph.input:
        shape = declared_shape(value.type) or []
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            by_denotation = options._lengths_by_denotation.get(dim.denotation.upper())
            length = options._lengths_by_name.get(dim.dim_param, by_denotation)
            if length is not None and isinstance(shape[axis], str):
                shape[axis] = length
                shapes[value.name] = shape
    return shapes


def _parses(source: ModelSource) -> bool:
    from gearline.onnx_io.source import read_model

    try:
        read_model(source)
    except InvalidModel:
        return False
    return True
