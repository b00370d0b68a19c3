"""Writes files, and says so with `InvalidFile` when that fails. `saving` is the one way to save a file."""

from __future__ import annotations

import itertools
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from gearline.errors import InvalidFile, InvalidOption, during
from gearline.system import host_system

if sys.platform == "win32":
    from gearline.system.windows import files as _host
else:
    from gearline.system.linux import files as _host

PathLike = str | os.PathLike[str]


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
            _host.sync_folder(made.parent)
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
    host_system()
    checked = [checked_path(path) for path in paths]
    with writing(" or ".join(map(str, checked))), ExitStack() as stack:
        drafts = [_Draft(path, stack) for path in checked]
        yield [draft.file for draft in drafts]
        for draft in drafts:
            draft.finish(sync)
        for draft in drafts:
            draft.publish()
        for folder in {draft.destination.parent for draft in drafts if draft.destination and sync}:
            _host.sync_folder(folder)


def nameless_file() -> BinaryIO:
    """A private temporary file for large data, which has no name and so ends with the process.

    It is in TMPDIR, or else in the system's folder for such files: on Linux, /var/tmp.
    """
    import tempfile

    return cast(BinaryIO, tempfile.TemporaryFile(dir=_host.folder_for_large_files(tempfile.gettempdir())))


def write_at(file: BinaryIO, data: memoryview, offset: int) -> None:
    """Writes past the file's buffer. Threads may do so at once."""
    while data:
        count = _host.write_at(file.fileno(), data, offset)
        data, offset = data[count:], offset + count


class _Draft:
    """A file that is being written beside its destination, which it will replace."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.destination: Path | None = None
        self._name: Path | None = None
        old = None
        with suppress(FileNotFoundError):
            old = path.stat()
        if old and not stat.S_ISREG(old.st_mode):
            self.file: BinaryIO = stack.enter_context(path.open("wb"))
            return
        self.destination = Path(os.path.realpath(path))
        descriptor, self._name = _host.new_draft(self.destination, old)
        self.file = stack.enter_context(os.fdopen(descriptor, "wb"))
        stack.callback(self._discard)

    def finish(self, sync: bool) -> None:
        self.file.flush()
        if self.destination and sync:
            os.fsync(self.file.fileno())

    def publish(self) -> None:
        if self.destination is None:
            return
        self._name = self._name or _host.name_draft(self.file.fileno(), self.destination)
        _host.replace(self._name, self.destination)
        self._name = None

    def _discard(self) -> None:
        if self._name:
            with suppress(OSError):
                self._name.unlink()
