"""The `.gear` container: a header, binary sections, a description in JSON, and the weights.

docs/file-format.md gives the layout.
"""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from gearline.errors import InvalidFile
from gearline.program import consistency, memory
from gearline.program.abi import ALIGNMENT
from gearline.program.description import Malformed, Reference, describe, rebuild
from gearline.program.record import Program
from gearline.program.writing import replacing

MAGIC = b"GEARLINE"
VERSION = 1

PathOrBuffer: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | mmap.mmap

# The magic and the version, the description's and the weights' sections, and a checksum of all that.
_HEADER = struct.Struct("<8sI QQI QQI I")
_CHECKED = _HEADER.size - 4

# From here on, padding the weights to a huge page adds at most a quarter to the file.
_LARGE_WEIGHTS = 4 * memory.HUGE_PAGE


def save(program: Program, path: str | os.PathLike[str]) -> None:
    contents = parts(program)
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines(contents)


def is_compiled(path: str | os.PathLike[str]) -> bool:
    """By the file's contents, or failing that by its name, so that a damaged file gets the right complaint."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():  # a pipe can be read only once
            with Path(path).open("rb") as file:
                if file.read(len(MAGIC)) == MAGIC:
                    return True
    return Path(path).suffix == ".gear" and "://" not in os.fspath(path)


def parts(program: Program) -> tuple[bytearray, memoryview]:
    """What `save` writes, for those who have no path to write to."""
    return _head(program), program.weights


def load(source: PathOrBuffer) -> Program:
    """Checks and reads all but the weights, which stay in the file or the buffer."""
    file = _Reader(source)
    weights = file.view(file.weights)
    if not weights or memory.buffer_address(weights) % ALIGNMENT:
        aligned = memory.allocate(len(weights))
        aligned[:] = weights
        weights = aligned
    return _program(file, weights)


def load_without_weights(source: PathOrBuffer) -> Program:
    """A program that can do its shape arithmetic, and must never start a task."""
    return _program(_Reader(source), memory.allocate(0))


def _program(file: _Reader, weights: memoryview) -> Program:
    try:
        program = rebuild(file.read("description", file.description), file.read, weights.toreadonly())
        consistency.check(program, file.weights.size)
    except Malformed as error:
        raise InvalidFile(f"{file.subject} has a description that is not well formed: {error}.") from None
    return program


def verify(source: PathOrBuffer) -> None:
    """Checks the weights, which takes reading them, as well as all that `load` checks."""
    load(source)
    file = _Reader(source)
    file.checked("weights", file.weights)


def _head(program: Program) -> bytearray:
    """All that comes before the weights."""
    head = bytearray(_HEADER.size)

    def append(part: bytes) -> Reference:
        head.extend(part)
        return Reference(len(head) - len(part), len(part), zlib.crc32(part))

    description = append(describe(program, append))
    size = program.weights.nbytes
    head.extend(bytes(-len(head) % (memory.HUGE_PAGE if size >= _LARGE_WEIGHTS else ALIGNMENT)))
    fields = MAGIC, VERSION, *vars(description).values(), len(head), size, zlib.crc32(program.weights)
    _HEADER.pack_into(head, 0, *fields, zlib.crc32(_HEADER.pack(*fields, 0)[:_CHECKED]))
    return head


class _Reader:
    """A file or a buffer whose header is sound, and which is as long as the header says."""

    def __init__(self, source: PathOrBuffer) -> None:
        if isinstance(source, str | os.PathLike):
            self.subject, self._data = os.fspath(source), _map(Path(source))
        else:
            self.subject, self._data = "The buffer", _bytes_of(source)

        start = bytes(self._data[: _HEADER.size])
        if not start:
            raise InvalidFile(f"{self.subject} is empty.")
        if start.startswith(b"version https://git-lfs"):
            raise InvalidFile(f"{self.subject} is a Git LFS pointer, not the real file. Run `git lfs pull`.")
        if not MAGIC.startswith(start[: len(MAGIC)]):
            raise InvalidFile(f"{self.subject} is not a .gear file. If it is an ONNX model, compile it first.")
        self._require(_HEADER.size)
        _, version, *sections, checksum = _HEADER.unpack(start)
        if version > VERSION:  # before the checksum, which a later format may keep elsewhere
            raise InvalidFile(
                f"{self.subject} has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade Gearline, or compile the model again with this release."
            )
        if checksum != zlib.crc32(start[:_CHECKED]):
            raise self._damaged("header")
        self.description, self.weights = Reference(*sections[:3]), Reference(*sections[3:])
        self._require(self.weights.offset + self.weights.size)

    def view(self, section: Reference) -> memoryview:
        return self._data[section.offset : section.offset + section.size]

    def checked(self, part: str, section: Reference) -> memoryview:
        view = self.view(section)
        if len(view) != section.size or zlib.crc32(view) != section.crc32:
            raise self._damaged(part)
        return view

    def read(self, part: str, section: Reference) -> bytes:
        return bytes(self.checked(part, section))

    def _require(self, size: int) -> None:
        if len(self._data) < size:
            raise InvalidFile(
                f"{self.subject} is truncated: it has {len(self._data):,} bytes of at least {size:,}. "
                "Copy or compile it again."
            )

    def _damaged(self, part: str) -> InvalidFile:
        return InvalidFile(f"{self.subject} is damaged: the checksum of its {part} is wrong. Copy or compile it again.")


def _map(path: Path) -> memoryview:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            # An empty file or a pipe cannot be mapped.
            return memory.map_read_only(file.fileno(), size) if size else memoryview(file.read())
    except OSError as error:
        raise InvalidFile(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError:
        raise InvalidFile(f"{str(path)!r} cannot be read: no file can have that name.") from None


def _bytes_of(buffer: bytes | bytearray | memoryview | mmap.mmap) -> memoryview:
    try:
        return memoryview(buffer).cast("B")
    except TypeError:
        raise InvalidFile(
            f"A model is loaded from a path or a contiguous buffer, and this {type(buffer).__name__} is neither."
        ) from None
