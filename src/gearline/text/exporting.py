"""Gives ONNX files to a repository that has only PyTorch weights. They are exported once, and then cached."""

from __future__ import annotations

import hashlib
import json
from importlib import metadata
from pathlib import Path

from gearline.compiler.model_cache import package_digest
from gearline.compiler.progress import report, shown
from gearline.errors import InvalidModel
from gearline.pytorch.cache import export_cache
from gearline.text.repository import Repository

_WEIGHTS = "model.safetensors", "pytorch_model.bin"
_EXPORTERS = "torch", "transformers", "onnxscript"
_THREE_PARTS = "encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"


def with_onnx(repository: Repository, task: str) -> Repository:
    """`task` is "embed", "score" or "decode". With a hit in the cache, PyTorch is not even imported."""
    if any(name.endswith(".onnx") for name in repository.files) or not (names := _weight_files(repository)):
        return repository
    versions, settings = _versions(repository), repository.json("config.json", dict)
    has_parts = task == "decode" and bool(settings.get("is_encoder_decoder"))
    task, parts = ("encode and decode", _THREE_PARTS) if has_parts else (task, ("model.onnx",))
    files, cache = [repository.path(name) for name in names], export_cache()
    recipe = json.dumps([package_digest(), versions, task, settings, digests := _digests(files)], sort_keys=True)
    keys = [hashlib.sha256(f"{recipe} {part}".encode()).hexdigest() for part in parts]
    if not all(map(cache.find, keys)):
        from gearline.onnx_io.saving import serialised_parts
        from gearline.pytorch.text_models import export_text_model

        cache.trim(sum(path.stat().st_size for path in files))  # now, since later one part could evict another
        with shown(f"Exporting {repository.name}"):
            report("export from PyTorch")
            for key, source in zip(keys, export_text_model(repository.name, settings, files, task), strict=True):
                cache.store(key, serialised_parts(source))
        if _digests(files) != digests:
            for key in keys:
                cache.path(key).unlink(missing_ok=True)
            raise InvalidModel(f"The weights of {repository.name} changed while they were exported. Try again.")
    return repository.with_files(dict(zip(parts, map(cache.path, keys), strict=True)))


def _weight_files(repository: Repository) -> list[str]:
    """One file, or the shards that its index lists."""
    for name in _WEIGHTS:
        if name in repository.files:
            return [name]
        if shards := repository.setting(f"{name}.index.json", "weight_map", dict):
            return sorted(set(map(str, shards.values())))
    return []


def _versions(repository: Repository) -> list[str]:
    try:
        return [metadata.version(package) for package in _EXPORTERS]
    except metadata.PackageNotFoundError as error:
        raise InvalidModel(
            f"{repository.name} has no ONNX file. It has only PyTorch weights, whose export needs the package "
            f"{error.name}. Install Gearline with the extra 'torch'."
        ) from None


def _digests(files: list[Path]) -> list[str]:
    digests = []
    for path in files:
        try:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise InvalidModel(f"The weights in {path} cannot be read: {error}.", path=path) from error
    return digests
