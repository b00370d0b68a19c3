"""Writes files, and says so with `InvalidFile` when that fails. `saving` is the one way to save a file."""

from __future__ import annotations

import errno
import fcntl
import itertools
import os
import stat
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gearline.errors import InvalidFile, InvalidOption, during

PathLike = str | os.PathLike[str]

_ACCESS_LIST = "system.posix_acl_access"


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidOption(f"A file's name must be a string or a path, not {path!r}.")
    return Path(path)


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turns the errors of the code that writes to `path` into `InvalidFile`."""
    checked_path(path)
    with during("save"):
        try:
            yield
        except (OSError, ValueError) as error:  # the second for a name that no file can have
            reason = getattr(error, "strerror", None) or error
            raise InvalidFile(f"{path} cannot be written: {reason}.", path=path) from error


def made_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise InvalidOption(f"folder must be a path, not {folder!r}.")
    with writing(folder):
        path = Path(folder).absolute()
        missing = list(itertools.takewhile(lambda each: not each.exists(), (path, *path.parents)))
        path.mkdir(parents=True, exist_ok=True)
        for made in missing:
            _sync_folder(made.parent)
    return path


@contextmanager
def saving(path: PathLike, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Gives an empty file, which takes the place of `path` if the block ends well.

    So `path` is whole at every moment, also for those who have it mapped. It keeps its permissions, and a link to it
    stays a link. With `sync`, the new file outlasts a power cut once the block has ended. A pipe or a device is
    written to directly.
    """
    with saving_together([path], sync=sync) as (file,):
        yield file


@contextmanager
def saving_together(paths: Sequence[PathLike], *, sync: bool = True) -> Iterator[list[BinaryIO]]:
    """As `saving`, for files that belong together. None is replaced until all are written, and then in order."""
    checked = [checked_path(path) for path in paths]
    with writing(" or ".join(map(str, checked))), ExitStack() as stack:
        drafts = [_Draft(path, stack) for path in checked]
        yield [draft.file for draft in drafts]
        for draft in drafts:
            draft.finish(sync)
        for draft in drafts:
            draft.publish()
        for folder in {draft.destination.parent for draft in drafts if draft.destination and sync}:
            _sync_folder(folder)


def nameless_file() -> BinaryIO:
    """A private temporary file for large data, which has no name and so ends with the process.

    It is in TMPDIR, or else in /var/tmp, since many systems keep /tmp in memory.
    """
    import tempfile

    by_default = tempfile.gettempdir() == "/tmp" and not os.environ.get("TMPDIR")
    return tempfile.TemporaryFile(dir="/var/tmp" if by_default and os.access("/var/tmp", os.W_OK) else None)


class _Draft:
    """A file that is being written beside its destination, which it will replace.

    It has no name until it is whole, so a kill leaves nothing. Where the file system cannot do that, and just before
    the rename, it has a hidden name that follows from the destination's. Its writer holds a lock on it, so the next
    save can tell a draft that a kill has left, and removes it.
    """

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.destination: Path | None = None
        self._name: Path | None = None
        old = path.stat() if path.exists() else None
        if old and not stat.S_ISREG(old.st_mode):
            self.file: BinaryIO = stack.enter_context(path.open("wb"))
            return
        self.destination = destination = Path(os.path.realpath(path))
        mode = 0o600 if old else 0o666  # nobody may open the draft who could not open the old file
        try:
            descriptor = os.open(destination.parent, os.O_TMPFILE | os.O_WRONLY, mode)
            _lock(descriptor)
        except OSError:  # if the folder is at fault, the next attempt says so
            descriptor, self._name = _named_draft(destination, mode)
        self.file = stack.enter_context(os.fdopen(descriptor, "wb"))
        stack.callback(self._discard)
        if old:
            _copy_permissions(destination, old, descriptor)

    def finish(self, sync: bool) -> None:
        self.file.flush()
        if self.destination and sync:
            os.fsync(self.file.fileno())

    def publish(self) -> None:
        if self.destination is None:
            return
        names, descriptor = _draft_names(self.destination), self.file.fileno()
        while self._name is None:
            with suppress(FileExistsError):
                # The folder's descriptor is ignored for an absolute path. It makes Python call linkat, and not link.
                os.link(f"/proc/self/fd/{descriptor}", name := next(names), src_dir_fd=descriptor)
                self._name = name
        self._name.replace(self.destination)
        self._name = None

    def _discard(self) -> None:
        if self._name:
            with suppress(OSError):
                self._name.unlink()


def _draft_names(destination: Path) -> Iterator[Path]:
    """The names for a destination's drafts, each cleared of any draft that has lost its writer."""
    for number in itertools.count():
        name = destination.with_name(f".gearline-{zlib.crc32(os.fsencode(destination.name)):08x}-{number}.part")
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
            _lock(descriptor)
            if _is_named(descriptor, name):  # until it was locked, another save could take it for abandoned
                return descriptor, name
            os.close(descriptor)


def _lock(descriptor: int) -> None:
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


def _sync_folder(folder: Path) -> None:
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
