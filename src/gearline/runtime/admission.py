"""Admission control: limits how many runs, of all the process's models, use the CPUs at once.

Many more runs than CPUs finish no sooner for starting together: they push each other out of the caches, and each needs
an arena. So a run sleeps until it is admitted, in order of arrival, and the thread pool helps only on the CPUs left
over.

Admission is not a lock. A run stops counting after `LEASE` seconds, and each waits only for a limited time, so a run
that blocks or never ends holds nobody up for long.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gearline.runtime.thread_pool import pool
from gearline.system.cpus import usable_cpus
from gearline.system.fork import after_fork

LEASE = 0.1  # seconds after which a run keeps nobody waiting, and the system's scheduler shares out the CPUs

# A waiter is woken while all CPUs are still busy, so the system often puts it behind the wrong run and leaves a CPU
# idle. One run more than there are CPUs is ready to fill that gap.
_SPARE = 1


class _Waiter(NamedTuple):
    thread: int
    wakeup: threading.Lock  # held until the run is admitted


class Admission:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Forgets all runs. A forked child has none of its parent's."""
        self._lock = threading.RLock()  # a signal handler may run a model
        self._running: dict[int, float] = {}  # since when, by thread
        self._waiting: deque[_Waiter] = deque()
        self._crowded = False  # while it is not, a run comes and goes without the lock
        self._cpus = 0

    def is_admitted(self, thread: int) -> bool:
        """Whether the thread has a run already. One that a host call starts inside it needs no admission."""
        return thread in self._running

    def enter(self, thread: int, patience: float) -> None:
        """Waits for a free CPU, for at most `patience` seconds. Call `leave` afterwards, even if this raises."""
        now = time.perf_counter()
        if not self._running and not self._crowded:
            self._running[thread] = now
            return
        give_up, waiter = now + patience, _Waiter(thread, threading.Lock())
        waiter.wakeup.acquire()
        try:
            self._waiting.append(waiter)
            while True:
                wake = min(self._admit(), give_up)
                if waiter.wakeup.acquire(timeout=max(wake - time.perf_counter(), 0)):
                    return
                if time.perf_counter() >= give_up:
                    break
        finally:
            with self._lock:
                if waiter in self._waiting:
                    self._waiting.remove(waiter)
        self._running[thread] = time.perf_counter()
        self._admit()

    def leave(self, thread: int) -> None:
        self._running.pop(thread, None)
        if self._crowded:
            self._admit()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Lets another run have this thread's CPU for the block, in which the thread waits for something else."""
        thread = threading.get_ident()
        was_admitted = self.is_admitted(thread)
        self.leave(thread)
        yield
        if was_admitted:
            self.enter(thread, 0)

    def _admit(self) -> float:
        """Gives free CPUs to waiting runs and the rest to the thread pool. Returns when the next lease runs out."""
        with self._lock:
            self._crowded = True  # before counting, so that a run that leaves uncounted comes here too
            if not self._cpus:
                self._cpus = usable_cpus()
            now = time.perf_counter()
            leases = [start + LEASE for start in self._running.copy().values() if start + LEASE > now]
            while self._waiting and len(leases) < self._cpus + _SPARE:
                waiter = self._waiting.popleft()
                self._running[waiter.thread] = now
                leases.append(now + LEASE)
                waiter.wakeup.release()
            runs = len(self._running)
            self._crowded = runs > 1 or bool(self._waiting)
            pool.limit(max(self._cpus - runs, 0) if self._crowded else None)
            return min(leases, default=now + LEASE)


admission = Admission()
after_fork(admission.restart)
