"""Queues many runs for one caller: the implementation of `submit`, `map` and `serve`."""

from __future__ import annotations

import functools
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from gearline.errors import Error, InvalidInput, InvalidOption, Timeout
from gearline.runtime.arrays import copy_of
from gearline.runtime.feeds import from_other_library
from gearline.runtime.stages import Pipeline
from gearline.runtime.state import State
from gearline.serving.queueing import Request, RunQueue
from gearline.system.cpus import usable_cpus
from gearline.system.deadline import stop_if_abandoned, timed_out
from gearline.system.fork import after_fork
from gearline.validation import check_timeout, optional_count

Feeds: TypeAlias = Mapping[str, Any]
Outputs: TypeAlias = dict[str, Any]
Run: TypeAlias = Callable[[Feeds, float], Outputs]  # with the `time.perf_counter()` from which its time limit counts

_POLL_SECONDS = 0.05  # how soon `serve` notices that its model is closed
_SHUT_DOWN: type[Exception] | tuple[()] = getattr(queue, "ShutDown", ())  # from Python 3.13 on


class Inbox(Protocol):
    def get(self, *, timeout: float) -> Any: ...


class Outbox(Protocol):
    def put(self, item: Any, /) -> None: ...


class Order:
    """Runs requests one at a time in the order of their making; with `staged`, one at a time in each stage."""

    def __init__(self, *, staged: bool) -> None:
        self._pipeline, self._staged = Pipeline(), staged
        self._lock = threading.RLock()  # a queue's order must be this one, or its places could all wait for a later

    def submit(self, requests: RunQueue, work: Callable[[], Outputs], counted: bool) -> Request:
        pipeline = self._pipeline

        def in_order() -> Outputs:
            if self._staged:
                return pipeline.run(number, work)
            pipeline.advance(number, 0)
            return work()

        with self._lock:
            number = pipeline.admit()
            try:
                request = requests.submit(in_order, counted=counted)
            except BaseException:
                pipeline.remove(number)
                raise
        request.future.add_done_callback(lambda _: pipeline.remove(number))  # also if it is cancelled before it starts
        return request


_orders: dict[int, Order] = {}  # by the id of a state, which as a mapping has no hash
after_fork(_orders.clear)


def order_for(own: State, options: Mapping[str, Any]) -> Order:
    """The order of all queued runs that change the same state as one with these options."""
    given = options.get("state")
    state, new = given if isinstance(given, State) else own, Order(staged=False)
    if (order := _orders.setdefault(id(state), new)) is new:
        weakref.finalize(state, _orders.pop, id(state), None)
    return order


def submit(requests: RunQueue, run: Run, order: Order | None, feeds: Feeds, *, counted: bool = True) -> Request:
    work = functools.partial(run, _snapshot(feeds), time.perf_counter())
    return order.submit(requests, work, counted) if order else requests.submit(work, counted=counted)


def check_options(run: Callable[..., Outputs], options: Mapping[str, Any]) -> None:
    """Checks a run's options now, so that a mistake raises here and not on another thread."""
    check_timeout(options.get("timeout"))
    if unknown := sorted(options.keys() - (known := run.__kwdefaults__ or {}).keys()):
        raise InvalidOption(
            f"{unknown[0]!r} is not an option of a run. The options are {list(known)}.", option=unknown[0]
        )


def run_since(run: Callable[..., Outputs], options: dict[str, Any], feeds: Feeds, asked: float) -> Outputs:
    """Calls a model's `run`, less the part of its time limit that the request has spent in a queue."""
    if (timeout := options.get("timeout")) is None:
        return run(feeds, **options)
    try:
        return run(feeds, **options | {"timeout": max(asked + timeout - time.perf_counter(), 0)})
    except Timeout:
        raise timed_out(timeout) from None


def _snapshot(value: Any) -> Any:
    """A deep copy of feeds. Callers refill their buffers, and a run that starts later must not see that."""
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    if isinstance(value, np.ndarray):  # a read-only one may be a view of a buffer that changes
        return copy_of(value)
    if isinstance(value, np.generic | str | bytes | int | float):
        return value
    try:
        return copy_of(from_other_library("", value))
    except InvalidInput:  # it is no tensor in this memory; if that is a mistake, the run says so
        return value


class Line:
    """Starts the items of one `map` or `serve`, in order. One that cannot start has the error as its result."""

    def __init__(self, requests: RunQueue, run: Run, order: Order | None, in_flight: int | None, stages: int) -> None:
        requests.require_open()
        self.requests, self._run = requests, run
        self._order = order or (Order(staged=True) if stages > 1 else None)
        # Twice what can work at once, so that a CPU which comes free finds an item ready.
        self.in_flight = optional_count("in_flight", in_flight) or 2 * max(usable_cpus(), stages)

    def start(self, feeds: Feeds) -> Request:
        try:
            return submit(self.requests, self._run, self._order, feeds, counted=False)
        except (Error, MemoryError) as error:
            return Request.failed(error)


class Results(Iterator[Outputs]):
    """What `map` returns. Unlike a generator it goes on after an item's error, with the next item."""

    def __init__(self, line: Line, items: Iterable[Feeds]) -> None:
        self._pending: deque[Request] = deque()
        if isinstance(items, Mapping) or not isinstance(items, Iterable):
            raise InvalidInput(f"`map` takes an iterable of feeds, such as a list, not {type(items).__name__}.")
        self._line = line
        self._items: Iterator[Feeds] | None = iter(items)

    def __next__(self) -> Outputs:
        try:
            self._fill()
            if self._pending:
                self._pending[0].future.exception()
        except BaseException:  # Ctrl-C
            self.close()
            raise
        if not self._pending:
            raise StopIteration
        results: Outputs = self._pending.popleft().future.result()
        return results

    def close(self) -> None:
        """Stops the items in flight, and takes no more."""
        self._items = None
        while self._pending:
            self._pending.pop().abandon()  # from the back, or the next would start as each one stops

    def __del__(self) -> None:
        self.close()

    def _fill(self) -> None:
        while self._items is not None and len(self._pending) < self._line.in_flight:
            try:
                feeds = next(self._items)
                self._line.requests.require_open()
            except StopIteration:
                self._items = None
            except Exception as error:  # it ends the results, after those of the items before it
                self._items = None
                self._pending.append(Request.failed(error))
            else:
                self._pending.append(self._line.start(feeds))


def serve(line: Line, inbox: Inbox, outbox: Outbox) -> None:
    """Runs the inbox's items. A second thread delivers the answers, so that none waits for the next item."""
    for name, box, method in ("inbox", inbox, "get"), ("outbox", outbox, "put"):
        if not callable(getattr(box, method, None)):
            raise InvalidInput(f"The {name} must be a queue, with a method `{method}`, not {type(box).__name__}.")
    courier = RunQueue(1, 0, "`serve`", "The process is exiting.")
    pending: deque[tuple[Request, Request]] = deque()  # each item's run and its delivery

    def deliver(item: Request) -> None:
        answer = item.future.exception() or item.future.result()
        stop_if_abandoned()
        outbox.put(answer)

    def settle(most: int) -> None:
        while len(pending) > most or (pending and pending[0][1].future.done()):
            pending[0][1].future.result()
            pending.popleft()

    try:
        while not line.requests.is_closed:
            settle(line.in_flight - 1)
            try:
                feeds = inbox.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            except _SHUT_DOWN:
                break
            if feeds is None:
                break
            item = line.start(feeds)
            pending.append((item, courier.submit(functools.partial(deliver, item), counted=False)))
        settle(0)
    finally:
        courier.abandon()
        for item, _ in reversed(pending):
            item.abandon()
