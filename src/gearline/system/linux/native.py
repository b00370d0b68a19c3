"""What generated code needs of the C library: its functions, executable pages, and threads outside Python."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal

from gearline.system.cpuid import AMX_REQUEST

RELEASE_PAGES = "madvise"

libc = ctypes.CDLL(None, use_errno=True)


def check(failed: object) -> None:
    """Raises the `OSError` of the last call into `libc`, if that has failed."""
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def function_address(name: str) -> int:
    # An interpreter that is linked against libm, as nearly all are, already has it among its own symbols.
    function = getattr(libc, name, None) or getattr(ctypes.CDLL("libm.so.6"), name, 0)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def make_executable(address: int, size: int) -> None:
    """On AArch64, the kernel also brings the instruction cache up to date here."""
    check(libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC))


def enable_amx() -> None:
    """Linux lets a process use AMX's registers only once it has asked."""
    check(libc.syscall(*map(ctypes.c_long, AMX_REQUEST)))


def init_semaphore(address: int) -> None:
    libc.sem_init(ctypes.c_void_p(address), 0, 0)


def start_thread(function: int, argument: int) -> bool:
    thread = ctypes.c_void_p()
    # A thread inherits its mask. With all signals blocked there, Ctrl-C reaches a thread that runs Python.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if libc.pthread_create(ctypes.byref(thread), None, ctypes.c_void_p(function), ctypes.c_void_p(argument)):
            return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    libc.pthread_setname_np(thread, b"gearline")
    return True
