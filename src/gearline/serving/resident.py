"""Keeps one of a session's graphs: builds it on first use, and unloads it to a file when memory is short."""

from __future__ import annotations

import hashlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias, TypeVar

from gearline.errors import Error, InvalidFile, InvalidModel
from gearline.program import file
from gearline.program.record import Program
from gearline.runtime.executor import Executor, RunHook
from gearline.runtime.weight_pool import resident_bytes
from gearline.serving.queueing import RunQueue
from gearline.system import budget
from gearline.system.fork import after_fork
from gearline.system.reading import OpenFile, PathOrBuffer, opened

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "PathOrBuffer | onnx.ModelProto"
Open = Callable[..., Program]  # `open(source, is_compiled, **options)` loads or compiles a program


class Served(Protocol):
    _executor: Executor

    def close(self) -> None: ...


M = TypeVar("M", bound=Served)


@dataclass(frozen=True, eq=False)
class Recipe:
    """What a graph is made from, in a form that tells whether two requests to add it are the same."""

    identity: object
    is_compiled: bool
    instances: int
    options: dict[str, Any]

    def matches(self, other: Recipe) -> bool:
        try:
            return vars(self) == vars(other)
        except ValueError:  # sample inputs, in arrays that are not the same objects
            return False


def identify(source: Any) -> tuple[object, bool]:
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
            raise kind(f"{path} cannot be read: {error.strerror}.", path=path) from error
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
    return hashlib.sha256(data).digest(), file.has_magic(data)


class Resident(Generic[M]):
    """A graph's model and its queue of `requests`. `model_of` makes the model of a program that `open` gave."""

    def __init__(
        self, source: Source, recipe: Recipe, requests: RunQueue, open: Open, model_of: Callable[[Program], M]
    ) -> None:
        self.recipe, self.requests, self._open, self._model_of = recipe, requests, open, model_of
        self.has_variables, self.was_built = bool(recipe.options.get("state")), False
        self.last_used = 0.0
        self.held_bytes = 0
        self.bytes_to_load = 0  # what its first use will take at once, as far as that is known
        self._source: Any = source  # let go of once it is built
        self._stored: PathOrBuffer | None = None  # what it comes back from, which nobody changes
        self._key: bytes | None = recipe.options.get("key")  # that of the file which it is read from next
        self._model: M | None = None
        self._hook: RunHook | None = None
        self._mapped_bytes = 0  # what it will read from `_stored` when it comes back
        self._random: Any = None  # where a seeded model's sequence had got to when it was unloaded
        self._can_unload, self._is_closed = True, False
        self._restart()
        after_fork(self._restart)
        if isinstance(source, str | os.PathLike) and "://" not in os.fspath(source):
            self._source = Path(source).absolute()  # the working folder may change before the first use
        if recipe.is_compiled:
            self._open_compiled()
        budget.offer(self)

    def _open_compiled(self) -> None:
        """Refuses a bad file now, and holds it open. Its weights are read on first use."""
        if isinstance(self._source, Path):
            contents = opened(self._source)
            self._source = contents if isinstance(contents, OpenFile) else contents.in_place(0, contents.size)
        self._fingerprint = file.fingerprint(self._source)
        program = self._open(self._source, True, mmap=True, key=self._key)
        self.has_variables, self.bytes_to_load = bool(program.state.variables), resident_bytes(program)
        if self.recipe.options.get("mmap"):
            self._stored, self._mapped_bytes = self._source, self.bytes_to_load

    def _restart(self) -> None:
        self._lock = threading.RLock()  # held while building, which is what makes for one compile
        self._users: list[object] = []

    @property
    def idle_bytes(self) -> int:
        """What `unload_if_idle` would release now."""
        return self.held_bytes if self._can_unload and not self._users else 0

    @property
    def program(self) -> Program:
        with self.in_use() as model:
            return model._executor.program

    @property
    def hook(self) -> RunHook | None:
        """What profiles or dumps the graph's runs. It outlasts unloading."""
        return self._hook

    @hook.setter
    def hook(self, hook: RunHook | None) -> None:
        with self._lock:
            self._hook = hook
            if self._model is not None:
                self._model._executor.hook = hook

    @contextmanager
    def in_use(self) -> Iterator[M]:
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
                    self.last_used, self.held_bytes = time.perf_counter(), model._executor.held_bytes
            finally:
                users.remove(user)

    def unload_if_idle(self) -> None:
        if self._users or not self._can_unload or not self._lock.acquire(blocking=False):
            return
        try:
            if self._model is None or self._users or not self._store(self._model):
                return
            model, self._model, self.held_bytes = self._model, None, 0
            self._mapped_bytes = resident_bytes(model._executor.program)
            self._random = model._executor.random.getstate() if model._executor.program.seed is not None else None
            model.close()
        finally:
            self._lock.release()

    def close(self) -> None:
        self.requests.close()
        with self._lock:
            model, self._model, self._is_closed = self._model, None, True
            self._source = self._stored = None
            self.held_bytes = 0
        if model is not None:
            model.close()

    def _build(self) -> M:
        if self._is_closed:
            raise Error("The graph has been removed from its session.")
        if self._stored is not None:
            budget.make_room(self._mapped_bytes)
            program = self._open(self._stored, True, mmap=True, key=self._key)
        else:
            program = self._open(self._source, self.recipe.is_compiled, **self.recipe.options)
            if self.recipe.is_compiled and file.fingerprint(self._source) != self._fingerprint:
                raise InvalidFile("The graph's file was overwritten before its first use. Remove it, and add it again.")
        model = self._model_of(program)
        model._executor.hook = self._hook
        self._source, self.was_built, self.bytes_to_load = None, True, 0
        if self._random is not None:
            model._executor.random.setstate(self._random)
        return model

    def _store(self, model: M) -> bool:
        """Saves the model, if no file has it yet. The file has no name, so nobody changes it and no crash leaves it."""
        if self._stored is None:
            try:
                self._stored = file.private_copy(program := model._executor.program)
                self._key = program.origin.secret
            except (OSError, InvalidFile) as error:
                self._can_unload = False
                advice = "Set TMPDIR to a folder with room."
                message = f"A graph stays loaded though memory is short, since it cannot be saved: {error}. {advice}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self._stored is not None
