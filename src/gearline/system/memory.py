"""Memory for weights and arenas, and mappings of files, straight from the operating system."""

from __future__ import annotations

import sys

from gearline.system import budget
from gearline.system.buffers import HUGE_PAGE as HUGE_PAGE
from gearline.system.buffers import buffer_address as buffer_address

if sys.platform == "win32":
    from gearline.system.windows import memory as _host
else:
    from gearline.system.linux import memory as _host


def allocate(size: int) -> memoryview:
    """Zeroed, private, page-aligned memory, which is freed with the last view of it."""
    return budget.granted(size, lambda: _host.allocate(size))


def map_read_only(descriptor: int, size: int) -> memoryview:
    """The first `size` bytes of a file, in a mapping that processes share."""
    if size >= HUGE_PAGE:
        budget.make_addresses(size)
    return _host.map_read_only(descriptor, size)


def map_source(descriptor: int) -> memoryview | None:
    """All of a user's file, read-only. None where a mapping would keep the user from changing or deleting the file."""
    return _host.map_source(descriptor)


def drop_pages(source: memoryview) -> None:
    """Lets go of the pages that have been read of a file that `mmap` has mapped. Other buffers are left alone."""
    _host.drop_pages(source)


def trim_heap() -> None:
    """Gives the free pages of the C library's heap back to the system."""
    _host.trim_heap()


def shared_mapping(buffer: memoryview) -> range | None:
    """The addresses of the shared mapping that holds a buffer, whose pages come back from its file when read again."""
    return _host.shared_mapping(buffer_address(buffer), buffer.nbytes)
