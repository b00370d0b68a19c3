"""Fetches models from the Hugging Face Hub."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from gearline.errors import InvalidModel

SCHEME = "hf://"
_ADDRESS = re.compile(
    SCHEME + r"((?P<kind>model|dataset|space)s/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(@(?P<revision>refs/pr/\d+|refs/convert/[^/]+|[^/]+))?/(?P<path>.+)"
)

T = TypeVar("T")


@dataclass(frozen=True)
class HubFile:
    kind: str  # of the repository: "model", "dataset" or "space"
    repo: str
    revision: str | None
    path: str

    @classmethod
    def of(cls, source: object) -> HubFile | None:
        """The file that a source names, or None if the source is no address on the Hub."""
        if not (isinstance(source, str) and source.startswith(SCHEME)):
            return None
        if not (match := _ADDRESS.fullmatch(source)):
            raise InvalidModel(f"{source!r} does not name a file. Write hf://[type/]owner/repo[@revision]/path.onnx.")
        revision = match["revision"] and unquote(match["revision"])
        return cls(match["kind"] or "model", match["repo"], revision, posixpath.normpath(match["path"]))

    def beside(self, location: str) -> HubFile:
        return replace(self, path=posixpath.join(posixpath.dirname(self.path), location))

    def fetch(self) -> Path:
        """Where the file is in the Hub's local cache, after downloading it if need be."""
        try:
            from huggingface_hub import hf_hub_download
        except ImportError:
            raise InvalidModel(
                "hf:// sources need the huggingface_hub package. Install it, or Gearline with the extra 'hub'."
            ) from None
        try:
            return Path(hf_hub_download(self.repo, self.path, repo_type=self.kind, revision=self.revision))
        except Exception as error:  # the client passes on the errors of whichever HTTP library its release uses
            raise InvalidModel(f"{self.path!r} could not be fetched from {self.repo}: {error}") from error


def pinned(source: T) -> T | str:
    """For an address on the Hub, one that always gives what it gives now. Any other source is returned as it is."""
    if (file := HubFile.of(source)) is None:
        return source
    commit = file.fetch().parents[file.path.count("/")].name  # the client keeps a file as snapshots/COMMIT/PATH
    return f"{SCHEME}{file.kind}s/{file.repo}@{commit}/{file.path}"
