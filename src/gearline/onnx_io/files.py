"""Maps a model's file, and the files of external data beside it."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from gearline.errors import InvalidModel
from gearline.onnx_io.hub import HubFile
from gearline.onnx_io.wire import OWN_BYTES
from gearline.system import budget, memory

_LFS_POINTER = b"version https://git-lfs"


class ModelFiles:
    """The bytes at each location that a model's tensors name. A file is opened when it is first needed."""

    def __init__(
        self,
        own_bytes: memoryview,
        path: Path | None = None,
        hub: HubFile | None = None,
        copy: bool = False,
        given: Mapping[str, memoryview] | None = None,
    ) -> None:
        """`given` has the contents of files that the caller holds in memory."""
        self._path, self._hub, self._copy = path, hub, copy
        self._opened = {**(given or {}), OWN_BYTES: own_bytes}

    def contents(self, location: str) -> memoryview:
        if location not in self._opened:
            self._opened[location] = file_bytes(self._find(location), "The external data file", self._copy)
        return self._opened[location]

    def paths(self, locations: Iterable[str]) -> list[Path]:
        """The model's own file, and the file at each location that is allowed."""
        paths = [self._path] if self._path else []
        for location in locations:
            with suppress(InvalidModel):
                paths.append(self._find(location))
        return paths

    def drop_pages(self) -> None:
        for view in self._opened.values():
            memory.drop_pages(view)

    def _find(self, location: str) -> Path:
        if self._path is None:
            raise InvalidModel(
                f"The model keeps data in the file {location!r}, but came without a folder to look in. "
                "Pass the model's path instead.",
                path=location,
            )
        outside = InvalidModel(
            f"The model's external data {location!r} is not a file inside its folder, {self._path.parent}. "
            "Data may not come from anywhere else: copy it there.",
            path=location,
        )
        relative = posixpath.normpath(location)
        # Judged by the system's own rules too: on Windows, only to look at a path may connect to another machine.
        if relative == "." or Path(relative).anchor or ".." in Path(relative).parts or "\0" in relative:
            raise outside
        if self._hub:
            return self._hub.beside(relative).fetch()
        path = self._path.parent / relative
        if path.exists() and not any(path.resolve().is_relative_to(folder) for folder in _own_folders(self._path)):
            raise outside
        return path


def _own_folders(model: Path) -> list[Path]:
    """Where symbolic links to a model's data may lead."""
    folder = model.parent.resolve()
    folders = [folder, model.resolve().parent]
    # In a Hugging Face cache, models--owner--repo/snapshots/revision/... links to a folder of blobs.
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            folders += parent.parent / "blobs", parent.parent.parent / "blobs"
    return folders


def file_bytes(path: Path, role: str, copy: bool) -> memoryview:
    """The file's bytes, read-only: mapped, or with `copy` in memory. Errors introduce it as `role`."""
    try:
        if path.is_dir():
            models = ", ".join(sorted(model.name for model in path.glob("*.onnx")))
            raise InvalidModel(
                f"{role} {path} is a folder. Name a file" + (f", such as {models}." if models else "."), path=path
            )
        with path.open("rb") as file, budget.reported(f"{role} {path}"):
            size = path.stat().st_size  # 0 for an empty file or a pipe, which cannot be mapped
            if copy or not size or (data := memory.map_source(file.fileno())) is None:
                budget.require(size)
                data = memoryview(file.read())
    except FileNotFoundError:
        raise InvalidModel(f"{role} {path} does not exist.", path=path) from None
    except (OSError, ValueError) as error:
        raise InvalidModel(f"{role} {path} cannot be read: {error}.", path=path) from error
    refuse_lfs_pointer(data, f"{role} {path}")
    return data


def refuse_lfs_pointer(data: memoryview, subject: str) -> None:
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise InvalidModel(f"{subject} is a Git LFS pointer, not the real file. Run `git lfs pull` to fetch that.")
