"""The cache of exports: whole ONNX files, which are read where they are. This module does not import PyTorch."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gearline.system.disk_cache import DiskCache, cache_folder

# An entry ends in ONNX's field `doc_string`: its tag, its length, these words and the checksum of all before them.
_TRAILER = b"\x32\x50Gearline export "
_TRAILER_BYTES = len(_TRAILER) + 64


class ExportCache(DiskCache):
    def path(self, key: str) -> Path:
        return super().path(key).with_suffix(".onnx")

    def find(self, key: str) -> Path | None:
        """The entry's file, unless there is none or it is damaged."""
        digest = hashlib.sha256(key.encode())
        with suppress(OSError), self.path(key).open("rb") as file:
            left = os.fstat(file.fileno()).st_size - _TRAILER_BYTES
            while left > 0 and (part := file.read(min(left, 1 << 20))):
                digest.update(part)
                left -= len(part)
            if file.read() == _TRAILER + digest.hexdigest().encode():
                self.mark_used(key)
                return self.path(key)
        return None

    def store(self, key: str, model: Iterable[bytes | memoryview]) -> int:
        """Stores the parts of a serialised model, and gives their size. Raises `InvalidFile` if it cannot."""

        def parts() -> Iterator[bytes | memoryview]:
            digest = hashlib.sha256(key.encode())
            for part in model:
                digest.update(part)
                yield part
            yield _TRAILER + digest.hexdigest().encode()

        return self.write_file(key, parts())

    def _is_own(self, path: Path) -> bool:
        with suppress(OSError), path.open("rb") as file:
            file.seek(-_TRAILER_BYTES, os.SEEK_END)
            return file.read().startswith(_TRAILER)
        return False


def export_cache() -> ExportCache:
    return ExportCache(cache_folder() / "exports", limit=20 << 30)
