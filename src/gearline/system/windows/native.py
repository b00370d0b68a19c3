"""What generated code needs of Windows: C functions, executable pages, and threads outside Python."""

from __future__ import annotations

import ctypes

from gearline.system.windows.api import BOOL, DWORD, POINTER, SIZE, check, close_handle, declare, kernel32, this_process

RELEASE_PAGES = "VirtualUnlock"  # on pages that are not locked, it takes them out of the working set

_LIBRARIES = ctypes.CDLL("ucrtbase.dll"), kernel32, ctypes.WinDLL("ntdll.dll")
_OTHER_NAMES = {"roundeven": "nearbyint", "roundevenf": "nearbyintf"}  # equal, since kernels round to nearest

_PAGE_EXECUTE_READ = 0x20
_STACK_BYTES, _STACK_SIZE_IS_A_RESERVATION = 8 << 20, 0x10000
_LONG_MAX = (1 << 31) - 1

_protect = declare("VirtualProtect", BOOL, POINTER, SIZE, DWORD, POINTER)
_flush_instructions = declare("FlushInstructionCache", BOOL, POINTER, POINTER, SIZE)
_create_semaphore = declare("CreateSemaphoreW", POINTER, POINTER, ctypes.c_long, ctypes.c_long, POINTER)
_create_thread = declare("CreateThread", POINTER, POINTER, SIZE, POINTER, POINTER, DWORD, POINTER)


def function_address(name: str) -> int:
    found = (getattr(library, _OTHER_NAMES.get(name, name), None) for library in _LIBRARIES)
    return ctypes.cast(next(filter(None, found), 0), POINTER).value or 0


def make_executable(address: int, size: int) -> None:
    check(_protect(address, size, _PAGE_EXECUTE_READ, ctypes.byref(DWORD())))
    check(_flush_instructions(this_process, address, size))


def enable_amx() -> None:
    """Windows gives a thread room for AMX's registers when it first uses them."""


def init_semaphore(address: int) -> None:
    """The word holds a handle. If the system has none left, waits end at once, which costs only time."""
    POINTER.from_address(address).value = _create_semaphore(None, 0, _LONG_MAX, None)


def start_thread(function: int, argument: int) -> bool:
    if thread := _create_thread(None, _STACK_BYTES, function, argument, _STACK_SIZE_IS_A_RESERVATION, None):
        close_handle(thread)
    return bool(thread)
