"""The files of a text model, in a folder or in a repository of the Hugging Face Hub."""

from __future__ import annotations

import copy
import json
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar
from urllib.parse import unquote

from gearline.errors import InvalidModel, InvalidOption
from gearline.onnx_io.hub import SCHEME, HubFile

TextSource: TypeAlias = "str | os.PathLike[str] | Repository"
T = TypeVar("T")

_NAME = r"\w[\w.-]*/\w[\w.-]*"
_ADDRESS = re.compile(rf"{SCHEME}(models/)?(?P<name>{_NAME})(@(?P<revision>refs/pr/\d+|refs/convert/[^/]+|[^/]+))?/?")


def is_repository(source: object) -> bool:
    """Whether a source names a folder or a whole Hub repository, and not one file."""
    if isinstance(source, str) and source.startswith(SCHEME):
        return bool(_ADDRESS.fullmatch(source))
    return isinstance(source, str | os.PathLike) and bool(os.fspath(source)) and os.path.isdir(source)  # noqa: PTH112


def hub_name(source: object) -> str | None:
    """The "owner/name" of a source that is a Hub repository."""
    return match["name"] if isinstance(source, str) and (match := _ADDRESS.fullmatch(source)) else None


class Repository:
    """Finds files by their paths within it. Those of the Hub all come from one commit, and are fetched on first use.

    Attributes:
        name: What errors call it.
        files: The paths of all its files.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not is_repository(source):
            raise InvalidModel(
                f"A text model is a folder or hf://owner/repo[@revision], and {source!r} is neither. "
                "To pick one of its ONNX files, pass `file`.",
                given=source,
            )
        self.name = os.fspath(source)
        if match := _ADDRESS.fullmatch(source) if isinstance(source, str) else None:
            self._hub_name: str | None = match["name"]
            self._folder, files = _snapshot(match["name"], match["revision"] and unquote(match["revision"]))
        else:
            self._hub_name, self._folder = None, Path(source).absolute()
            files = _files_in(self._folder)
        self.files, self._elsewhere = frozenset(files), dict[str, Path]()

    @classmethod
    def of(cls, source: TextSource) -> Repository:
        return source if isinstance(source, Repository) else cls(source)

    def with_files(self, files: Mapping[str, Path]) -> Repository:
        """The same repository with more files, which lie elsewhere."""
        more = copy.copy(self)
        more.files, more._elsewhere = self.files | set(files), self._elsewhere | dict(files)
        return more

    def address(self, name: str) -> str:
        """A file as a source for `gearline.compile`, which then finds its external data too."""
        if name not in self.files:
            raise InvalidModel(f"{self.name} has no file {name}.", path=name)
        if name in self._elsewhere:
            return str(self._elsewhere[name])
        if self._hub_name:
            return f"{SCHEME}models/{self._hub_name}@{self._folder.name}/{name}"
        return str(self._folder / name)

    def path(self, name: str) -> Path:
        address = self.address(name)
        return remote.fetch() if (remote := HubFile.of(address)) else Path(address)

    def text(self, name: str) -> str:
        try:
            return self.path(name).read_text("utf-8")
        except (OSError, ValueError) as error:
            raise InvalidModel(f"The file {name} of {self.name} cannot be read: {error}.", path=name) from error

    def json(self, name: str, kind: type[T]) -> T:
        """A JSON file that must hold a `kind`, which is empty if there is no such file."""
        if name not in self.files:
            return kind()
        try:
            contents = json.loads(self.text(name))
        except (ValueError, RecursionError) as error:
            raise InvalidModel(f"The file {name} of {self.name} is not JSON: {error}.", path=name) from None
        if not isinstance(contents, kind):
            raise InvalidModel(f"The file {name} of {self.name} must hold a {kind.__name__}.", path=name)
        return contents

    def setting(self, name: str, key: str, kind: type[T]) -> T | None:
        """One value of a JSON file, or None if either is absent."""
        value: Any = self.json(name, dict).get(key)
        if not isinstance(value, kind | None):
            raise InvalidModel(f"{key} in {name} of {self.name} must be a {kind.__name__}, not {value!r:.80}.")
        return value

    def onnx_file(self, file: str | None, usual: Sequence[str] = ("model.onnx",)) -> str:
        """The address of the file that the user has picked, or else of the first `usual` one, or of the only one."""
        found = sorted(name for name in self.files if name.endswith(".onnx"))
        if not found:
            raise InvalidModel(f"{self.name} has no ONNX file, and neither model.safetensors nor pytorch_model.bin.")
        names = usual if file is None else [os.fspath(file)] if isinstance(file, str | os.PathLike) else []
        for name in (posixpath.normpath(folder + name) for name in names for folder in ("", "onnx/")):
            if name in found:
                return self.address(name)
        if file is None and len(found) == 1:
            return self.address(found[0])
        raise InvalidOption(
            f"`file` must pick one of the ONNX files of {self.name}: {', '.join(found)}.",
            option="file",
            expected=found,
            given=file,
        )

    def base_model(self) -> str | None:
        """The address of the model that the card says this one was made from, if it names exactly one."""
        import yaml

        if "README.md" not in self.files:
            return None
        header = re.match(r"\s*---\s*?\n(.*?)\n---", self.text("README.md"), re.DOTALL)
        with suppress(yaml.YAMLError, RecursionError, ValueError):  # then it is no model card
            card = header and yaml.safe_load(header[1])
            base = card.get("base_model") if isinstance(card, dict) else None
            base = base[0] if isinstance(base, list) and len(base) == 1 else base
            if isinstance(base, str) and re.fullmatch(_NAME, base):
                return SCHEME + base
        return None


def _files_in(folder: Path) -> list[str]:
    """To two folders down, which is as deep as exporters write."""
    paths = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]  # noqa: PTH113


def _snapshot(name: str, revision: str | None) -> tuple[Path, list[str]]:
    """The commit's folder in the Hub's local cache, and its files. Without the Hub, those that were fetched before."""
    import huggingface_hub as hub

    try:
        files = hub.list_repo_files(name, revision=revision)
    except Exception as error:  # the client passes on the errors of whichever HTTP library its release uses
        with suppress(OSError, ValueError):
            folder = Path(hub.snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[]))
            return folder, _files_in(folder)
        raise InvalidModel(f"{SCHEME}{name} could not be fetched: {error}") from error
    if (first := min((file for file in files if file.endswith("config.json")), key=len, default=None)) is None:
        raise InvalidModel(f"{SCHEME}{name} is not a text model: it has no config.json.")
    # Fetching by the revision's name records its commit, for the next time that there is no network.
    return HubFile("model", name, revision, first).fetch().parents[first.count("/")], files
