"""One of a session's graphs: built on first use, unloaded when memory is short, and loaded again from a file."""

from __future__ import annotations

import hashlib
import inspect
import os
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from gearline.api import create
from gearline.api.model import Model
from gearline.errors import Error, InvalidFile, InvalidModel, InvalidOption
from gearline.program import file
from gearline.runtime.state import State
from gearline.system.fork import after_fork
from gearline.system.reading import OpenFile, PathOrBuffer, opened
from gearline.validation import check_flags, optional_count

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "PathOrBuffer | onnx.ModelProto"


@dataclass(frozen=True, eq=False)
class Recipe:
    """What a graph is made from, in a form that tells whether two requests to add it are the same."""

    identity: object
    is_compiled: bool
    options: dict[str, Any]

    @classmethod
    def of(cls, source: Source, options: Mapping[str, Any]) -> Recipe:
        identity, is_compiled = _identify(source)
        known = list(inspect.signature(create.load if is_compiled else create.compile).parameters)[1:]
        if unknown := [name for name in options if name not in known]:
            kind = "a .gear file, which is compiled already" if is_compiled else "an ONNX model"
            raise InvalidOption(f"{unknown[0]!r} is not an option for {kind}. The options are {['instances', *known]}.")
        optional_count("threads", options.get("threads"))
        check_flags(mmap=options.get("mmap", False))
        return cls(identity, is_compiled, dict(options))

    def matches(self, other: Recipe) -> bool:
        try:
            return self.identity == other.identity and self.options == other.options
        except ValueError:  # sample inputs, in arrays that are not the same objects
            return False


def _identify(source: Any) -> tuple[object, bool]:
    """A value that is equal for equal sources, and whether this one is a `.gear` file."""
    if isinstance(source, str) and "://" in source:
        return source, False
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        try:
            status = path.stat()
            if not path.is_fifo():  # which can be read only once
                path.open("rb").close()
        except OSError as error:
            kind = InvalidFile if path.suffix == ".gear" else InvalidModel
            raise kind(f"{path} cannot be read: {error.strerror}.") from error
        identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        return identity, file.is_compiled(path)
    if hasattr(source, "SerializeToString"):
        from google.protobuf.message import EncodeError

        try:
            source = source.SerializeToString(deterministic=True)
        except (EncodeError, ValueError):  # a proto of over 2 GB has no bytes
            return id(source), False
    try:
        data = memoryview(source).cast("B")
    except TypeError:
        raise InvalidModel(
            f"A graph is added from a path, bytes or an onnx.ModelProto, not from a {type(source).__name__}."
        ) from None
    return hashlib.sha256(data).digest(), data[: len(file.MAGIC)] == file.MAGIC


class Resident:
    def __init__(self, source: Source, recipe: Recipe, variables: State) -> None:
        self.recipe, self._variables = recipe, variables
        self.has_variables, self.was_built = bool(recipe.options.get("state")), False
        self.last_used = 0.0
        self.held_bytes = 0
        self.bytes_to_load = 0  # what its first use will take at once, as far as that is known
        self._source: Any = source  # let go of once it is built
        self._stored: PathOrBuffer | None = None  # what it comes back from, which nobody changes
        self._model: Model | None = None
        self._random: Any = None  # where a seeded model's sequence had got to when it was unloaded
        self._can_unload, self._is_closed = True, False
        self._restart()
        after_fork(self._restart)
        if isinstance(source, str | os.PathLike) and "://" not in os.fspath(source):
            self._source = Path(source).absolute()  # the working folder may change before the first use
        if recipe.is_compiled:
            self._open_compiled()

    def _open_compiled(self) -> None:
        """Refuses a bad file now, and holds it open. Its weights are read on first use."""
        if isinstance(self._source, Path):
            contents = opened(self._source)
            self._source = contents if isinstance(contents, OpenFile) else contents.in_place(0, contents.size)
        self._fingerprint = file.fingerprint(self._source)
        with create.load(self._source, mmap=True) as model:
            self.has_variables, self.bytes_to_load = bool(model.variables), model._executor.held_bytes
        if self.recipe.options.get("mmap"):
            self._stored = self._source

    def _restart(self) -> None:
        self._lock = threading.RLock()  # held while building, which is what makes for one compile
        self._users: list[object] = []

    @contextmanager
    def in_use(self) -> Iterator[Model]:
        """The model, which stays loaded inside the `with` block."""
        user, users, model = object(), self._users, None
        try:
            users.append(user)
            with self._lock:
                if self._model is None:
                    self._model = self._build()
                    self.held_bytes = self._model._executor.held_bytes
                model = self._model
            yield model
        finally:
            try:
                if model is not None:
                    self.last_used, self.held_bytes = time.monotonic(), model._executor.held_bytes
            finally:
                users.remove(user)

    def unload_if_idle(self) -> None:
        if self._users or not self._can_unload or not self._lock.acquire(blocking=False):
            return
        try:
            if self._model is None or self._users or not self._store(self._model):
                return
            model, self._model, self.held_bytes = self._model, None, 0
            self._random = model._executor.random.getstate() if model.program.seed is not None else None
            model.close()
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            model, self._model, self._is_closed = self._model, None, True
            self._source = self._stored = None
            self.held_bytes = 0
        if model is not None:
            model.close()

    def _build(self) -> Model:
        if self._is_closed:
            raise Error("The graph has been removed from its session.")
        options = self.recipe.options
        if self._stored is not None:
            alone = create.load(self._stored, mmap=True)
        elif self.recipe.is_compiled:
            alone = create.load(self._source, **options)
            if file.fingerprint(self._source) != self._fingerprint:
                raise InvalidFile("The graph's file was overwritten before its first use. Remove it, and add it again.")
        else:
            alone = create.compile(self._source, **options)
        model = Model(alone.program, options.get("threads"), self._variables)
        self._source, self.was_built, self.bytes_to_load = None, True, 0
        if self._random is not None:
            model._executor.random.setstate(self._random)
        return model

    def _store(self, model: Model) -> bool:
        """Makes sure of a file to come back from. It has no name, so nobody changes it, and no crash leaves it."""
        if self._stored is None:
            try:
                self._stored = file.private_copy(model.program)
            except (OSError, InvalidFile) as error:
                self._can_unload = False
                advice = "Set TMPDIR to a folder with room."
                message = f"A graph stays loaded beyond memory_limit, since it cannot be saved: {error}. {advice}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self._stored is not None
