"""Writes files, and says so with `InvalidFile` when that fails."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gearline.errors import InvalidFile, InvalidOption


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidOption(f"A file's name must be a string or a path, not {path!r}.")
    return Path(path)


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Around the code that writes to `path`."""
    if "\0" in str(checked_path(path)):
        raise InvalidFile(f"{path!r} cannot be written: its name has a null character.")
    try:
        yield
    except OSError as error:
        raise InvalidFile(f"{path} cannot be written: {error.strerror or error}.") from error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives the name of an empty draft, which takes the place of `path` if the block ends well.

    So `path` is whole at every moment, also for those who have it mapped.
    """
    with writing(path):
        destination = Path(os.path.realpath(path))
        if destination.exists() and not destination.is_file():
            raise InvalidFile(f"{path} cannot be written: it is a folder or a device. Name a file.")
        draft = destination.parent / f".{os.urandom(8).hex()}.part"
        try:
            draft.touch(exist_ok=False)
            mode = draft.stat().st_mode
            yield draft
            draft.chmod(mode)  # a library may have put a private file in its place
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(destination)
        finally:
            with suppress(OSError):
                draft.unlink()
