"""Reads parts of a file or a buffer, and says so with `InvalidFile` when that fails."""

from __future__ import annotations

import mmap
import os
import stat
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from gearline.errors import InvalidFile
from gearline.system import host_system, memory

if sys.platform == "win32":
    from gearline.system.windows import files as _host
else:
    from gearline.system.linux import files as _host


class OpenFile:
    """A file that stays open for as long as this object lives, whatever becomes of its name."""

    def __init__(self, descriptor: int, subject: str) -> None:
        self._descriptor, self.subject = descriptor, subject
        weakref.finalize(self, os.close, descriptor).atexit = False

    @property
    def size(self) -> int:
        with _reading(self.subject):
            return os.fstat(self._descriptor).st_size

    def read_into(self, target: memoryview, offset: int) -> None:
        with _reading(self.subject):
            while target:
                if not (count := _host.read_at(self._descriptor, target, offset)):
                    raise InvalidFile(f"{self.subject} was truncated while it was in use. Load it again.")
                target, offset = target[count:], offset + count

    def in_place(self, offset: int, size: int) -> memoryview | None:
        """A view of a shared mapping. None if the file system has no such mappings."""
        try:
            return memory.map_read_only(self._descriptor, offset + size)[offset:]
        except (OSError, ValueError):  # the second if the file has been truncated, which reading it will say
            return None


class Buffer:
    """Bytes in memory, with the methods of an `OpenFile`."""

    def __init__(self, data: memoryview, subject: str) -> None:
        self._data, self.subject, self.size = data, subject, len(data)

    def read_into(self, target: memoryview, offset: int) -> None:
        target[:] = self._data[offset : offset + len(target)]

    def in_place(self, offset: int, size: int) -> memoryview | None:
        return self._data[offset : offset + size]


PathOrBuffer: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | mmap.mmap | OpenFile


def open_shared(path: Path) -> BinaryIO:
    """Opens a file for reading, in a way that lets others rename and delete it meanwhile."""
    return _host.open_shared(path, write=False)


def opened(source: PathOrBuffer) -> OpenFile | Buffer:
    """Opens a path or a buffer for reading at any offset. A pipe is read to its end."""
    host_system()
    if isinstance(source, OpenFile):
        return source
    if not isinstance(source, str | os.PathLike):
        try:
            return Buffer(memoryview(source).cast("B"), "The buffer")
        except TypeError:
            raise InvalidFile(
                f"A model is loaded from a path or a contiguous buffer, and this {type(source).__name__} is neither."
            ) from None
    with _reading(subject := os.fspath(source)), open_shared(Path(source)) as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return OpenFile(os.dup(file.fileno()), subject)
        return Buffer(memoryview(file.read()), subject)


@contextmanager
def _reading(subject: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidFile(f"{subject} cannot be read: {error.strerror}.", path=subject) from error
    except ValueError:
        raise InvalidFile(f"{subject!r} cannot be read: no file can have that name.", path=subject) from None
