"""The `.gear` container: a header, binary sections, a description in JSON, and the weights.

docs/file-format.md gives the layout.
"""

from __future__ import annotations

import dataclasses
import os
import struct
import warnings
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gearline.errors import InvalidFile, during
from gearline.program import consistency
from gearline.program.abi import ALIGNMENT
from gearline.program.description import Malformed, Reference, describe, rebuild
from gearline.program.record import Origin, Program
from gearline.system import encryption, memory
from gearline.system.checksums import concatenated, crc32_in_pieces
from gearline.system.disk_cache import GEAR_MAGIC, GEAR_MAGICS
from gearline.system.reading import Buffer, OpenFile, PathOrBuffer, opened
from gearline.system.writing import nameless_file, saving, write_at

MAGIC = GEAR_MAGIC
VERSION = 2  # the latest. It differs from 1 only in that a reader must heed the description's `system`

# The magic and the version, the description's and the weights' sections, and a checksum of all that.
_HEADER = struct.Struct("<8sI QQI QQI I")
_CHECKED = _HEADER.size - 4

# From here on, padding the weights to a huge page adds at most a quarter to the file.
_LARGE_WEIGHTS = 4 * memory.HUGE_PAGE


@during("save")
def save(program: Program, path: str | os.PathLike[str], key: bytes | None = None) -> None:
    contents = parts(program, encryption.checked_key(key))
    with saving(path) as file:
        file.writelines(contents)


def is_compiled(path: str | os.PathLike[str]) -> bool:
    """Whether this is a `.gear` file: by its contents, or else by its name, so that damage is called damage."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():  # a pipe can be read only once
            with Path(path).open("rb") as file:
                if has_magic(file.read(len(MAGIC))):
                    return True
    return Path(path).suffix == ".gear" and "://" not in os.fspath(path)


def has_magic(contents: bytes | memoryview) -> bool:
    """Whether these bytes start as a `.gear` file does, plain or encrypted."""
    return bytes(contents[: len(MAGIC)]) in GEAR_MAGICS


def parts(program: Program, key: bytes | None = None) -> Iterable[encryption.Bytes]:
    """The bytes that `save` writes, in pieces."""
    checksum, source = _weights_checksum(program), kept_source(program)
    plain = _head(program, zlib.crc32(source, checksum), len(source)), program.weights, source
    return encryption.encrypted(plain, key) if key else plain


def private_copy(program: Program) -> OpenFile:
    """Saves a program, less its kept source, to a nameless file that nobody else can change.

    Its key is `program.origin.secret`.
    """
    plain = _head(dataclasses.replace(program, source=None), _weights_checksum(program), 0), program.weights
    with nameless_file() as file:
        file.writelines(encryption.encrypted(plain, key) if (key := program.origin.secret) else plain)
        file.flush()
        return OpenFile(os.dup(file.fileno()), "A private copy of the model")


def kept_source(program: Program) -> bytes:
    """The ONNX model that `keep_source` has stored, verified. It is empty if there is none."""
    model = program.origin.read_source()
    if program.source and zlib.crc32(model) != program.source.crc32:
        raise _damaged("The model's file", "source")
    return model


def load(source: PathOrBuffer, *, mmap: bool = False, threads: int = 1, key: bytes | None = None) -> Program:
    """Reads a file and verifies it, on up to `threads` threads. A kept source is read only when it is asked for.

    With `mmap`, the weights stay unverified in the file or the buffer, if they can be used there.
    With `key`, the whole file is decrypted into memory, and the weights stay there.
    """
    file, mmap = _Reader(source, key), mmap or key is not None
    weights = file.weights_in_place() if mmap else None
    if weights is None and key is None and file.program.has_weight_pool:
        weights = file.weights_on_disk(threads)
    if weights is None:
        weights = file.weights_in_memory(threads)
    origin = dataclasses.replace(file.origin(in_place=mmap), secret=encryption.secret_for(key))
    return dataclasses.replace(file.program, weights=weights.toreadonly(), origin=origin)


def load_without_weights(source: PathOrBuffer, key: bytes | None = None) -> Program:
    """A program that can do its shape arithmetic, and must never start a task."""
    return _Reader(source, key).program


def fingerprint(source: PathOrBuffer) -> bytes:
    """A few bytes that differ when the contents do: the header, whose checksums cover all else."""
    return encryption.header_of(opened(source)) or _Reader(source, None).header


def verify(source: PathOrBuffer, key: bytes | None = None) -> None:
    """Checks every checksum, the kept source's too. For a plain file, that takes little memory."""
    file = _Reader(source, key)
    if crc32_in_pieces(file.blob.size, file.piece, 1) != file.blob.crc32:
        raise _damaged(file.subject, "weights")


def _weights_checksum(program: Program) -> int:
    """Sums the weights. Those that came from a file must still be what that file's checksum says."""
    checksum, origin = zlib.crc32(program.weights), program.origin
    if origin.crc32 not in (None, _with_source(checksum, program, origin.source_size)):
        raise InvalidFile(
            "The model's weights are damaged: they do not have the checksum of the file that it was loaded from. "
            "Load a sound copy, or compile it again."
        )
    return checksum


def _with_source(checksum: int, program: Program, source_size: int) -> int:
    """The checksum in the header, from that of the weights alone."""
    return concatenated(checksum, program.source.crc32, source_size) if program.source else checksum


def _head(program: Program, checksum: int, source_size: int) -> bytearray:
    """All of the file that comes before the weights."""
    head = bytearray(_HEADER.size)

    def append(part: bytes) -> Reference:
        head.extend(part)
        return Reference(len(head) - len(part), len(part), zlib.crc32(part))

    description = append(describe(program, append))
    size = program.weights.nbytes + source_size
    head.extend(bytes(-len(head) % (memory.HUGE_PAGE if size >= _LARGE_WEIGHTS else ALIGNMENT)))
    version = 1 if program.system == "linux" else 2  # the earliest that will do, so that earlier releases read it
    fields = MAGIC, version, *vars(description).values(), len(head), size, checksum
    _HEADER.pack_into(head, 0, *fields, zlib.crc32(_HEADER.pack(*fields, 0)[:_CHECKED]))
    return head


class _Reader:
    """Opens a file or a buffer, and verifies all but the *blob*: the weights, followed by any kept source."""

    def __init__(self, source: PathOrBuffer, key: bytes | None) -> None:
        self._file = opened(source)
        self.subject = self._file.subject
        if key is not None:
            self._file = Buffer(encryption.decrypted(self._file, key), self.subject)
        self.header = bytes(self._read(0, min(self._file.size, _HEADER.size)))
        description, self.blob = self._sections()
        self._require(self.blob.offset + self.blob.size)
        try:
            self.program = rebuild(self._part("description", description), self._part, memoryview(b""))
            consistency.check(self.program, self.blob.size)
        except Malformed as error:
            raise InvalidFile(
                f"{self.subject} has a description that is not well formed: {error}.", path=self.subject
            ) from None
        self._weight_bytes = self.program.source.offset if self.program.source else self.blob.size
        self._source_size = self.blob.size - self._weight_bytes

    def piece(self, start: int, stop: int) -> memoryview:
        """A part of the blob."""
        return self._read(self.blob.offset + start, stop - start)

    def weights_in_place(self) -> memoryview | None:
        weights = self._file.in_place(self.blob.offset, self._weight_bytes)
        return weights if weights and memory.buffer_address(weights) % ALIGNMENT == 0 else None

    def weights_in_memory(self, threads: int) -> memoryview:
        weights = memory.allocate(self._weight_bytes)

        def read(start: int, stop: int) -> memoryview:
            self._file.read_into(piece := weights[start:stop], self.blob.offset + start)
            return piece

        self._check_weights(crc32_in_pieces(len(weights), read, threads))
        return weights

    def weights_on_disk(self, threads: int) -> memoryview | None:
        """Maps a private copy, whose pages a weight pool can let go. None, with a warning, if none can be made."""

        def copy(start: int, stop: int) -> memoryview:
            write_at(file, piece := self.piece(start, stop), start)
            return piece

        try:
            with nameless_file() as file:
                self._check_weights(crc32_in_pieces(self._weight_bytes, copy, threads))
                return memory.map_read_only(file.fileno(), self._weight_bytes) if self._weight_bytes else None
        except OSError as error:
            message = f"The weight pool saves no memory, since the weights cannot be copied to a file: {error}."
            warnings.warn(f"{message} Set TMPDIR to a folder with room.", RuntimeWarning, stacklevel=5)
            return None

    def origin(self, *, in_place: bool) -> Origin:
        """Only a kept source keeps the file open. That of a buffer is copied, since the caller may change it."""
        if not self._source_size:
            return Origin(self.blob.crc32)

        def read_source() -> bytes:
            return bytes(self.piece(self._weight_bytes, self.blob.size))

        if in_place or isinstance(self._file, OpenFile):
            return Origin(self.blob.crc32, self._source_size, read_source)
        model = read_source()
        return Origin(self.blob.crc32, self._source_size, lambda: model)

    def _check_weights(self, checksum: int) -> None:
        if _with_source(checksum, self.program, self._source_size) != self.blob.crc32:
            raise _damaged(self.subject, "weights")

    def _sections(self) -> tuple[Reference, Reference]:
        """The description and the blob, if the header is sound."""
        header = self.header
        if not header:
            raise InvalidFile(f"{self.subject} is empty.", path=self.subject)
        if header.startswith(b"version https://git-lfs"):
            raise InvalidFile(
                f"{self.subject} is a Git LFS pointer, not the real file. Run `git lfs pull`.", path=self.subject
            )
        if header.startswith(encryption.MAGIC):
            raise InvalidFile(f"{self.subject} is encrypted. Pass its key, with key= or --key-file.", path=self.subject)
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise InvalidFile(
                f"{self.subject} is not a .gear file. If it is an ONNX model, compile it first.", path=self.subject
            )
        self._require(_HEADER.size)
        _, version, *sections, checksum = _HEADER.unpack(header)
        if version > VERSION:  # before the checksum, which a later format may keep elsewhere
            raise InvalidFile(
                f"{self.subject} has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade Gearline, or compile the model again with this release.",
                path=self.subject,
            )
        if checksum != zlib.crc32(header[:_CHECKED]):
            raise _damaged(self.subject, "header")
        return Reference(*sections[:3]), Reference(*sections[3:])

    def _part(self, name: str, section: Reference) -> bytes:
        if 0 <= section.offset <= section.offset + section.size <= self._file.size:
            data = self._read(section.offset, section.size)
            if zlib.crc32(data) == section.crc32:
                return bytes(data)
        raise _damaged(self.subject, name)

    def _read(self, offset: int, size: int) -> memoryview:
        self._file.read_into(data := memory.allocate(size), offset)
        return data

    def _require(self, size: int) -> None:
        if self._file.size < size:
            raise InvalidFile(
                f"{self.subject} is truncated: it has {self._file.size:,} bytes of at least {size:,}. "
                "Copy or compile it again.",
                path=self.subject,
            )


def _damaged(subject: str, part: str) -> InvalidFile:
    return InvalidFile(
        f"{subject} is damaged: the checksum of its {part} is wrong. Copy or compile it again.", path=subject
    )
