"""The process's one pool of native threads, which helps with the runs of all models.

The threads never enter Python and are never joined. They sleep when idle, and end with the process.
"""

from __future__ import annotations

import ctypes
import threading

from gearline.program import abi
from gearline.program.abi import WORD, Pool, WorkerState
from gearline.runtime.image import LoadedImage
from gearline.system import memory, native
from gearline.system.cpus import unpinned
from gearline.system.fork import after_fork

_MOST_WORKERS = 4096  # only the pages of those in use are ever touched


def keep_for_ever(value: object) -> None:
    """Spares an object even from the interpreter's shutdown, during which workers may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class ThreadPool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._words = memory.allocate((Pool.WORKERS + _MOST_WORKERS * WorkerState.WORDS) * WORD).cast("q")
        self._image: LoadedImage | None = None
        self.address = memory.buffer_address(self._words)
        self.invite = 0
        self.size = 0
        self._limit: int | None = None

    def limit(self, count: int | None) -> None:
        """Lets only so many workers help, or all for None. The others leave their slots after the task in hand."""
        if count != self._limit:
            with self._lock:
                self._limit = count
                self._apply_limit()

    def grow(self, size: int, image: LoadedImage) -> None:
        """Starts threads until there are `size`, or the system refuses: a run needs none of them to finish."""
        with self._lock:
            if self._image is None:
                self._image, self.invite = image, image.function(abi.INVITE)
            if self.size < size:
                with unpinned():
                    while self.size < min(size, _MOST_WORKERS) and self._start_thread(self._image.function(abi.WORKER)):
                        self.size += 1
                self._apply_limit()  # last, since `invite` may be reading the workers' states right now

    def restart_after_fork(self) -> None:
        """Empties the pool, since a forked child has none of its parent's threads."""
        self._lock, self._limit = threading.RLock(), None
        self._words[Pool.SIZE] = self.size = 0

    def _apply_limit(self) -> None:
        self._words[Pool.SIZE] = count = self.size if self._limit is None else min(self.size, self._limit)
        for number in range(self.size):
            self._words[Pool.WORKERS + number * WorkerState.WORDS + WorkerState.RESTING] = number >= count

    def _start_thread(self, loop: int) -> bool:
        state = self.address + (Pool.WORKERS + self.size * WorkerState.WORDS) * WORD
        ctypes.memset(state, 0, WorkerState.WORDS * WORD)  # it may have been in use before a fork
        native.init_semaphore(state + WorkerState.SEMAPHORE * WORD)
        return native.start_thread(loop, state)


pool = ThreadPool()
keep_for_ever(pool)
after_fork(pool.restart_after_fork)
