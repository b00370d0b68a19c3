"""Dynamic batching: items that wait, from any number of requests, are merged into one run.

No timer is involved. A *lane* makes one run at a time, and when it is free it takes what waits, up to a budget. So a
lone request starts at once, and batches grow only while all lanes are busy.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from gearline.errors import Error
from gearline.serving.queueing import RunQueue
from gearline.system.deadline import abandoned
from gearline.system.fork import after_fork

T = TypeVar("T")
R = TypeVar("R")

_CORES_PER_LANE = 4


def lanes_for(cores: int) -> int:
    """Lanes for runs that each fill a batch. With two, one computes while the other is in Python."""
    return min(cores, max(2, cores // _CORES_PER_LANE))


@dataclass(frozen=True, slots=True)
class Item(Generic[T]):
    """What cannot be divided between runs, such as one text."""

    value: T
    share: float  # of a full batch. An item of 1 or more runs alone
    group: Hashable = None  # only items of equal groups share a run


@dataclass(eq=False, slots=True)
class _Request:
    future: Future[list[Any]]  # pending to its end, so that it can be cancelled at any time
    waiting: deque[tuple[int, Item[Any]]]  # each with its place in `results`
    results: list[Any]
    missing: int


class _Part(NamedTuple):
    """The items of one request in one batch."""

    request: _Request
    items: list[tuple[int, Item[Any]]]


class Batcher(Generic[T, R]):
    """Calls `run`, on at most `lanes` threads, with batches of values. It must give a result for each value.

    Requests take turns, so a small one is not held up until a large one ends. The callers bound how much waits.
    """

    def __init__(self, run: Callable[[list[T]], Sequence[R]], lanes: int, closed: str) -> None:
        self._run, self._lanes, self._closed = run, lanes, closed
        self._threads = RunQueue(lanes, lanes, "The model", closed)
        self._is_closed = False
        self.runs = self.items = 0  # that have succeeded so far
        self._restart()
        after_fork(self._restart)

    def _restart(self) -> None:
        self._lock = threading.RLock()
        self._line: deque[_Request] = deque()
        self._busy = 0  # lanes

    def submit(self, items: Sequence[Item[T]]) -> Future[list[R]]:
        """The results, in order. Cancelling the future drops the items, and stops a run that has no others."""
        by_size = sorted(enumerate(items), key=lambda entry: -entry[1].share)  # which brings groups together
        request = _Request(Future(), deque(by_size), [None] * len(items), len(items))
        with self._lock:
            if self._is_closed:
                raise Error(self._closed)
            if items:
                self._open_lane()
                self._line.append(request)
                request.future.add_done_callback(self._drop_if_cancelled)
            else:
                request.future.set_result([])
        return request.future

    def close(self) -> None:
        """Refuses new requests, and waits for those that it has taken."""
        with self._lock:
            self._is_closed = True
        self._threads.close()

    def _drop_if_cancelled(self, future: Future[list[R]]) -> None:
        if future.cancelled():  # at once, or callers that come and go could fill the memory during one long run
            with self._lock:
                self._line = deque(request for request in self._line if request.future is not future)

    def _open_lane(self) -> None:
        if self._busy < self._lanes:
            self._threads.submit(self._work, counted=False)
            self._busy += 1

    def _work(self) -> None:
        while batch := self._next_batch():
            self._answer(batch)

    def _next_batch(self) -> list[_Part]:
        """Fills a batch from the front of the line. A request that has items left over goes to the back."""
        with self._lock:
            batch: list[_Part] = []
            room, group, passed_over = 1.0, None, []
            while self._line and room > 0:
                if (request := self._line.popleft()).future.done():
                    continue
                taken: list[tuple[int, Item[T]]] = []
                while request.waiting:
                    item = request.waiting[0][1]
                    if (batch or taken) and (item.group != group or item.share > room):
                        break
                    taken.append(request.waiting.popleft())
                    room, group = room - item.share, item.group
                if taken:
                    batch.append(_Part(request, taken))
                else:
                    passed_over.append(request)
            self._line.extendleft(reversed(passed_over))
            self._line.extend(part.request for part in batch if part.request.waiting)
            if not batch:
                self._busy -= 1
            elif self._line:
                with suppress(Error):  # no new lane opens while closing, and this one then does the rest
                    self._open_lane()
            return batch

    def _answer(self, batch: list[_Part]) -> None:
        """Runs a batch. If that fails, each half is tried alone, so that only the request at fault gets the error."""
        if not (batch := [part for part in batch if not part.request.future.done()]):
            return
        is_exiting = abandoned.get() or bool
        token = abandoned.set(lambda: is_exiting() or all(part.request.future.done() for part in batch))
        try:
            results = self._run([item.value for part in batch for _, item in part.items])
        except Exception as error:
            if len(batch) == 1 or isinstance(error, CancelledError):
                for part in batch:
                    with suppress(InvalidStateError):
                        part.request.future.set_exception(error)
                return
        else:
            self._deliver(batch, results)
            return
        finally:
            abandoned.reset(token)
        self._answer(batch[: len(batch) // 2])
        self._answer(batch[len(batch) // 2 :])

    def _deliver(self, batch: list[_Part], results: Sequence[R]) -> None:
        each, finished = iter(results), []
        with self._lock:
            self.runs, self.items = self.runs + 1, self.items + len(results)
            for request, items in batch:
                for place, _ in items:
                    request.results[place] = next(each)
                request.missing -= len(items)
                if not request.missing:
                    finished.append(request)
        for request in finished:
            with suppress(InvalidStateError):
                request.future.set_result(request.results)
