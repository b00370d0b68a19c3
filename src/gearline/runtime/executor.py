"""Runs one program for any number of callers, each on an instance of its own."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Mapping
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any

from gearline.errors import Error
from gearline.program.record import Program
from gearline.runtime.admission import admission
from gearline.runtime.arena import arena_bytes
from gearline.runtime.arrays import Array
from gearline.runtime.feeds import Inputs
from gearline.runtime.host_calls import Host, HostCalls
from gearline.runtime.image import LoadedImage
from gearline.runtime.instance import Instance, Loaded
from gearline.runtime.weight_pool import resident_bytes
from gearline.system.cpus import default_threads, usable_cpus
from gearline.system.fork import after_fork
from gearline.validation import check_timeout

# Makes a run on an instance, which it may first set up for tracing. It is given the feeds, and the run as a function.
RunHook = Callable[[Instance, Mapping[str, Any], Callable[[], dict[str, Any]]], dict[str, Any]]

CLOSED = "The model is closed. Load or compile it again."

# A model's typical time, in seconds, is a running mean of its runs' times. It decides how they wait for a CPU.
_FIRST_GUESS, _NEWEST_SHARE = 0.02, 0.25
_BRIEF = 200e-6  # up to here a run skips admission, since sleeping and waking would cost as much as it does
_PATIENCE = 20  # how many of its own typical times a run waits at most, so that long runs do not starve short ones


class Executor:
    """Lends instances to callers. Code is loaded on first use, so a program for another processor can be held."""

    def __init__(self, program: Program, host: Host, threads: int | None = None) -> None:
        self.cpus = cpus = usable_cpus()
        self.threads = min(threads or default_threads(), cpus)  # more threads than CPUs would only wait for each other
        self._program: Program | None = program
        self._host = host
        self._resident_bytes = resident_bytes(program)
        self.random = random.Random(program.seed)
        if program.seed is None:
            after_fork(self.random.seed)
        self.hook: RunHook | None = None  # set while the runs are profiled or stepped through
        self._loaded: Loaded | None = None
        self._typical = _FIRST_GUESS
        self._is_closing = False
        self._restart()
        after_fork(self._restart)

    def _restart(self) -> None:
        """Starts with no instances. In a forked child, the parent's are held by threads that do not exist."""
        self._lock = threading.Condition()
        self._callers: list[int] = []  # the thread of each run in flight
        self._instances: list[Instance] = []
        self._idle: list[Instance] = []

    @property
    def program(self) -> Program:
        program = self._program
        if program is None:
            raise Error(CLOSED)
        return program

    @property
    def held_bytes(self) -> int:
        """The weights that stay in memory, the code and the work memory of all instances."""
        work = sum(instance.held_bytes for instance in self._instances.copy())
        return self._resident_bytes + work if self._program else 0

    def run(
        self,
        feeds: Mapping[str, Any],
        out: Mapping[str, Array] | None = None,
        timeout: float | None = None,
        workspace: object = None,
    ) -> dict[str, Any]:
        if timeout is not None:
            check_timeout(timeout)
        thread, callers, idle = get_ident(), self._callers, self._idle
        asked = started = perf_counter()
        needs_admission = self._typical > _BRIEF and not admission.is_admitted(thread)
        instance = None
        try:
            callers.append(thread)
            if self._is_closing:
                raise Error(CLOSED)
            if needs_admission:  # before an instance is picked, so that those who wait need none
                patience = _PATIENCE * self._typical
                admission.enter(thread, patience if timeout is None else min(patience, timeout / 2))
                started = perf_counter()
            try:
                instance = idle.pop()
            except IndexError:
                instance = None
            if instance is None:  # outside the handler, so that errors do not mention it
                instance = self._new_instance()
            if hook := self.hook:
                return hook(instance, feeds, partial(instance.run, feeds, out, timeout, workspace, asked))
            results = instance.run(feeds, out, timeout, workspace, asked)
            self._typical += (perf_counter() - started - self._typical) * _NEWEST_SHARE
            return results
        finally:
            # Ctrl-C can strike after any call. So each step that must not be left out has a block of its own.
            try:
                if instance is not None:
                    idle.append(instance)
            finally:
                try:
                    callers.remove(thread)
                finally:
                    if needs_admission:
                        admission.leave(thread)
                    if self._is_closing:
                        with self._lock:
                            self._lock.notify_all()

    def arena_bytes(self, dims: Mapping[str, int]) -> int:
        loaded = self._load()
        return arena_bytes(loaded.program, loaded.image, self.threads, dims)

    def close(self) -> None:
        """Refuses new runs, waits for those in flight, and lets go of all memory."""
        self._is_closing = True
        thread = get_ident()
        with self._lock:
            # A signal handler or a host function may close the model from inside a run, which cannot be waited for.
            self._lock.wait_for(lambda: all(caller == thread for caller in self._callers.copy()))
            self._program = self._loaded = None
            self._instances, self._idle = [], []

    def _load(self) -> Loaded:
        with self._lock:
            if self._loaded is None:
                program = self.program
                host_calls = HostCalls(program, self._host)
                image = LoadedImage(program)
                self._loaded = Loaded(program, image, Inputs(program), host_calls, self.random.getrandbits)
            return self._loaded

    def _new_instance(self) -> Instance:
        with self._lock:
            instance = Instance(self._load(), self.threads)
            self._instances.append(instance)
            return instance
