"""Compiles kernels in parallel, and keeps them on disk, so that equal IR is compiled once per machine."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import TypeVar

from gearline.codegen.llvm import WORKERS, Module, compile_module, recipe
from gearline.errors import InvalidFile
from gearline.system import budget
from gearline.system.cpus import unpinned, usable_cpus
from gearline.system.disk_cache import kernel_cache
from gearline.target import Target

T = TypeVar("T")

_MOST_AHEAD = 48  # modules that wait for a thread in LLVM's own form, which takes far more memory than their text


class Compilation:
    """Makes the object code of modules of IR, and can begin with some while the caller is writing others."""

    def __init__(self, target: Target) -> None:
        self._target, self._cache, self._recipe = target, kernel_cache(), recipe(target)
        self._threads = budget.affordable_threads(min(WORKERS, usable_cpus()))
        self._pool = ThreadPoolExecutor(max(self._threads, 1))
        self._objects: dict[str, bytes | None] = {}  # by their text. None for one that the cache lacks
        self._ahead: dict[str, tuple[Module, Future[None]]] = {}
        self._written = 0

    def begin(self, text: str) -> None:
        """Starts on a module that `objects` will be asked for, if there is a second CPU to do it."""
        if self._threads < 2 or text in self._objects or self._look_up(text) is not None:
            return
        for ready in [other for other, (_, emitted) in self._ahead.items() if emitted.done()]:
            self._collect(ready)
        if len(self._ahead) < _MOST_AHEAD:
            module = Module(text, self._target)
            if (emitted := self._submit(module.emit)) is None:
                module.close()
            else:
                self._ahead[text] = module, emitted

    def objects(self, modules: Sequence[str], progress: Callable[[int, int], None] | None = None) -> list[bytes]:
        """The object code of each module. After each one, `progress` hears how many are done, and of how many."""
        builds = {
            text: functools.partial(compile_module, text, self._target)
            for text in modules
            if text not in self._ahead and self._look_up(text) is None
        }
        futures, objects = {text: self._submit(build) for text, build in builds.items()}, []
        for text in modules:
            if text in self._ahead:
                code = self._collect(text)
            elif (known := self._objects[text]) is None:
                code = self._keep(text, future.result() if (future := futures[text]) else builds[text]())
            else:
                code = known
            objects.append(code)
            if progress:
                progress(len(objects), len(modules))
        return objects

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        while self._ahead:
            self._ahead.popitem()[1][0].close()
        self._cache.trim(self._written)

    def _submit(self, work: Callable[[], T]) -> Future[T] | None:
        # The system may refuse a thread, and Python does once the main thread has ended.
        with suppress(RuntimeError), unpinned():
            return self._pool.submit(work) if self._threads else None
        self._pool.shutdown(cancel_futures=False)  # the work is queued all the same, for any thread that exists
        self._threads = 0
        return None

    def _key(self, text: str) -> str:
        return hashlib.sha256(f"{self._recipe}\n{text}".encode()).hexdigest()

    def _look_up(self, text: str) -> bytes | None:
        if text not in self._objects:
            self._objects[text] = self._cache.read(self._key(text))
        return self._objects[text]

    def _collect(self, text: str) -> bytes:
        module, emitted = self._ahead[text]
        emitted.result()
        del self._ahead[text]
        with closing(module):
            return self._keep(text, module.code())

    def _keep(self, text: str, code: bytes) -> bytes:
        self._objects[text] = code
        with suppress(InvalidFile):
            self._written += self._cache.write(self._key(text), code)
        return code


def cached_objects(
    modules: Sequence[str], target: Target, progress: Callable[[int, int], None] | None = None
) -> list[bytes]:
    """`Compilation.objects`, for modules that are all written."""
    with closing(Compilation(target)) as compilation:
        return compilation.objects(modules, progress)
