"""What processes need to work on the same memory: a lock on a folder, and writable mappings of its files."""

from __future__ import annotations

import mmap
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gearline.errors import Timeout

if sys.platform == "win32":
    from gearline.system.windows import files as _host
else:
    from gearline.system.linux import files as _host

_NAP = 2e-4  # seconds between attempts, since the system's locks have no time limit


@contextmanager
def locked(folder: Path, timeout: float | None) -> Iterator[None]:
    """Keeps other processes and threads out of such a block. The lock ends with its process, however that ends."""
    started = time.perf_counter()
    with _host.folder_lock(folder) as descriptor:
        while not _host.lock(descriptor, wait=timeout is None):
            if timeout is not None and time.perf_counter() - started >= timeout:
                raise Timeout
            time.sleep(_NAP)
        yield


def map_writable(path: Path, size: int) -> memoryview:
    """The first `size` bytes of a file. Other processes see what is written there. It outlasts the file's name."""
    with _host.open_shared(path, write=True) as file:
        return memoryview(mmap.mmap(file.fileno(), size))
