"""What processes need to work on the same memory: a lock on a folder, and writable mappings of its files."""

from __future__ import annotations

import fcntl
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gearline.errors import Timeout
from gearline.system.fork import after_fork

_NAP = 2e-4  # seconds between attempts, since `flock` has no time limit

_descriptors: dict[object, int] = {}  # of the folders that this process has locked, or waits for


@contextmanager
def locked(folder: Path, timeout: float | None) -> Iterator[None]:
    """Keeps other processes and threads out of such a block. The lock ends with its process, however that ends."""
    key, started = object(), time.monotonic()
    try:
        descriptor = _descriptors[key] = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        while not _lock(descriptor, wait=timeout is None):
            if time.monotonic() - started >= (timeout or 0):
                raise Timeout
            time.sleep(_NAP)
        yield
    finally:
        if (own := _descriptors.pop(key, None)) is not None:
            fcntl.flock(own, fcntl.LOCK_UN)  # closing is not enough while a child has a copy
            os.close(own)


def map_writable(path: Path, size: int) -> memoryview:
    """The first `size` bytes of a file. Other processes see what is written there. It outlasts the file's name."""
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), size))


def _lock(descriptor: int, *, wait: bool) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def _leave_to_parent() -> None:
    """A forked child's copy of a descriptor would keep the lock after the parent's death."""
    while _descriptors:
        os.close(_descriptors.popitem()[1])


after_fork(_leave_to_parent)
