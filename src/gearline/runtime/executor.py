"""Runs one program for any number of callers, each on an instance of its own."""

from __future__ import annotations

import os
import random
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gearline.errors import Error, InvalidOption
from gearline.program.record import Program
from gearline.runtime.arena import arena_bytes
from gearline.runtime.arrays import Array
from gearline.runtime.feeds import Inputs
from gearline.runtime.host_calls import Host, HostCalls
from gearline.runtime.image import LoadedImage
from gearline.runtime.instance import Instance, Loaded
from gearline.runtime.team import usable_cpus

_CLOSED = "The model is closed. Load or compile it again."


class Executor:
    """The code is loaded on first use, so a program for another processor can be held, though not run."""

    def __init__(self, program: Program, host: Host, threads: int | None = None) -> None:
        cpus = usable_cpus()
        self.threads = min(threads or cpus, cpus)  # more threads than CPUs would only wait for each other
        self._program: Program | None = program
        self._host = host
        self._random = random.Random(program.seed)
        self._loaded: Loaded | None = None
        self._lock = threading.RLock()
        self._instances: list[Instance] = []
        self._idle: list[Instance] = []  # the last one used comes first, with its shortcut and its warm memory
        _executors.add(self)

    @property
    def program(self) -> Program:
        program = self._program
        if program is None:
            raise Error(_CLOSED)
        return program

    def run(
        self, feeds: Mapping[str, Any], out: Mapping[str, Array] | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidOption(f"timeout must be a number of seconds that is not negative, or None, not {timeout!r}.")
        idle = self._idle
        try:
            instance = idle.pop()
        except IndexError:
            instance = None
        if instance is None:  # outside the handler, so that errors do not mention it
            instance = self._new_instance()
        try:
            with instance.in_use:
                if self._program is None:
                    raise Error(_CLOSED)
                return instance.run(feeds, out, timeout)
        finally:
            idle.append(instance)

    @contextmanager
    def borrowed(self) -> Iterator[Instance]:
        """An instance for the caller alone. `run` does the same in line, where each microsecond counts."""
        with self._lock:
            idle = self._idle
            try:
                instance = idle.pop()
            except IndexError:
                instance = self._new_instance()
        try:
            with instance.in_use:
                if self._program is None:
                    raise Error(_CLOSED)
                yield instance
        finally:
            idle.append(instance)

    def arena_bytes(self, dims: Mapping[str, int]) -> int:
        loaded = self._load()
        return arena_bytes(loaded.program, loaded.image, self.threads, dims)

    def close(self) -> None:
        """Refuses new runs, waits for those in flight, and lets go of all memory."""
        with self._lock:
            self._program = self._loaded = None
            instances = self._instances
        for instance in instances:
            with instance.in_use:
                pass
        self._instances, self._idle = [], []

    def restart_after_fork(self) -> None:
        """The parent's instances have seats and locks that are held by threads the child does not have."""
        self._lock = threading.RLock()
        self._instances, self._idle = [], []
        if self._program and self._program.seed is None:
            self._random.seed()

    def _load(self) -> Loaded:
        with self._lock:
            if self._loaded is None:
                program = self.program
                host_calls = HostCalls(program, self._host)
                image = LoadedImage(program)
                self._loaded = Loaded(program, image, Inputs(program), host_calls, self._random.getrandbits)
            return self._loaded

    def _new_instance(self) -> Instance:
        with self._lock:
            instance = Instance(self._load(), self.threads)
            self._instances.append(instance)
            return instance


_executors: weakref.WeakSet[Executor] = weakref.WeakSet()


def _restart_all() -> None:
    for executor in _executors:
        executor.restart_after_fork()


os.register_at_fork(after_in_child=_restart_all)
