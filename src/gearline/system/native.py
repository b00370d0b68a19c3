"""What generated code needs of the system: C functions, executable pages, and threads outside Python."""

from __future__ import annotations

import functools
import sys

if sys.platform == "win32":
    from gearline.system.windows import native as _host
else:
    from gearline.system.linux import native as _host


@functools.cache
def function_address(name: str) -> int:
    """The address of a function of the system's libraries, or 0 if they have none of that name."""
    return _host.function_address(name)


def release_function() -> int:
    """The address of a function that is called as `madvise` is, and lets go of pages of a shared mapping."""
    return function_address(_host.RELEASE_PAGES)


def make_executable(address: int, size: int) -> None:
    """Makes pages from `memory.allocate` read-only and executable."""
    _host.make_executable(address, size)


def enable_amx() -> None:
    _host.enable_amx()


def init_semaphore(address: int) -> None:
    """Puts a semaphore with the value 0 there, in the form that the system's generated code expects."""
    _host.init_semaphore(address)


def start_thread(function: int, argument: int) -> bool:
    """Starts a thread in machine code, and says whether the system allowed it."""
    return _host.start_thread(function, argument)
