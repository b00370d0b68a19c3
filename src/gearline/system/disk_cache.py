"""The caches on disk: folders of entries that Gearline can make again, each within a size limit.

An entry is one file, named by a SHA-256 hash of all that decides its contents. It appears by a rename and carries a
checksum, so processes need no lock: the worst that a race or a crash can do is cause it to be made again.
While `encryption.secret` is set, entries are encrypted, and their names show nothing of their contents.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import platformdirs

from gearline.errors import InvalidFile
from gearline.system import encryption
from gearline.system.reading import Buffer
from gearline.system.writing import saving, writing

GEAR_MAGIC = b"GEARLINE"  # the first bytes of a plain `.gear` file
GEAR_MAGICS = GEAR_MAGIC, encryption.MAGIC
_BLOCK = 4096  # what a small file really takes
_TALLY = ".gearline-tally"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Entry(NamedTuple):
    last_used: int
    size: int  # in whole blocks
    path: Path


@dataclass(frozen=True)
class DiskCache:
    """Entries of bytes, each stored after a checksum of its name and those bytes.

    Attributes:
        folder: It may hold other files too, which are never touched.
        limit: The most bytes that `trim` leaves, or None for no limit.
        slack: Listing many entries is slow. So `trim` does it only once this many bytes have been written, and leaves
            room for as many more.
    """

    folder: Path
    limit: int | None
    slack: int = 0

    def path(self, key: str) -> Path:
        secret = encryption.secret.get()
        return self.folder / (encryption.derived(secret, f"name {key}".encode()).hex() if secret else key)

    def cipher_key(self, key: str) -> bytes | None:
        """What an entry is encrypted with, if at all. Each has its own, so that none can stand in for another."""
        secret = encryption.secret.get()
        return secret and encryption.derived(secret, f"entry {key}".encode())

    def read(self, key: str) -> bytes | None:
        """The bytes stored under `key`, or None if there are none or they are damaged."""
        with suppress(OSError, InvalidFile):
            if (data := _verified(self.path(key))) is not None:
                if cipher_key := self.cipher_key(key):
                    data = bytes(encryption.decrypted(Buffer(memoryview(data), "The entry"), cipher_key))
                self.mark_used(key)
                return data
        return None

    def write(self, key: str, data: bytes) -> int:
        """Stores an entry, and gives its size for `trim`. Raises `InvalidFile` if it cannot."""
        if cipher_key := self.cipher_key(key):
            data = b"".join(encryption.encrypted([data], cipher_key))
        return self.write_file(key, [_checksum(self.path(key).name, data), data])

    def write_file(self, key: str, parts: Iterable[bytes | bytearray | memoryview]) -> int:
        with writing(self.folder):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # private, since entries get executed
        with saving(self.path(key), sync=False) as file:
            return _on_disk(sum(map(file.write, parts)))

    def mark_used(self, key: str) -> None:
        with suppress(OSError):
            os.utime(self.path(key))

    def trim(self, written: int) -> None:
        """Evicts the least recently used entries that exceed the limit, after `written` bytes have been added.

        The newest entry always stays, or one that is larger than the limit would be made again for every use.
        """
        with suppress(OSError):
            if self.limit is None or not written or not self._is_due(written):
                return
            room = self.limit - self.slack
            entries = sorted(self._named_as_entries(), reverse=True)
            if sum(entry.size for entry in entries) > room:
                for number, entry in enumerate(entry for entry in entries if self._is_own(entry.path)):
                    room -= entry.size
                    if room < 0 and number:
                        entry.path.unlink(missing_ok=True)

    def entries(self) -> list[Entry]:
        """The files that Gearline wrote, by their names and their contents."""
        return [entry for entry in self._named_as_entries() if self._is_own(entry.path)]

    def clear(self) -> list[Entry]:
        """Removes all entries, and says which they were."""
        for entry in (entries := self.entries()):
            with writing(entry.path):
                entry.path.unlink(missing_ok=True)
        with suppress(OSError):
            (self.folder / _TALLY).unlink()
        return entries

    def _is_due(self, written: int) -> bool:
        """Whether `slack` bytes have been written, by any process: a tally file grows by a byte for each block."""
        if not self.slack:
            return True
        with (self.folder / _TALLY).open("ab") as tally:
            tally.write(bytes(written // _BLOCK))
            if is_due := tally.tell() * _BLOCK > self.slack:
                tally.truncate(0)
        return is_due

    def _named_as_entries(self) -> list[Entry]:
        pattern, entries = re.compile("[0-9a-f]{64}" + re.escape(self.path("0").suffix)), []
        with suppress(OSError):
            for path in self.folder.iterdir():
                with suppress(FileNotFoundError):  # another process is evicting too
                    if pattern.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                        entries.append(Entry(status.st_mtime_ns, _on_disk(status.st_size), path))
        return entries

    def _is_own(self, path: Path) -> bool:
        with suppress(OSError):
            return _verified(path) is not None
        return False


class ModelCache(DiskCache):
    """Entries that are `.gear` files, which have checksums of their own."""

    def path(self, key: str) -> Path:
        return super().path(key).with_suffix(".gear")

    def _is_own(self, path: Path) -> bool:
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(GEAR_MAGIC)) in GEAR_MAGICS
        return False


def cache_folder() -> Path:
    return Path(os.environ.get("GEARLINE_CACHE_DIR") or platformdirs.user_cache_dir("gearline"))


def kernel_cache() -> DiskCache:
    return DiskCache(cache_folder() / "kernels", limit=256 << 20, slack=32 << 20)


def tuning_cache() -> DiskCache:
    return DiskCache(cache_folder() / "tuning", limit=64 << 20, slack=8 << 20)


def model_cache(folder: Path | None = None) -> ModelCache:
    """The cache of whole models in `folder`. Only the default one has a limit: another is the user's to manage."""
    default = cache_folder() / "models"
    if folder is None or os.path.realpath(folder) == os.path.realpath(default):
        return ModelCache(default, limit=10 << 30)
    return ModelCache(folder, limit=None)


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _verified(path: Path) -> bytes | None:
    stored = path.read_bytes()
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return data if checksum == _checksum(path.name, data) else None
