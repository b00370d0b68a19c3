"""Keeps compiled kernels on disk, so that equal IR is compiled once per machine.

An entry is one file, named by the hash of all that decides its contents. It appears by a rename and carries a
checksum, so processes need no lock: the worst that a race or a crash can do is cause a kernel to be compiled again.
"""

from __future__ import annotations

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from gearline.codegen.llvm import WORKERS, compile_module, recipe
from gearline.program.cache_folder import cache_folder
from gearline.program.cpus import unpinned, usable_cpus
from gearline.target import Target

SIZE_LIMIT = 256 << 20
_BLOCK = 4096  # what a small file really takes
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_TALLY = "tally"


def cached_objects(
    modules: Sequence[str], target: Target, progress: Callable[[int, int], None] | None = None
) -> list[bytes]:
    """The object code of each module of IR. After each one, `progress` hears how many are done, and of how many."""
    folder = cache_folder() / "kernels"
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # private, since its contents get executed
    prefix = recipe(target)
    entries = [folder / hashlib.sha256(f"{prefix}\n{text}".encode()).hexdigest() for text in modules]
    known, objects, new_blocks = {entry: _read(entry) for entry in entries}, [], 0
    missing = {entry: text for entry, text in zip(entries, modules, strict=True) if known[entry] is None}
    pool = ThreadPoolExecutor(min(WORKERS, usable_cpus()))
    try:
        build = functools.partial(compile_module, target=target)
        try:
            with unpinned():
                compiled = pool.map(build, missing.values())
        except RuntimeError:  # the system refuses a thread, or Python does because the main thread has ended
            compiled = map(build, missing.values())
        for entry in entries:
            if (code := known[entry]) is None:
                known[entry] = code = next(compiled)
                with suppress(OSError):
                    _write(entry, code)
                    new_blocks += _blocks(_CHECKSUM_BYTES + len(code))
            objects.append(code)
            if progress:
                progress(len(objects), len(modules))
    finally:
        pool.shutdown(cancel_futures=True)
    if new_blocks:
        with suppress(OSError):
            _bound_size(folder, new_blocks)
    return objects


def _checksum(entry: Path, code: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + code).digest()


def _read(entry: Path) -> bytes | None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(entry, code):
        return None
    with suppress(OSError):
        os.utime(entry)  # entries leave in the order of their last use
    return code


def _write(entry: Path, code: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(dir=entry.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(entry, code) + code)
        Path(draft).replace(entry)
    except OSError:
        Path(draft).unlink()
        raise


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _bound_size(folder: Path, new_blocks: int) -> None:
    """Evicts the least recently used entries.

    Listing a full cache is slow, so it is done only once an eighth of the limit has been written, and leaves room for
    the next eighth. The tally file counts for all processes: it grows by a byte for each block written.
    """
    slack = _blocks(SIZE_LIMIT) // 8
    with (folder / _TALLY).open("ab") as tally:
        tally.write(bytes(new_blocks))
        if tally.tell() <= slack:
            return
        tally.truncate(0)
    entries = []
    for entry in folder.iterdir():
        with suppress(FileNotFoundError):  # another process is evicting too
            status = entry.stat()
            entries.append((status.st_mtime_ns, status.st_size, entry))
    room = _blocks(SIZE_LIMIT) - slack
    for _, size, entry in sorted(entries, reverse=True):
        room -= _blocks(size)
        if room < 0 and entry.name != _TALLY:
            entry.unlink(missing_ok=True)
