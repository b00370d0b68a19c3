"""Windows' mappings of memory and files, and how much memory it has left."""

from __future__ import annotations

import ctypes
import mmap
import struct

import numpy as np

from gearline.errors import OutOfMemory
from gearline.system.windows.api import BOOL, DWORD, POINTER, SIZE, check, declare

_COMMIT, _RESERVE, _RELEASE, _MAPPED = 0x1000, 0x2000, 0x8000, 0x40000  # each with the prefix MEM_
_PAGE_READWRITE = 4
_REGION = struct.Struct("<QQ8xQ8xI4x")  # of MEMORY_BASIC_INFORMATION: BaseAddress, AllocationBase, RegionSize, Type
_STATUS = struct.Struct("<I12xQ8xQ24x")  # of MEMORYSTATUSEX: dwLength, ullAvailPhys, ullAvailPageFile

_allocate = declare("VirtualAlloc", POINTER, POINTER, SIZE, DWORD, DWORD)
_query = declare("VirtualQuery", SIZE, POINTER, POINTER, SIZE)
_status = declare("GlobalMemoryStatusEx", BOOL, POINTER)


class _Pages:
    """Private memory, which lasts as long as the array that is made of it. Python's mmap would give a section."""

    _address = None
    _free = staticmethod(declare("VirtualFree", BOOL, POINTER, SIZE, DWORD))  # globals may be gone at exit

    def __init__(self, size: int) -> None:
        self._address = _allocate(None, max(size, 1), _COMMIT | _RESERVE, _PAGE_READWRITE)
        check(self._address)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (max(size, 1),)}
        self.__array_interface__["data"] = self._address, False

    def __del__(self, release: int = _RELEASE) -> None:
        if self._address:
            self._free(self._address, 0, release)


def allocate(size: int) -> memoryview:
    try:
        return np.asarray(_Pages(size)).data[:size]
    except OSError as error:
        raise OutOfMemory(f"The system refused {size:,} bytes of memory: {error}.", needed=size) from None


def map_read_only(descriptor: int, size: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ))


def map_source(descriptor: int) -> memoryview | None:
    """Nobody could truncate or delete the file until the garbage collector had found the last view of it."""
    return None


def drop_pages(source: memoryview) -> None:
    """Windows takes such pages back by itself when memory is short."""


def trim_heap() -> None:
    """Windows' heap gives large free blocks back by itself."""


def shared_mapping(start: int, size: int) -> range | None:
    check(_query(start, region := ctypes.create_string_buffer(_REGION.size), _REGION.size))
    page, first, length, kind = _REGION.unpack(region.raw)
    return range(first, page + length) if kind == _MAPPED and start + size <= page + length else None


def untouched(address: int, size: int) -> int:
    """Windows counts memory as committed from the moment that it grants it, and never grants what it cannot back."""
    return 0


def free(*, swap: bool) -> int:
    check(_status(status := ctypes.create_string_buffer(_STATUS.pack(_STATUS.size, 0, 0), _STATUS.size)))
    _, physical, committable = _STATUS.unpack(status.raw)
    return int(committable if swap else min(physical, committable))


def addresses_left() -> int | None:
    return None
