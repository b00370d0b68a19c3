"""Memory for weights and arenas, straight from the operating system and on huge pages where that pays."""

from __future__ import annotations

import ctypes
import mmap
import os
from contextlib import suppress

import numpy as np

from gearline.errors import OutOfMemory
from gearline.system import budget

HUGE_PAGE = 2 << 20

_MAP_FIXED = 0x10


def allocate(size: int) -> memoryview:
    """Zeroed, private, page-aligned memory, which is freed with the last view of it."""
    return budget.granted(size, lambda: _reserve(size, mmap.PROT_READ | mmap.PROT_WRITE))


def map_read_only(descriptor: int, size: int) -> memoryview:
    """The first `size` bytes of a file, placed so that a huge page of the file is a huge page of memory."""
    if size < HUGE_PAGE:
        return memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ))
    # Python's mmap cannot choose an address. So the file is laid over a reservation, whose end unmaps them both.
    view = _reserve(size, mmap.PROT_READ)
    place = ctypes.CDLL(None, use_errno=True).mmap
    place.restype = ctypes.c_void_p
    place.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    address = buffer_address(view)
    if place(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _advise_huge_pages(view)
    return view


def buffer_address(buffer: memoryview | bytes) -> int:
    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])


def _reserve(size: int, protection: int) -> memoryview:
    alignment = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
    try:
        view = memoryview(mmap.mmap(-1, max(size, 1) + alignment - mmap.PAGESIZE, mmap.MAP_PRIVATE, protection))
    except (OSError, OverflowError) as error:
        raise OutOfMemory(f"The system refused {size:,} bytes of memory: {error}.") from None
    if alignment == mmap.PAGESIZE:
        return view[:size]
    _advise_huge_pages(view)
    start = -buffer_address(view) % alignment
    return view[start : start + size]


def _advise_huge_pages(view: memoryview) -> None:
    if isinstance(view.obj, mmap.mmap):
        with suppress(OSError):  # a kernel without transparent huge pages
            view.obj.madvise(mmap.MADV_HUGEPAGE)
