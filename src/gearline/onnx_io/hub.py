"""Fetches models from the Hugging Face Hub."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from gearline.errors import InvalidModel

SCHEME = "hf://"
_ADDRESS = re.compile(SCHEME + r"(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/pr/\d+|[^/]+))?/(?P<path>.+)")


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, address: str) -> HubFile:
        match = _ADDRESS.fullmatch(address)
        if not match:
            raise InvalidModel(f"{address!r} does not name a file. Write hf://owner/repo[@revision]/path.onnx.")
        return cls(match["repo"], match["revision"] and unquote(match["revision"]), match["path"])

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
            return Path(hf_hub_download(self.repo, self.path, revision=self.revision))
        except Exception as error:  # the client passes on the errors of whichever HTTP library its release uses
            raise InvalidModel(f"{self.path!r} could not be fetched from {self.repo}: {error}") from error
