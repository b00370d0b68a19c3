"""The ranks of an MPI job, and how they stop together.

MPI lets a rank wait for ever in a collective that another rank will never start. So before each one, all ranks say
what they are about to do, in a small exchange that has a time limit. A rank that has failed, has run out of data or is
exiting says that instead. The collective runs only if all have said the same; otherwise all raise.

All of this happens in order on one communication thread, and on a communicator of the group's own.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import math
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from gearline.errors import BY_CODE, Error, InvalidOption, Timeout
from gearline.graph.dtypes import Array
from gearline.system.cpus import allowed_cpus, cpu_quota, quota_group, useful_cores
from gearline.validation import checked_real

Result = TypeVar("Result")

DEFAULT_TIMEOUT = 1800.0  # seconds
_READY, _FAILED, _ENDED, _LEFT = range(4)
_SPIN, _LONGEST_NAP = 1e-4, 1e-3  # seconds


class DataEnded(Error):
    """Another rank has no more batches."""


class _Stopped(Exception):
    """Carries another rank's error past the handlers for this rank's own."""


class _Link:
    """A group's communicator and its failures. It outlives the group until the other ranks know that it left."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self.comm, self._timeout = comm, timeout
        self.stopped: Exception | None = None  # since the last `together`; all ranks know of it
        self.broken: Error | None = None  # for good
        self.farewell: tuple[Any, Array, Array] | None = None
        self.lock = threading.RLock()  # held for each use of `comm`, since MPI may be finalised on another thread
        self._has_left = False

    def post(self, state: int, text: str = "") -> tuple[Any, Array, Array]:
        """Starts to exchange this rank's state. Gives the request, and its buffers, which must live as long."""
        digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest()
        own, votes = np.array([state, int.from_bytes(digest)], np.int64), np.empty((self.comm.size, 2), np.int64)
        return self.comm.Iallgather(own, votes), own, votes

    def agree(self, state: int, text: str, code: str = "") -> None:
        """Raises unless all ranks say the same."""
        with self.lock:
            self._agree(state, text, code)

    def drain(self, text: str, code: str) -> None:
        """Says that this rank has failed, until all have. It thus answers the collectives that only others started."""
        with self.lock:
            self.stopped = None
            while not self.broken and not self._vote(_FAILED, text, code)[0]:
                pass

    def _agree(self, state: int, text: str, code: str) -> None:
        if known := self.broken or self.stopped:
            raise type(known)(*known.args)
        if discord := self._vote(state, text, code)[1]:
            self.stopped = discord
            raise discord

    def _vote(self, state: int, text: str, code: str) -> tuple[bool, Exception | None]:
        """Whether all ranks are in this state, and the error if they have said different things."""
        request, _, votes = posted = self.post(state, text)
        if not _completes(request, self._timeout):
            _abandoned.append(posted)
            self.broken = Timeout(f"Some ranks have not answered for {self._timeout} s, while this one {text}.")
            raise self.broken
        if left := np.flatnonzero(votes[:, 0] == _LEFT).tolist():
            self.broken = Error(f"Rank {left[0]} has exited or closed its trainer, while this one {text}.")
            raise self.broken
        states = votes[:, 0].tolist()
        discord = _discord(states, self.comm.allgather((text, code))) if (votes != votes[0]).any() else None
        return set(states) == {state}, discord

    def leave(self, reason: str = "The trainer is closed.") -> None:
        with self.lock:
            if not self.broken:
                self.farewell, self.broken = self.post(_LEFT), Error(reason)
            self._has_left = True
            self.free(0)

    def free(self, patience: float) -> None:
        """Frees the communicator, of which MPI has only a few thousand, if all ranks have heard that this one left."""
        if not self._has_left or isinstance(self.broken, Timeout):  # after a timeout an exchange stays open
            return
        with self.lock:
            if self in _links and (self.farewell is None or _completes(self.farewell[0], patience)):
                self.comm.Free()
                _links.remove(self)


def _discord(states: list[int], said: list[tuple[str, str]]) -> Exception:
    if _FAILED in states:
        text, code = said[rank := states.index(_FAILED)]
        return _Stopped(BY_CODE.get(code, Error)(f"Rank {rank} {text}"))
    if _ENDED in states:
        return DataEnded(f"Rank {states.index(_ENDED)} has run out of batches.")
    rank = next(rank for rank, each in enumerate(said) if each != said[0])
    return Error(f"The ranks must do the same things, but rank 0 {said[0][0]}, and rank {rank} {said[rank][0]}.")


def _completes(request: Any, timeout: float) -> bool:
    """Waits for a request by polling, since MPI's own wait has no time limit and takes a whole CPU."""
    start = time.perf_counter()
    while not request.Test():
        if (waited := time.perf_counter() - start) > timeout:
            return False
        if waited > _SPIN:
            time.sleep(min(waited / 8, _LONGEST_NAP))
    return True


_links: list[_Link] = []  # those whose communicators have not been freed
_abandoned: list[object] = []


@functools.cache
def _leave_before_finalize() -> None:
    """Has all groups leave before MPI ends, through an attribute of COMM_SELF, which `MPI.Finalize` deletes first.

    If the program does not call it, mpi4py does, but only when Python has ended. So the exit has a handler too.
    """
    from mpi4py import MPI

    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _leave_all()), True)
    atexit.register(_leave_all)


def _leave_all() -> None:
    from mpi4py import MPI

    if MPI.Is_finalized():
        return
    if _abandoned:  # a rank that does not answer will not finalise either
        MPI.COMM_WORLD.Abort(1)
    for link in _links.copy():
        link.leave("MPI has been finalised.")
    for link in _links.copy():
        link.free(math.inf)


class Group:
    """Runs collectives on a thread of its own. All ranks of `comm` must make it at the same point."""

    def __init__(self, comm: Any, timeout: float) -> None:
        timeout = checked_real("timeout", timeout, positive=True)
        if not type(comm).__module__.startswith("mpi4py") or not hasattr(comm, "Iallgather"):
            raise InvalidOption(f"comm must be a communicator of mpi4py, such as MPI.COMM_WORLD, not {comm!r}.")
        from mpi4py import MPI

        if MPI.Is_finalized() or not MPI.Is_initialized():
            raise InvalidOption("comm can be used only after MPI has been initialised, and before MPI.Finalize().")
        if not comm or comm.Is_inter():
            raise InvalidOption("comm must be a communicator within one group of ranks, and must not have been freed.")
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise InvalidOption('Collectives have a thread of their own. Leave mpi4py.rc.thread_level at "multiple".')
        self.rank, self.size = int(comm.rank), int(comm.size)
        _leave_before_finalize()
        own, request = comm.Idup()
        if not _completes(request, timeout):
            _abandoned.append(request)
            raise Timeout(f"Some ranks have not joined the others for {timeout} s.")
        for earlier in _links.copy():
            earlier.free(0)
        self._link = link = _Link(own, timeout)
        _links.append(link)
        self._thread = thread = ThreadPoolExecutor(1, "gearline-collectives")
        self.close = weakref.finalize(self, _leave_soon, thread, link)
        self.close.atexit = False

    def start(self, text: str, collective: Callable[[Any], Result]) -> Future[Result]:
        """Queues a collective, which is given the communicator. `text` says what "this rank" does, and must agree."""
        link = self._link

        def run() -> Result:
            with link.lock:
                link.agree(_READY, text)
                return collective(link.comm)

        return self._thread.submit(run)

    def start_sum(self, text: str, x: Array, total: Array) -> Future[Array]:
        def run(comm: Any) -> Array:
            comm.Allreduce(x, total)
            return total

        return self.start(f"sums {x.size} {x.dtype} {text}", run)

    def cpus(self) -> int:
        """This rank's share of its cores and of its control group's quota, which other ranks may have too."""
        host, allowed = socket.gethostname(), allowed_cpus()
        own = (host, allowed), (host, quota_group())
        places, groups = zip(*self.start("starts", lambda comm: comm.allgather(own)).result(), strict=True)
        share = useful_cores(frozenset(allowed)) // places.count(own[0])
        if quota := cpu_quota():
            share = min(share, math.ceil(quota) // groups.count(own[1]))
        return max(share, 1)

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
            self._thread.submit(self._link.agree, _FAILED, *_failure(error)).exception()
            raise
        finally:
            if self._link.stopped:  # behind the collectives that are still queued, which must not start
                self._thread.submit(setattr, self._link, "stopped", None).result()


@contextmanager
def all_together(groups: Sequence[Group]) -> Iterator[None]:
    """As `Group.together`, for groups of the same ranks that work side by side.

    When one of them fails, each rank may have started other collectives in the rest. So all are brought in step again.
    """
    try:
        try:
            yield
        except _Stopped as stopped:
            raise stopped.args[0] from None
    except BaseException as error:
        if silence := next((x._link.broken for x in groups if isinstance(x._link.broken, Timeout)), None):
            for group in groups:  # or each would wait as long again
                group._link.broken = silence
        wait([group._thread.submit(group._link.drain, *_failure(error)) for group in groups])
        raise


def _failure(error: BaseException) -> tuple[str, str]:
    return f"failed with {type(error).__name__}: {error}", error.code if isinstance(error, Error) else ""


def _leave_soon(thread: ThreadPoolExecutor, link: _Link) -> None:
    with suppress(RuntimeError):  # the interpreter is exiting, and will leave in a moment
        thread.submit(link.leave)
