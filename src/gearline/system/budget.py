"""Tracks how much memory the process can still have, so that too little raises `OutOfMemory` and does not kill it.

Linux grants memory that the machine or a control group cannot back, and kills the process once that is touched. Under
`ulimit -v` or `-d` it does refuse, but LLVM, OpenBLAS and the C library then abort. So Gearline asks before each large
request, and leaves a reserve for the small ones. Where a request would not fit, idle graphs of sessions give way.
"""

from __future__ import annotations

import errno
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import numpy as np

from gearline.errors import OutOfMemory
from gearline.system.fork import after_fork

if sys.platform == "win32":
    from gearline.system.windows import memory as _host
else:
    from gearline.system.linux import memory as _host

Block = TypeVar("Block", memoryview, np.ndarray[Any, Any])

LEAST_COUNTED = 1 << 20  # smaller requests come out of the reserve
_RESERVE = 8 << 20
_ADDRESS_RESERVE = 48 << 20  # OpenBLAS maps 32 MB at its first product
_THREAD_ADDRESSES = 192 << 20  # a stack, the 128 MB that glibc maps to place a thread's heap, and room to work

# Asking what is free takes a fraction of a millisecond, which is nothing beside touching this many bytes.
_ALWAYS_ASKED = 32 << 20
# For less, the last answer is used while the memory cannot have been filled at this rate, in bytes a second.
_FASTEST_FILL, _LONGEST_TRUST = 16e9, 0.1


class Evictable(Protocol):
    """Memory that can be given up while it is not in use. `unload_if_idle` must not wait for another thread."""

    last_used: float

    @property
    def idle_bytes(self) -> int: ...
    def unload_if_idle(self) -> None: ...


class _Ledger:
    """The memory that was free at the last look, less what has been granted since."""

    def __init__(self) -> None:
        # Blocks that have been granted, by address and size. Linux counts their pages only once they are touched.
        self.blocks: dict[tuple[int, int], weakref.ref[Any]] = {}
        self.evictable: weakref.WeakSet[Evictable] = weakref.WeakSet()
        self.restart()

    def restart(self) -> None:
        """Forgets the last answer and makes a new lock, which in a forked child another thread may have held."""
        self.lock = threading.RLock()
        self.left, self.asked_at = 0, 0.0

    def take(self, size: int, ask: bool) -> None:
        with self.lock:
            age = time.perf_counter() - self.asked_at
            if ask or age > _LONGEST_TRUST or size + age * _FASTEST_FILL > self.left:
                self.make_room(size)
                self.left, self.asked_at = self._room(swap=True), time.perf_counter()
            if size > self.left:
                raise _shortage(size, self.left, "Use smaller inputs, or give the process more memory.")
            self.left -= size

    def make_room(self, size: int) -> None:
        self.evict(lambda: size - self._room(swap=False), lambda: size - self._room(swap=True))

    def evict(self, wanted: Callable[[], int], needed: Callable[[], int]) -> None:
        """Unloads what is idle, least recently used first, while more bytes are `wanted`.

        It stops if more are `needed` than all of that holds, so that a hopeless request costs others nothing.
        """
        with self.lock:
            idle = sorted((x for x in self.evictable if x.idle_bytes), key=lambda x: x.last_used, reverse=True)
            while idle and wanted() > 0 and needed() <= sum(x.idle_bytes for x in idle):
                idle.pop().unload_if_idle()

    def _room(self, *, swap: bool) -> int:
        return _host.free(swap=swap) - self._untouched() - _RESERVE

    def _untouched(self) -> int:
        total = 0
        for (address, size), owner in self.blocks.copy().items():
            if owner() is not None and (missing := _host.untouched(address, size)):
                total += missing
            else:
                self.blocks.pop((address, size), None)
        return total


_ledger = _Ledger()
after_fork(_ledger.restart)


def offer(holder: Evictable) -> None:
    """Lets later requests unload `holder` while it is idle, if free memory would not hold them."""
    with _ledger.lock:
        _ledger.evictable.add(holder)


def make_room(size: int) -> None:
    """Unloads what is idle until `size` bytes are free. It is for a file's pages, which are never refused."""
    if size >= LEAST_COUNTED:
        _ledger.make_room(size)


def available() -> int:
    """The bytes that the process could still fill, without swap."""
    free, addresses = _host.free(swap=False), _addresses_left()
    return free if addresses is None else min(free, addresses)


def require(size: int) -> None:
    """Refuses a size that the process is about to fill, and cannot."""
    if size < 0:
        raise OutOfMemory("The memory needed is more than a 64-bit number can count. Use smaller inputs.")
    if size >= LEAST_COUNTED:
        require_addresses(size)
        _ledger.take(size, ask=size >= _ALWAYS_ASKED)


def expect(size: int) -> None:
    """Like `require`, for a bound on what some work may need. It is cheap enough to call often."""
    if size >= LEAST_COUNTED:
        require_addresses(size)
        _ledger.take(size, ask=False)


def granted(size: int, allocate: Callable[[], Block]) -> Block:
    """Calls `allocate` if there is room for `size`. Until the block is filled or freed, that room counts as used."""
    if 0 <= size < LEAST_COUNTED:
        return allocate()
    with _ledger.lock:
        require(size)
        block = allocate()
        owner: Any = block.obj if isinstance(block, memoryview) else block
        _ledger.blocks[np.asarray(block).ctypes.data, size] = weakref.ref(owner)
        return block


def make_addresses(size: int) -> int:
    """Unloads what is idle until the process's limits leave room to map `size` bytes. Gives how many it still lacks."""

    def missing() -> int:
        return 0 if (left := _addresses_left()) is None else size - left

    if missing() <= 0:
        return 0
    _ledger.evict(missing, missing)
    return missing()


def require_addresses(size: int) -> None:
    """Refuses a size that the process's limits leave no room to map."""
    if (short := make_addresses(size)) > 0:
        raise _shortage(size, size - short, "Raise the process's limit, which `ulimit -v` or `ulimit -d` has set.")


def affordable_threads(wanted: int) -> int:
    """How many of so many new threads, which allocate memory, the process's limits leave room for."""
    left = _addresses_left()
    return wanted if left is None else min(wanted, max(left, 0) // _THREAD_ADDRESSES)


@contextmanager
def reported(work: str) -> Iterator[None]:
    """Turns the ways in which Python says that memory was refused into `OutOfMemory`."""
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise OutOfMemory(f"{work} needs more memory than there is. {error}".rstrip()) from None


def _shortage(size: int, left: int, advice: str) -> OutOfMemory:
    return OutOfMemory(
        f"{size:,} bytes of memory are needed, but only {max(left, 0):,} are available. {advice}",
        needed=size,
        available=max(left, 0),
    )


def _addresses_left() -> int | None:
    return None if (left := _host.addresses_left()) is None else left - _ADDRESS_RESERVE
