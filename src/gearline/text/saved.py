"""The folder that a text model's `save` writes: its compiled model, its tokenizer, and its settings."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from typing import Any

from gearline.api.create import load
from gearline.api.model import Model
from gearline.errors import InvalidFile, InvalidOption
from gearline.system.writing import PathLike, made_folder, saving_together
from gearline.text.repository import Repository

MODEL, TOKENIZER, MANIFEST = "model.gear", "tokenizer.json", "gearline.json"
_FORMAT = 1


def save(
    folder: PathLike, kind: str, model: Model, tokenizer: str, settings: Mapping[str, Any], key: bytes | None = None
) -> None:
    """The two small files replace their old selves only after the model is written, so a failure changes nothing."""
    path = made_folder(folder)
    with saving_together([path / TOKENIZER, path / MANIFEST]) as (tokenizer_file, manifest):
        tokenizer_file.write(tokenizer.encode())
        manifest.write(json.dumps({"format": _FORMAT, "kind": kind, "settings": settings}, indent=2).encode())
        model.save(path / MODEL, key=key)


def saved_kind(repository: Repository) -> str | None:
    """The name of the class that has saved this folder, or None if none has."""
    return repository.setting(MANIFEST, "kind", str)


def open_saved(repository: Repository, kind: str, options: Mapping[str, Any]) -> tuple[Model, dict[str, Any]]:
    """The model and the settings. `options` are the user's, of which only those of `load` can still apply."""
    if (found := saved_kind(repository)) != kind:
        raise InvalidFile(f"{repository.name} was saved by {found}, so {kind} cannot open it.")
    if repository.setting(MANIFEST, "format", int) != _FORMAT:
        raise InvalidFile(f"{repository.name} was saved by a later release of Gearline. Upgrade, or save it again.")
    if late := sorted(options.keys() - inspect.signature(load).parameters.keys()):
        raise InvalidOption(f"{repository.name} is compiled already, so `{late[0]}` cannot apply.", option=late[0])
    return load(repository.path(MODEL), **options), repository.setting(MANIFEST, "settings", dict) or {}
