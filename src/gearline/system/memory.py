"""Memory for weights and arenas, straight from the operating system and on huge pages where that pays."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress

import numpy as np

from gearline.errors import OutOfMemory
from gearline.system import budget, native, proc

HUGE_PAGE = 2 << 20

_MAP_FIXED = 0x10
_mmap = native.libc["mmap"]
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64


def allocate(size: int) -> memoryview:
    """Zeroed, private, page-aligned memory, which is freed with the last view of it."""
    return budget.granted(size, lambda: _reserve(size, mmap.PROT_READ | mmap.PROT_WRITE))


def map_read_only(descriptor: int, size: int) -> memoryview:
    """The first `size` bytes of a file, placed so that a huge page of the file is a huge page of memory."""
    if size < HUGE_PAGE:
        return memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ))
    # Python's mmap cannot choose an address. So the file is laid over a reservation, whose end unmaps them both.
    budget.make_addresses(size)
    view = _reserve(size, mmap.PROT_READ)
    address = buffer_address(view)
    native.check(_mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address)
    _advise_huge_pages(view)
    return view


def shared_mapping(buffer: memoryview) -> range | None:
    """The addresses of the shared mapping that holds a buffer, whose pages come back from its file when read again."""
    start = buffer_address(buffer)
    found = (span for span, shared, _ in proc.mappings() if shared and span.start <= start <= span.stop - buffer.nbytes)
    return next(found, None)


def buffer_address(buffer: memoryview | bytes) -> int:
    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])


def _reserve(size: int, protection: int) -> memoryview:
    alignment = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
    try:
        view = memoryview(mmap.mmap(-1, max(size, 1) + alignment - mmap.PAGESIZE, mmap.MAP_PRIVATE, protection))
    except (OSError, OverflowError) as error:
        raise OutOfMemory(f"The system refused {size:,} bytes of memory: {error}.", needed=size) from None
    if alignment == mmap.PAGESIZE:
        return view[:size]
    _advise_huge_pages(view)
    start = -buffer_address(view) % alignment
    return view[start : start + size]


def _advise_huge_pages(view: memoryview) -> None:
    if isinstance(view.obj, mmap.mmap):
        with suppress(OSError):  # a kernel without transparent huge pages
            view.obj.madvise(mmap.MADV_HUGEPAGE)
