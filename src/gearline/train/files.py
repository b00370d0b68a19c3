"""Writes files so that a kill at any moment leaves the old one whole."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gearline.errors import InvalidFile, InvalidOption

PathLike = str | os.PathLike[str]


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidOption(f"A file's name must be a string or a path, not {path!r}.")
    return Path(path)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives the name of an empty draft, which takes the place of `path` if the block ends well."""
    destination = checked_path(path).resolve()
    draft = destination.parent / f".{os.urandom(8).hex()}.part"
    try:
        if destination.exists() and not destination.is_file():
            raise InvalidFile(f"{path} cannot be written: it is a folder or a device. Name a file.")
        draft.touch(exist_ok=False)
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)  # a library may have put a private file in its place
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(destination)
    except OSError as error:
        raise InvalidFile(f"{path} cannot be written: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
