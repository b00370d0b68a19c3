"""A bounded queue of requests, of which only so many run at once.

A *place* is the right to run one request. All requests wait in one line, and the first goes to whichever place comes
free. So none waits behind a long run while a place is idle.
"""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gearline.errors import Busy, Error
from gearline.system.cpus import unpinned
from gearline.system.deadline import abandoned, timed_out
from gearline.system.fork import after_fork

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

QUEUE_LIMIT = 1024
_IDLE_SECONDS = 5.0  # after which a thread with nothing to do ends
_EXIT_SECONDS = 3.0  # how long the process's exit waits for requests that are slow to stop


def default_width(cpus: int) -> int:
    """A queue's places: more than the CPUs, so that short requests can pass long ones. Admission shares the CPUs."""
    return 2 * cpus + 4


class Request(NamedTuple):
    work: Callable[[], Any]
    future: Future[Any]
    stop: threading.Event

    @classmethod
    def failed(cls, error: BaseException) -> Request:
        from concurrent.futures import Future

        request = cls(lambda: None, Future(), threading.Event())
        request.future.set_exception(error)
        return request

    def abandon(self) -> None:
        """Cancels the request, or if it has begun, stops its run at the end of the time slice."""
        if not self.future.cancel():
            self.stop.set()

    def answer(self) -> None:
        if not self.future.set_running_or_notify_cancel():
            return
        token = abandoned.set(self.stop.is_set)
        try:
            try:
                result = self.work()
            finally:
                abandoned.reset(token)  # before the future's callbacks, which may make runs of their own
        except BaseException as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(result)


class RunQueue:
    """Starts requests in order, at most `width` at a time. `subject` and `closed` are texts for its errors.

    Its threads start on demand and are daemons: those of `ThreadPoolExecutor` would make an exit wait for every run.
    """

    def __init__(self, width: int, limit: int, subject: str, closed: str) -> None:
        self._width, self._limit, self._subject, self._closed = width, limit, subject, closed
        self.is_closed = False
        self._restart()
        after_fork(self._restart)
        _queues.add(self)

    def _restart(self) -> None:
        """Empties the queue. A forked child has none of the threads, and must not repeat its parent's requests."""
        self._lock = threading.Condition()
        self._waiting: deque[Request] = deque()
        self._running: dict[int, Request | None] = {}  # by thread; None for a caller that does its own work
        self._threads = 0

    def require_open(self) -> None:
        if self.is_closed:
            raise Error(self._closed)

    def submit(self, work: Callable[[], Any], *, counted: bool = True) -> Request:
        """Queues work. One that is not `counted`, from a caller that bounds its own, never finds the queue full."""
        from concurrent.futures import Future  # slow to import, and most programs never need it

        request = Request(work, Future(), threading.Event())
        with self._lock:
            self.require_open()
            if counted and self._is_full():
                self._drop_cancelled()
                if self._is_full():
                    raise Busy(
                        f"{self._subject} has {self._width} requests running and {self._limit} waiting, which is all "
                        "that it takes. Try again when some have finished.",
                        limit=self._limit,
                    )
            if self._threads < min(self._width, len(self._running) + len(self._waiting) + 1):
                self._start_thread()
            self._waiting.append(request)
            self._lock.notify()
        return request

    def call(self, work: Callable[[], T], timeout: float | None) -> T:
        """Does work and gives its result. If a place is free, that is on this thread, which saves two hand-overs."""
        thread = threading.get_ident()
        if thread in self._running:  # a future's callback, which would otherwise wait for its own place
            return work()
        try:
            with self._lock:
                self.require_open()
                if not self._waiting and len(self._running) < self._width:
                    self._running[thread] = None
            return work() if thread in self._running else self._wait(self.submit(work), timeout)
        finally:
            if thread in self._running:
                del self._running[thread]  # before any call, at which Ctrl-C could strike
                self._wake()

    def close(self) -> None:
        """Refuses new requests, and waits for those that it has taken."""
        thread = threading.get_ident()
        with self._lock:
            self.is_closed = True
        while thread in self._running:  # called from a request, whose place may be the only one
            with self._lock:
                if not self._waiting:
                    break
                request = self._waiting.popleft()
            request.answer()
        with self._lock:
            self._lock.notify_all()  # so that idle threads end
            self._lock.wait_for(lambda: not self._waiting and self._running.keys() <= {thread})

    def abandon(self) -> None:
        """Refuses new requests, cancels those that wait, and tells those on the queue's own threads to stop."""
        with self._lock:
            self.is_closed = True
            self._lock.notify_all()
            requests = [*self._waiting, *filter(None, self._running.values())]
        for request in requests:
            request.abandon()

    def wait_for_threads(self, seconds: float) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not any(self._running.values()), seconds)

    def _is_full(self) -> bool:
        return len(self._waiting) + len(self._running) >= self._width + self._limit

    def _drop_cancelled(self) -> None:
        for _ in range(len(self._waiting)):
            request = self._waiting.popleft()
            if request.future.cancelled():
                request.answer()  # which only tells `concurrent.futures.wait`
            else:
                self._waiting.append(request)

    def _wait(self, request: Request, timeout: float | None) -> Any:
        """Waits for a result, and times out only while the request is queued. After that, its run does."""
        from concurrent.futures import wait

        future = request.future
        try:
            is_late = timeout is not None and not wait([future], min(timeout, threading.TIMEOUT_MAX)).done
            if timeout is not None and is_late and future.cancel():
                raise timed_out(timeout)
            return future.result()
        finally:
            request.abandon()  # it is still under way only after Ctrl-C

    def _wake(self) -> None:
        with self._lock:
            if self.is_closed:
                self._lock.notify_all()
            elif self._waiting:
                self._lock.notify()

    def _start_thread(self) -> None:
        try:
            with unpinned():
                threading.Thread(target=self._serve, name="gearline-queue", daemon=True).start()
            self._threads += 1
        except RuntimeError as error:
            if not self._threads:
                raise Busy(f"{self._subject} cannot start a thread for the request: {error}.") from None

    def _serve(self) -> None:
        thread = threading.get_ident()
        while request := self._next(thread):
            try:
                request.answer()
            except BaseException:  # a callback has called `sys.exit`, which must not leave the place taken
                continue
            finally:
                del request  # an idle thread keeps no model and no feeds alive

    def _next(self, thread: int) -> Request | None:
        with self._lock:
            self._running.pop(thread, None)
            if self.is_closed:
                self._lock.notify_all()
            while not self._waiting or len(self._running) >= self._width:
                is_over = (self.is_closed and not self._waiting) or not self._lock.wait(_IDLE_SECONDS)
                if is_over and not self._waiting:
                    self._threads -= 1
                    return None
            self._running[thread] = request = self._waiting.popleft()
            return request


_queues: weakref.WeakSet[RunQueue] = weakref.WeakSet()


def _stop_all() -> None:
    """Stops all requests at exit, since one may be inside LLVM or another library that is then torn down."""
    end = time.perf_counter() + _EXIT_SECONDS
    queues = [queue for queue in list(_queues) if queue._threads]
    for queue in queues:
        queue.abandon()
    for queue in queues:
        queue.wait_for_threads(end - time.perf_counter())


atexit.register(_stop_all)
