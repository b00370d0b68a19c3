"""Declares functions of Windows' own libraries."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

BOOL, DWORD, SIZE = ctypes.c_int32, ctypes.c_uint32, ctypes.c_size_t
POINTER, TEXT = ctypes.c_void_p, ctypes.c_wchar_p  # a handle is a pointer too

kernel32 = ctypes.WinDLL("kernel32.dll", use_last_error=True)


def declare(name: str, result: Any, *parameters: Any, library: ctypes.CDLL = kernel32) -> Callable[..., Any]:
    function = library[name]
    function.restype, function.argtypes = result, parameters
    return function


def check(succeeded: object) -> None:
    """Raises the `OSError` of this thread's last call into Windows, if that has failed."""
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())


close_handle = declare("CloseHandle", BOOL, POINTER)
this_process = declare("GetCurrentProcess", POINTER)()
