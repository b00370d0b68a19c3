"""Compiles a session's model, or finds it in the cache, and fails with ONNX Runtime's exceptions."""

from __future__ import annotations

import dataclasses
import functools
import os
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gearline.api.create import compile
from gearline.api.model import Model
from gearline.compat import exceptions
from gearline.compat.options import SessionOptions
from gearline.errors import Error, InvalidModel, InvalidOption, Unsupported
from gearline.system.disk_cache import model_cache
from gearline.system.reading import OpenFile, open_shared

if TYPE_CHECKING:
    import onnx

ModelSource = str | os.PathLike[str] | bytes
Shapes = Mapping[str, Sequence[int | str]]

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_MASK = "attention_mask"
_seed: int | None = None
_skips_padding = False


def set_seed(seed: int) -> None:
    """Makes the random operators of sessions that are opened from now on repeatable."""
    global _seed
    _seed = int(seed)


def skip_padding() -> None:
    """Makes the sessions that are opened from now on do no work where their input `attention_mask` is 0."""
    global _skips_padding
    _skips_padding = True


class Loader:
    """Compiles one model, when a session opens and perhaps later for other shapes.

    It holds the file open, since programs delete a temporary model as soon as they have a session of it.
    """

    def __init__(self, source: ModelSource, options: SessionOptions) -> None:
        if not isinstance(source, str | os.PathLike | bytes):
            raise TypeError(f"A model is a path or bytes, not {type(source).__name__}.")
        self._threads, self._seed = max(options.intra_op_num_threads, 0) or None, _seed
        self._initializers, self._files = dict(options._initializers), dict(options._files)
        self._lengths = dict(options._lengths_by_name), dict(options._lengths_by_denotation)
        self._source = source if isinstance(source, bytes) else Path(source).absolute()
        self._folder = Path(options._entries[_DATA_FOLDER]).absolute() if _DATA_FOLDER in options._entries else None
        self._skips_padding = _skips_padding
        self._opened = time.time_ns()
        if isinstance(self._source, Path):
            if not self._source.is_file():
                raise exceptions.NoSuchFile(f"The model {os.fsdecode(source)} does not exist, or is not a file.")
            try:
                self._file = open_shared(self._source)
            except OSError as error:
                raise exceptions.Fail(f"The model {self._source} cannot be read: {error}.") from error
            weakref.finalize(self, self._file.close)
            self._status = os.fstat(self._file.fileno())

    def open(self) -> Model:
        with self._translated():
            source = self._complete(self._source)
            return self._compile(source, _overridden_shapes(source, *self._lengths))

    def reopen(self, shapes: Shapes) -> Model:
        """The model as it was when the session opened, with these shapes for its inputs."""
        with self._translated():
            if isinstance(path := self._source, bytes):
                return self._compile(self._complete(path), shapes)
            from gearline.onnx_io.source import read_model
            from gearline.onnx_io.stored import external_tensors

            now, size = os.fstat(self._file.fileno()), self._status.st_size
            in_place = path.exists() and os.path.samestat(path.stat(), now)
            source = path if in_place else self._contents()
            changed = (now.st_size, now.st_mtime_ns) != (size, self._status.st_mtime_ns)
            if not changed and in_place:
                parsed = read_model(path)
                data = parsed.paths(external_tensors(parsed.model))[1:]
                changed = any(x.exists() and self._opened < x.stat().st_mtime_ns <= time.time_ns() for x in data)
            if changed:
                raise exceptions.Fail(f"These shapes need another compile, but {path} was overwritten. Open it again.")
            return self._compile(self._complete(source), shapes)

    def _contents(self) -> bytes:
        file = OpenFile(os.dup(self._file.fileno()), str(self._source))
        file.read_into(contents := memoryview(bytearray(file.size)), 0)
        return bytes(contents)

    def save_copy(self, path: str) -> None:
        """Writes the model, with its external data, as one ONNX file."""
        from gearline.compat.weights import assembled, save

        with self._translated():
            save(assembled(self._source, self._data_folder, self._files, self._initializers), path)

    @property
    def _data_folder(self) -> Path | None:
        return self._source.parent if isinstance(self._source, Path) else self._folder

    def _complete(self, source: Path | bytes) -> Path | bytes | onnx.ModelProto:
        """A source for `compile`, which finds external data only beside a path."""
        if not (self._initializers or self._files or (self._data_folder and isinstance(source, bytes))):
            return source
        from gearline.compat.weights import assembled

        return assembled(source, self._data_folder, self._files, self._initializers)

    def _compile(self, source: Path | bytes | onnx.ModelProto, shapes: Shapes | None) -> Model:
        compiled = functools.partial(compile, source, threads=self._threads, shapes=shapes, cache=model_cache().folder)
        try:
            model = compiled(padding=_MASK if self._skips_padding and _has_mask(source) else None)
        except (InvalidOption, Unsupported) as error:
            if error.parameters.get("option") != "padding":
                raise
            warnings.warn(f"{error} The model runs with its padding.", RuntimeWarning, stacklevel=1)
            model = compiled()
        if self._seed is None:
            return model
        return Model(dataclasses.replace(model.program, seed=self._seed), self._threads)  # one entry serves all seeds

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if isinstance(error, InvalidModel) and not _parses(self._source):
                raise exceptions.InvalidProtobuf(str(error)) from error
            raise exceptions.translate(error) from error


def _has_mask(source: Path | bytes | onnx.ModelProto) -> bool:
    from gearline.onnx_io.source import read_model

    return any(value.name == _MASK for value in read_model(source).model.graph.input)


def _overridden_shapes(
    source: Path | bytes | onnx.ModelProto, by_name: Mapping[str, int], by_denotation: Mapping[str, int]
) -> Shapes | None:
    """Overrides that match no dim are dropped, since programs use one set of options for several models."""
    if not (by_name or by_denotation):
        return None
    from gearline.onnx_io.boundary import declared_shape
    from gearline.onnx_io.source import read_model

    shapes = {}
    for value in read_model(source).model.graph.input:
        shape = declared_shape(value.type) or []
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            length = by_name.get(dim.dim_param, by_denotation.get(dim.denotation.upper()))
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
