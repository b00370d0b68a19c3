"""Writes files, and says so with `InvalidFile` when that fails."""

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
def writing(path: PathLike) -> Iterator[None]:
    """Around the code that writes to `path`."""
    checked_path(path)
    try:
        yield
    except (OSError, ValueError) as error:  # the second for a name that no file can have
        raise InvalidFile(f"{path} cannot be written: {getattr(error, 'strerror', None) or error}.") from error


def made_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise InvalidOption(f"folder must be a path, not {folder!r}.")
    with writing(path := Path(folder)):
        path.mkdir(parents=True, exist_ok=True)
    return path.absolute()


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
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
