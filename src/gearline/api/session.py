"""Many models under one memory limit, each with a name and a queue."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from gearline.api import create
from gearline.api.model import Model
from gearline.errors import Error, InvalidInput, InvalidOption
from gearline.program.record import Program
from gearline.runtime.state import State
from gearline.serving import flow
from gearline.serving.flow import Feeds, Outputs
from gearline.serving.queueing import QUEUE_LIMIT, RunQueue, default_width
from gearline.serving.resident import Recipe, Resident, Source, identify
from gearline.system.cpus import usable_cpus
from gearline.system.fork import after_fork
from gearline.validation import check_flags, checked_count, optional_count

if TYPE_CHECKING:
    from gearline.observe.dumps import Dump, ExceptionDump
    from gearline.observe.profile import Profile

T = TypeVar("T")

_CLOSED = "The session is closed. Make a new one."


class Session:
    """Serves graphs by name. Any number of threads may use it at once.

    Args:
        memory_limit: Bytes of weights, code and work memory, beyond which idle graphs are unloaded, least recently
            used first. Each comes back on its next use. A graph that is running is never unloaded or refused.
            With or without a limit, they are also unloaded when free memory would not hold what is needed next.
        queue_limit: How many requests may wait for each graph. One more raises `Busy`.
        shared: A folder through which other processes share the `variables`. See `State`.
    """

    def __init__(
        self,
        *,
        memory_limit: int | None = None,
        queue_limit: int = QUEUE_LIMIT,
        shared: str | os.PathLike[str] | None = None,
    ) -> None:
        self._memory_limit = optional_count("memory_limit", memory_limit, 0)
        self._queue_limit = checked_count("queue_limit", queue_limit, 0)
        self._variables, self._is_shared = State(shared=shared), shared is not None
        self._graphs: dict[str, Resident[Model]] = {}
        self._leaving: set[Resident[Model]] = set()  # removed, but with requests still to finish
        self._is_closed = False
        self._restart()
        after_fork(self._restart)

    def add(self, name: str, source: Source, *, instances: int | None = None, **options: Any) -> None:
        """Gives a graph a name. It is compiled on first use. Adding the same again changes nothing.

        Args:
            name: What the other methods call it.
            source: What `gearline.compile` takes, or the path or the bytes of a `.gear` file.
            instances: The most runs of it at once. They share the weights, and each has work memory of its own.
            options: Those of `gearline.compile`. A `.gear` file takes those of `gearline.load`.
        """
        if not isinstance(name, str):
            raise InvalidOption(f"The name of a graph must be a string, not {name!r}.")
        width = optional_count("instances", instances) or default_width(usable_cpus())
        recipe = Recipe(*identify(source), width, options)
        _check_options(recipe)
        with self._lock:
            if self._is_closed:
                raise Error(_CLOSED)
            if (graph := self._graphs.get(name)) is None:
                requests = RunQueue(width, self._queue_limit, f"Graph {name!r}", f"Graph {name!r} has been removed.")
                model_of = functools.partial(Model, threads=options.get("threads"), variables=self._variables)
                self._graphs[name] = Resident(source, recipe, requests, _program, model_of)
            elif not graph.recipe.matches(recipe):
                raise InvalidOption(
                    f"The session has a graph {name!r} already, from another source or with other options. "
                    "Remove that first, or choose another name."
                )

    def build(self, name: str) -> None:
        """Compiles or loads a graph now, so that its first run need not."""
        with self._using(self._graph(name)):
            pass

    def program(self, name: str) -> Program:
        """A graph's compiled record, for Gearline's own server. It is no part of the interface."""
        with self._using(self._graph(name)) as model:
            return model.program

    def run(self, name: str, feeds: Feeds, **options: Any) -> Outputs:
        """As `Model.run`. `timeout` counts the wait for an instance, but not the graph's compiling or loading."""
        graph = self._graph(name)
        work = functools.partial(self._runner(graph, options), feeds, time.perf_counter())
        return graph.requests.call(work, options.get("timeout"))

    def submit(self, name: str, feeds: Feeds, **options: Any) -> Future[Outputs]:
        """As `Model.submit`. If the graph cannot be compiled, the future has that error."""
        graph = self._graph(name)
        order = flow.order_for(self._variables, options) if graph.has_variables else None
        return flow.submit(graph.requests, self._runner(graph, options), order, feeds).future

    def remove(self, name: str) -> None:
        """Frees the name at once, waits for the requests that the graph has taken, and releases its memory."""
        with self._lock:
            graph = self._graph(name)
            self._leaving.add(self._graphs.pop(name))
        graph.close()
        with self._lock:
            self._leaving.discard(graph)

    def profile(self, name: str) -> AbstractContextManager[Profile]:
        """As `Model.profile`, for one graph. Requests may be under way, and the graph may be unloaded meanwhile."""
        from gearline.observe.profile import Profile, profiling

        return self._watching(name, lambda graph: profiling(graph, Profile(graph.program)))

    def dump(
        self,
        name: str,
        folder: str | os.PathLike[str],
        layers: Iterable[str] | None = None,
        steps: str | Sequence[int] | None = None,
        mode: str = "output",
    ) -> AbstractContextManager[Dump]:
        """As `Model.dump`, for one graph."""
        from gearline.observe.dumps import Dump

        return self._watching(name, lambda graph: Dump.observing(graph, folder, layers, steps, mode))

    def dump_exceptions(self, name: str, folder: str | os.PathLike[str]) -> AbstractContextManager[ExceptionDump]:
        """As `Model.dump_exceptions`, for one graph."""
        from gearline.observe.dumps import ExceptionDump

        return self._watching(name, lambda graph: ExceptionDump.observing(graph, folder))

    def detect_overflow(self, name: str) -> AbstractContextManager[object]:
        """As `Model.detect_overflow`, for one graph."""
        from gearline.observe.overflow import OverflowCheck

        return self._watching(name, OverflowCheck.observing)

    @property
    def variables(self) -> State:
        """The state that the graphs share by name. Graphs with variables are built here if they never were."""
        for graph in self._graphs.copy().values():
            if graph.has_variables and not graph.was_built:
                with self._using(graph):
                    pass
        return self._variables

    @property
    def graphs(self) -> dict[str, int]:
        """The bytes that each graph holds now, by name. That is 0 before it is built and while it is unloaded."""
        return {name: graph.held_bytes for name, graph in self._graphs.copy().items()}

    def close(self) -> None:
        """Removes all graphs, and lets go of the variables' values, unless other processes share them."""
        with self._lock:
            self._is_closed = True
            self._leaving.update(self._graphs.values())
            self._graphs.clear()
            graphs = list(self._leaving)
        for graph in graphs:
            graph.close()
        with self._lock:
            self._leaving.clear()
        if not self._is_shared:
            self._variables.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            for graph in self._all_graphs():
                graph.requests.abandon()
        self.close()

    def __repr__(self) -> str:
        return f"<gearline.Session of {list(self._graphs)}>"

    def _graph(self, name: str) -> Resident[Model]:
        graph = self._graphs.get(name) if isinstance(name, str) else None
        if graph is None:
            if self._is_closed:
                raise Error(_CLOSED)
            raise InvalidInput(f"The session has no graph {name!r}. Add it first. Its graphs are {list(self._graphs)}.")
        return graph

    def _all_graphs(self) -> list[Resident[Model]]:
        with self._lock:
            return [*self._graphs.values(), *self._leaving]

    def _runner(self, graph: Resident[Model], options: dict[str, Any]) -> flow.Run:
        flow.check_options(Model.run, options)

        def run(feeds: Feeds, asked: float) -> Outputs:
            began = time.perf_counter()
            with self._using(graph) as model:
                return flow.run_since(model.run, options, feeds, asked + time.perf_counter() - began)

        return run

    @contextmanager
    def _using(self, graph: Resident[Model]) -> Iterator[Model]:
        try:
            if graph.bytes_to_load:
                self._trim(graph.bytes_to_load)
            with graph.in_use() as model:
                self._trim()  # weights that come back take no memory until a run reads them, so this is in time
                yield model
        finally:
            self._trim()

    @contextmanager
    def _watching(self, name: str, start: Callable[[Resident[Model]], AbstractContextManager[T]]) -> Iterator[T]:
        """Enters a profile's or a dump's block. The graph must be loaded only while that starts."""
        with ExitStack() as stack:
            with self._using(graph := self._graph(name)):
                watcher = stack.enter_context(start(graph))
            yield watcher

    def _trim(self, room: int = 0) -> None:
        """Unloads idle graphs until `room` more bytes fit within the limit."""
        if self._memory_limit is None:
            return
        graphs = self._all_graphs()

        def excess() -> int:
            return room + sum(graph.held_bytes for graph in graphs) - (self._memory_limit or 0)

        if excess() > 0:
            with self._trimming:  # or two threads would each unload a graph for the same excess
                for graph in sorted(graphs, key=lambda graph: graph.last_used):
                    if graph.held_bytes and excess() > 0:
                        graph.unload_if_idle()

    def _restart(self) -> None:
        """Makes new locks. In a forked child, nothing would release those that the parent's threads hold."""
        self._lock, self._trimming = threading.RLock(), threading.RLock()


def _check_options(recipe: Recipe) -> None:
    known = list(inspect.signature(create.load if recipe.is_compiled else create.compile).parameters)[1:]
    if unknown := [name for name in recipe.options if name not in known]:
        kind = "a .gear file, which is compiled already" if recipe.is_compiled else "an ONNX model"
        raise InvalidOption(f"{unknown[0]!r} is not an option for {kind}. The options are {['instances', *known]}.")
    optional_count("threads", recipe.options.get("threads"))
    check_flags(mmap=recipe.options.get("mmap", False))


def _program(source: Any, is_compiled: bool, **options: Any) -> Program:
    return (create.load(source, **options) if is_compiled else create.compile(source, **options)).program
