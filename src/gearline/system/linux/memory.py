"""Linux's mappings of memory and files, on huge pages where that pays, and how much memory it has left."""

from __future__ import annotations

import ctypes
import mmap
import os
import resource
from contextlib import suppress

import numpy as np

from gearline.errors import OutOfMemory
from gearline.system.buffers import HUGE_PAGE, buffer_address
from gearline.system.linux import cgroup, native, proc

_MAP_FIXED = 0x10
_mmap = native.libc["mmap"]
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64


def allocate(size: int) -> memoryview:
    return _reserve(size, mmap.PROT_READ | mmap.PROT_WRITE)


def map_read_only(descriptor: int, size: int) -> memoryview:
    """Places the file so that a huge page of it is a huge page of memory."""
    if size < HUGE_PAGE:
        return memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ))
    # Python's mmap cannot choose an address. So the file is laid over a reservation, whose end unmaps them both.
    view = _reserve(size, mmap.PROT_READ)
    address = buffer_address(view)
    native.check(_mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address)
    _advise_huge_pages(view)
    return view


def map_source(descriptor: int) -> memoryview | None:
    """The mapping is private, since some file systems refuse to share."""
    return memoryview(mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ))


def drop_pages(source: memoryview) -> None:
    if isinstance(source.obj, mmap.mmap):
        source.obj.madvise(mmap.MADV_DONTNEED)


def trim_heap() -> None:
    if hasattr(native.libc, "malloc_trim"):  # only glibc keeps such pages
        native.libc.malloc_trim(ctypes.c_size_t(0))


def shared_mapping(start: int, size: int) -> range | None:
    found = (span for span, shared, _ in proc.mappings() if shared and span.start <= start <= span.stop - size)
    return next(found, None)


def untouched(address: int, size: int) -> int:
    """The bytes of a block that `free` does not count as used yet: Linux counts pages only once they are touched."""
    start = address % mmap.PAGESIZE
    pages = np.ones(-(-(start + size) // mmap.PAGESIZE), np.uint8)
    native.libc.mincore(ctypes.c_void_p(address - start), ctypes.c_size_t(start + size), pages.ctypes)
    return (pages.size - int(np.count_nonzero(pages & 1))) * mmap.PAGESIZE


def free(*, swap: bool) -> int:
    fields = _sizes("/proc/meminfo", "MemAvailable", *["SwapFree"] * swap)
    machine = sum(fields.values()) or os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    group = cgroup.memory_left(fields.get("SwapFree", 0))
    return machine if group is None else min(machine, group)


def addresses_left() -> int | None:
    """What `ulimit -v` and `-d` leave, or None if neither is set."""
    limits = {
        name: limit
        for name, kind in (("VmSize", resource.RLIMIT_AS), ("VmData", resource.RLIMIT_DATA))
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    }
    if not limits:
        return None
    used = _sizes("/proc/self/status", *limits)
    return min(limit - used.get(name, 0) for name, limit in limits.items())


def _sizes(path: str, *names: str) -> dict[str, int]:
    """Reads sizes in bytes from lines such as "VmSize: 1024 kB"."""
    with suppress(OSError):
        return {name: int(text.split()[0]) << 10 for name, text in proc.fields(path).items() if name in names}
    return {}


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
