"""The ranks of an MPI job, and how they stop together.

MPI lets a rank wait for ever in a collective that another rank will never start. So before each one, all ranks say
what they are about to do, in a small exchange that has a time limit. A rank that has failed, has run out of data or is
exiting says that instead. The collective runs only if all have said the same; otherwise all raise.

All of this happens in order on one communication thread, and on a communicator of the group's own.
"""

from __future__ import annotations

import atexit
import hashlib
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from os import sched_getaffinity
from typing import Any, TypeVar

import numpy as np

from gearline.errors import Error, InvalidOption, Timeout
from gearline.graph.dtypes import Array
from gearline.train.checks import real

Result = TypeVar("Result")

DEFAULT_TIMEOUT = 1800.0  # seconds
_READY, _FAILED, _ENDED, _LEFT = range(4)
_SPIN, _LONGEST_NAP = 1e-4, 1e-3  # seconds
_ERRORS = {kind.code: kind for kind in Error.__subclasses__()}


class DataEnded(Error):
    """Another rank has no more batches."""


class _Stopped(Exception):
    """Carries another rank's error past the handlers for this rank's own."""


class _Link:
    """What the communication thread works with. It outlives its group, until the other ranks have heard of that."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self.comm, self._timeout = comm, timeout
        self.stopped: Exception | None = None  # since the last `together`; all ranks know of it
        self.broken: Error | None = None  # for good
        self.farewell: tuple[Any, Array, Array] | None = None

    def post(self, state: int, text: str = "") -> tuple[Any, Array, Array]:
        """The request, and its buffers, which must live as long."""
        digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest()
        own, votes = np.array([state, int.from_bytes(digest)], np.int64), np.empty((self.comm.size, 2), np.int64)
        return self.comm.Iallgather(own, votes), own, votes

    def agree(self, state: int, text: str, code: str = "") -> None:
        """Raises unless all ranks say the same."""
        if known := self.broken or self.stopped:
            raise type(known)(*known.args)
        request, _, votes = posted = self.post(state, text)
        if not _completes(request, self._timeout):
            _abandoned.append(posted)
            self.broken = Timeout(f"Some ranks have not answered for {self._timeout} s, while this one {text}.")
            raise self.broken
        if left := np.flatnonzero(votes[:, 0] == _LEFT).tolist():
            self.broken = Error(f"Rank {left[0]} has exited or closed its trainer, while this one {text}.")
            raise self.broken
        if (votes != votes[0]).any():
            self.stopped = _discord(votes[:, 0].tolist(), self.comm.allgather((text, code)))
            raise self.stopped

    def leave(self) -> None:
        if not (self.broken or self.farewell):
            self.farewell = self.post(_LEFT)
            self.broken = Error("The trainer is closed.")


def _discord(states: list[int], said: list[tuple[str, str]]) -> Exception:
    if _FAILED in states:
        text, code = said[rank := states.index(_FAILED)]
        return _Stopped(_ERRORS.get(code, Error)(f"Rank {rank} {text}"))
    if _ENDED in states:
        return DataEnded(f"Rank {states.index(_ENDED)} has run out of batches.")
    rank = next(rank for rank, each in enumerate(said) if each != said[0])
    return Error(f"The ranks must do the same things, but rank 0 {said[0][0]}, and rank {rank} {said[rank][0]}.")


def _completes(request: Any, timeout: float) -> bool:
    """Polls, since MPI's own waiting has no time limit, and takes a whole CPU from the threads that compute."""
    start = time.monotonic()
    while not request.Test():
        if (waited := time.monotonic() - start) > timeout:
            return False
        if waited > _SPIN:
            time.sleep(min(waited / 8, _LONGEST_NAP))
    return True


_links: list[_Link] = []
_abandoned: list[object] = []


@atexit.register
def _leave_all() -> None:
    """Runs before mpi4py finalises, which waits for all ranks."""
    if not _links:
        return
    from mpi4py import MPI

    if MPI.Is_finalized():
        return
    if _abandoned:  # a rank that does not answer will not finalise either
        MPI.COMM_WORLD.Abort(1)
    for link in _links:
        link.leave()
    for link in _links:
        if link.farewell:
            _completes(link.farewell[0], float("inf"))


class Group:
    """All ranks of `comm` must make it at the same point."""

    def __init__(self, comm: Any, timeout: float) -> None:
        timeout = real("timeout", timeout, positive=True)
        if not type(comm).__module__.startswith("mpi4py") or not hasattr(comm, "Iallgather"):
            raise InvalidOption(f"comm must be a communicator of mpi4py, such as MPI.COMM_WORLD, not {comm!r}.")
        from mpi4py import MPI

        if not comm or comm.Is_inter():
            raise InvalidOption("comm must be a communicator within one group of ranks, and must not have been freed.")
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise InvalidOption('Collectives have a thread of their own. Leave mpi4py.rc.thread_level at "multiple".')
        self.rank, self.size = int(comm.rank), int(comm.size)
        own, request = comm.Idup()
        if not _completes(request, timeout):
            _abandoned.append(request)
            raise Timeout(f"Some ranks have not joined the others for {timeout} s.")
        self._link = link = _Link(own, timeout)
        _links.append(link)
        self._thread = thread = ThreadPoolExecutor(1, "gearline-collectives")
        self.close = weakref.finalize(self, _leave_soon, thread, link)
        self.close.atexit = False

    def start(self, text: str, collective: Callable[[Any], Result]) -> Future[Result]:
        """Queues a collective, which is given the communicator. `text` says what "this rank" does, and must agree."""
        link = self._link

        def run() -> Result:
            link.agree(_READY, text)
            return collective(link.comm)

        return self._thread.submit(run)

    def start_sum(self, text: str, x: Array, total: Array) -> Future[Array]:
        def run(comm: Any) -> Array:
            comm.Allreduce(x, total)
            return total

        return self.start(f"sums {x.size} {x.dtype} {text}", run)

    def sharers(self) -> int:
        """How many ranks, this one included, may use the same CPUs."""
        own = socket.gethostname(), sched_getaffinity(0)
        return self.start("starts", lambda comm: int(comm.allgather(own).count(own))).result()

    def meet(self, text: str) -> None:
        self.start(text, lambda comm: None).result()

    def end_of_data(self) -> None:
        with suppress(DataEnded):
            self._thread.submit(self._link.agree, _ENDED, "has run out of batches").result()

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises, the other ranks raise at their next collective. The group can be used again."""
        try:
            yield
        except _Stopped as stopped:
            raise stopped.args[0] from None
        except BaseException as error:
            text, code = f"failed with {type(error).__name__}: {error}", error.code if isinstance(error, Error) else ""
            self._thread.submit(self._link.agree, _FAILED, text, code).exception()
            raise
        finally:
            if self._link.stopped:  # behind the collectives that are still queued, which must not start
                self._thread.submit(setattr, self._link, "stopped", None).result()


def _leave_soon(thread: ThreadPoolExecutor, link: _Link) -> None:
    with suppress(RuntimeError):  # the interpreter is exiting, and will leave in a moment
        thread.submit(link.leave)
