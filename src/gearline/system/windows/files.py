"""How Windows reads, locks and replaces files.

A file that Python has opened can be neither renamed nor deleted. One that is opened here can. But even then no other
file can be renamed over it, so it is first moved out of the way.
"""

from __future__ import annotations

import ctypes
import errno
import itertools
import msvcrt
import os
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from gearline.system.drafts import draft_name
from gearline.system.windows.api import BOOL, DWORD, POINTER, TEXT, check, close_handle, declare

_GENERIC_READ, _GENERIC_WRITE, _DELETE = 0x80000000, 0x40000000, 0x10000
_SHARE_ALL, _CREATE_NEW, _OPEN_EXISTING = 7, 1, 3
_DELETE_ON_CLOSE, _OPEN_REPARSE_POINT = 0x4000000, 0x200000
_INVALID_HANDLE, _ERROR_HANDLE_EOF, _DACL = POINTER(-1).value, 38, 4
_OVERLAPPED = struct.Struct("<16xQ8x")  # Offset and OffsetHigh
_SECURITY_ATTRIBUTES = struct.Struct("<I4xQ8x")  # nLength, lpSecurityDescriptor
_LONGEST_TRANSFER = 1 << 30

_LOCK_FILE = ".gearline-lock"
_MOST_REFUSALS = 16  # of a draft's name. Windows refuses one that is still being deleted as it does a forbidden folder
_PAUSES = [0.001 * 2**n for n in range(10)]  # a virus scanner or an indexer may hold any new file for a moment

_create = declare("CreateFileW", POINTER, TEXT, DWORD, DWORD, POINTER, DWORD, DWORD, POINTER)
_read = declare("ReadFile", BOOL, POINTER, POINTER, DWORD, POINTER, POINTER)
_write = declare("WriteFile", BOOL, POINTER, POINTER, DWORD, POINTER, POINTER)
_advapi32 = ctypes.WinDLL("advapi32.dll", use_last_error=True)
_security = declare("GetFileSecurityW", BOOL, TEXT, DWORD, POINTER, DWORD, POINTER, library=_advapi32)


def open_shared(path: Path, *, write: bool) -> BinaryIO:
    descriptor = _descriptor(_open(path, _GENERIC_READ | _GENERIC_WRITE * write, _SHARE_ALL, _OPEN_EXISTING))
    return os.fdopen(descriptor, "r+b") if write else os.fdopen(descriptor, "rb")


def read_at(descriptor: int, target: memoryview, offset: int) -> int:
    return _transfer(_read, descriptor, target, offset)


def write_at(descriptor: int, data: memoryview, offset: int) -> int:
    return _transfer(_write, descriptor, data, offset)


def folder_for_large_files(usual: str) -> str:
    return usual


@contextmanager
def folder_lock(folder: Path) -> Iterator[int]:
    """Gives a descriptor for `lock`, and unlocks it at the end. A folder cannot be locked, so a file stands for it."""
    descriptor = os.open(folder / _LOCK_FILE, os.O_CREAT | os.O_RDWR)
    try:
        yield descriptor
    finally:
        with suppress(PermissionError):  # it was never locked
            msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)  # closing unlocks too, but perhaps not at once
        os.close(descriptor)


def lock(descriptor: int, *, wait: bool) -> bool:
    """It never waits, since Ctrl-C could not end that."""
    try:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    except PermissionError:
        return False
    return True


def new_draft(destination: Path, old: os.stat_result | None) -> tuple[int, Path | None]:
    """Opens an empty file with the access list of the `old` one. Gives its descriptor and its name.

    Its writer keeps it open, so the next save can tell a draft that a kill has left, and removes it.
    """
    if old and not old.st_mode & stat.S_IWRITE:
        raise PermissionError(errno.EACCES, "it is read-only")
    access_list = _access_list(destination) if old else None
    attributes = access_list and _SECURITY_ATTRIBUTES.pack(_SECURITY_ATTRIBUTES.size, ctypes.addressof(access_list))
    names, refusals = _draft_names(destination), itertools.count()
    while True:
        try:
            handle = _open(name := next(names), _GENERIC_WRITE, _SHARE_ALL, _CREATE_NEW, attributes=attributes)
            return _descriptor(handle), name
        except FileExistsError:
            pass
        except PermissionError:
            if next(refusals) == _MOST_REFUSALS:
                raise


def name_draft(descriptor: int, destination: Path) -> Path:
    raise AssertionError("every draft has a name")


def replace(draft: Path, destination: Path) -> None:
    had_file = destination.exists()
    for pause in _PAUSES:
        with suppress(PermissionError):
            _replace(draft, destination)
            break
        time.sleep(pause)
    else:
        _replace(draft, destination)
    with suppress(OSError):
        for earlier in destination.parent.glob(draft_name(destination, "old-*").name) if had_file else ():
            _remove_if_unused(earlier)


def sync_folder(folder: Path) -> None:
    """Windows cannot, and its file systems keep a journal of names."""


def _replace(draft: Path, destination: Path) -> None:
    try:
        draft.replace(destination)
    except PermissionError:  # it is open or mapped
        aside = draft_name(destination, f"old-{os.urandom(8).hex()}")
        with suppress(FileNotFoundError):  # another save is at this very point
            destination.rename(aside)
        try:
            draft.replace(destination)
        except BaseException:
            with suppress(OSError):
                aside.rename(destination)
            raise
        with suppress(OSError):
            aside.unlink()  # which takes effect once it is closed, and may be refused while it is mapped


def _draft_names(destination: Path) -> Iterator[Path]:
    """The names for a destination's drafts, each cleared of any draft that has lost its writer."""
    for number in itertools.count():
        _remove_if_unused(name := draft_name(destination, number))
        yield name


def _remove_if_unused(path: Path) -> None:
    with suppress(OSError):
        close_handle(_open(path, _DELETE, 0, _OPEN_EXISTING, _DELETE_ON_CLOSE | _OPEN_REPARSE_POINT))


def _access_list(path: Path) -> ctypes.Array[ctypes.c_char] | None:
    """A security descriptor with the file's access list. None if the file system has none, or it may not be read."""
    _security(str(path), _DACL, None, 0, ctypes.byref(size := DWORD()))  # fails, and gives the size
    descriptor = ctypes.create_string_buffer(size.value)
    return descriptor if size.value and _security(str(path), _DACL, descriptor, size, ctypes.byref(size)) else None


def _open(path: Path, access: int, share: int, creation: int, flags: int = 0, attributes: Any = None) -> int:
    if "\0" in (name := os.fspath(path)):
        raise ValueError("embedded null character")
    if (handle := _create(name, access, share, attributes, creation, flags, None)) == _INVALID_HANDLE:
        raise OSError(None, ctypes.FormatError(code := ctypes.get_last_error()).rstrip(". "), name, code)
    return int(handle)


def _descriptor(handle: int) -> int:
    return int(msvcrt.open_osfhandle(handle, os.O_NOINHERIT))


def _transfer(function: Any, descriptor: int, buffer: memoryview, offset: int) -> int:
    from gearline.system.buffers import buffer_address  # it imports NumPy, which the command line puts off

    handle, size, count = msvcrt.get_osfhandle(descriptor), min(len(buffer), _LONGEST_TRANSFER), DWORD()
    position = ctypes.create_string_buffer(_OVERLAPPED.pack(offset))
    done = function(handle, buffer_address(buffer), size, ctypes.byref(count), position)
    check(done or ctypes.get_last_error() == _ERROR_HANDLE_EOF)
    return count.value
