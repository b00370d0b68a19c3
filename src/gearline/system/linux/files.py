"""How Linux reads, locks and replaces files."""

from __future__ import annotations

import errno
import fcntl
import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gearline.system.drafts import draft_name
from gearline.system.fork import after_fork

_ACCESS_LIST = "system.posix_acl_access"

_descriptors: dict[object, int] = {}  # of the folders that this process has locked, or waits for


def open_shared(path: Path, *, write: bool) -> BinaryIO:
    return path.open("r+b") if write else path.open("rb")


def read_at(descriptor: int, target: memoryview, offset: int) -> int:
    return os.preadv(descriptor, [target], offset)


def write_at(descriptor: int, data: memoryview, offset: int) -> int:
    return os.pwrite(descriptor, data, offset)


def folder_for_large_files(usual: str) -> str:
    """Many systems keep /tmp in memory."""
    by_default = usual == "/tmp" and not os.environ.get("TMPDIR")
    return "/var/tmp" if by_default and os.access("/var/tmp", os.W_OK) else usual


@contextmanager
def folder_lock(folder: Path) -> Iterator[int]:
    """Gives a descriptor for `lock`, and unlocks it at the end."""
    key = object()
    try:
        descriptor = _descriptors[key] = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        yield descriptor
    finally:
        if (own := _descriptors.pop(key, None)) is not None:
            fcntl.flock(own, fcntl.LOCK_UN)  # closing is not enough while a child has a copy
            os.close(own)


def lock(descriptor: int, *, wait: bool) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def _leave_to_parent() -> None:
    """A forked child's copy of a descriptor would keep the lock after the parent's death."""
    while _descriptors:
        os.close(_descriptors.popitem()[1])


after_fork(_leave_to_parent)


def new_draft(destination: Path, old: os.stat_result | None) -> tuple[int, Path | None]:
    """Opens an empty file with the permissions of the `old` one. Gives its descriptor, and its name if it has one.

    It has no name until it is whole, so a kill leaves nothing. Where the file system cannot do that, and just before
    the rename, it has a hidden one. Its writer holds a lock on it, so the next save can tell a draft that a kill has
    left, and removes it.
    """
    mode, name = 0o600 if old else 0o666, None  # nobody may open the draft who could not open the old file
    try:
        descriptor = os.open(destination.parent, os.O_TMPFILE | os.O_WRONLY, mode)
        _lock_draft(descriptor)
    except OSError:  # if the folder is at fault, the next attempt says so
        descriptor, name = _named_draft(destination, mode)
    if old:
        _copy_permissions(destination, old, descriptor)
    return descriptor, name


def name_draft(descriptor: int, destination: Path) -> Path:
    names = _draft_names(destination)
    while True:
        with suppress(FileExistsError):
            # The folder's descriptor is ignored for an absolute path. It makes Python call linkat, and not link.
            os.link(f"/proc/self/fd/{descriptor}", name := next(names), src_dir_fd=descriptor)
            return name


def replace(draft: Path, destination: Path) -> None:
    draft.replace(destination)


def sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A folder may be writable but not readable, and some file systems cannot sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def _draft_names(destination: Path) -> Iterator[Path]:
    """The names for a destination's drafts, each cleared of any draft that has lost its writer."""
    for number in itertools.count():
        name = draft_name(destination, number)
        with suppress(OSError), os.fdopen(os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as draft:
            fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_named(draft.fileno(), name):
                name.unlink()
        yield name


def _named_draft(destination: Path, mode: int) -> tuple[int, Path]:
    names = _draft_names(destination)
    while True:
        with suppress(FileExistsError):
            descriptor = os.open(name := next(names), os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode)
            _lock_draft(descriptor)
            if _is_named(descriptor, name):  # until it was locked, another save could take it for abandoned
                return descriptor, name
            os.close(descriptor)


def _lock_draft(descriptor: int) -> None:
    with suppress(OSError):  # on a file system without locks, no draft is ever taken for abandoned
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _is_named(descriptor: int, name: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), name.lstat())
    return False


def _copy_permissions(path: Path, old: os.stat_result, descriptor: int) -> None:
    """Copies the owner, the group, the mode and the access list, as far as the user and the file system may."""
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(OSError):
        os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(path, _ACCESS_LIST))
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
