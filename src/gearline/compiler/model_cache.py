"""Keeps whole compiled models in a folder, each named by a hash of all that decides its contents.

This module imports ONNX only when the model's own bytes name no entry, and never imports the rest of the compiler.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import operator
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from gearline import errors, plugins
from gearline.errors import InvalidFile, InvalidModel, InvalidOption
from gearline.images import AippFile, Image
from gearline.onnx_io import hub
from gearline.program import file
from gearline.program.record import Program
from gearline.system.cpus import usable_cpus
from gearline.system.disk_cache import ModelCache, model_cache
from gearline.target import find_target

if TYPE_CHECKING:
    import onnx

Given: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


def cached_program(folder: object, source: Given, options: Mapping[str, Any], build: Callable[[], Program]) -> Program:
    """The stored program for this source and these options of `compile`, or else what `build` makes of them."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or os.path.isfile(folder):  # noqa: PTH113
        raise InvalidOption(
            f"cache must be the path of a folder, or None, not {folder!r}.", option="cache", given=folder
        )
    cache = model_cache(Path(folder).expanduser())
    if (own_key := _own_key(source, options)) is None:
        return build()
    # A model without external data is stored under the key of its own bytes, which takes no parsing to find.
    if program := _read(cache, own_key):
        return program
    if (key := _whole_key(source, own_key)) is None:
        return build()
    if key != own_key and (program := _read(cache, key)):
        return program
    program = build()
    if _own_key(source, options) == own_key and _whole_key(source, own_key) == key:  # no file changed meanwhile
        _write(cache, key, program)
    return program


def _read(cache: ModelCache, key: str) -> Program | None:
    with suppress(InvalidFile):
        program = file.load(cache.path(key), threads=usable_cpus(), key=cache.cipher_key(key))
        file.kept_source(program)  # a damaged entry must be compiled again, and not fail a later save
        cache.mark_used(key)
        return program
    return None


def _write(cache: ModelCache, key: str, program: Program) -> None:
    try:
        cache.trim(cache.write_file(key, file.parts(program, cache.cipher_key(key))))
    except InvalidFile as error:
        warnings.warn(f"The compiled model could not be cached: {error}", RuntimeWarning, stacklevel=4)


def _own_key(source: Given, options: Mapping[str, Any]) -> str | None:
    """None for a source that can be read only once, and for what the compiler will refuse with a better message."""
    target = dataclasses.asdict(find_target(str(options["target"])))
    try:
        decisive = [package_digest(), target, options, sorted(plugins.replaced)]
        recipe = json.dumps(decisive, sort_keys=True, default=_for_json)
    except (TypeError, ValueError):
        return None
    contents = _contents_digest(source)
    return contents and hashlib.sha256(f"{contents} {recipe}".encode()).hexdigest()


def _whole_key(source: Given, own_key: str) -> str | None:
    """The key with the external data counted. None if the model calls a user's code, which no hash can follow."""
    from gearline.onnx_io.custom import is_registered
    from gearline.onnx_io.order import domain_of, walk
    from gearline.onnx_io.source import is_saved_stage, read_model
    from gearline.onnx_io.stored import external_tensors

    if is_saved_stage(source):  # it, too, may call a user's code
        return None
    parsed = read_model(source)
    nodes = (node for owner in (parsed.model.graph, *parsed.model.functions) for node in walk(owner.node))
    if any(is_registered(domain_of(node), node.op_type) for node in nodes):
        return None
    try:
        files = parsed.external_files(external_tensors(parsed.model))
    except InvalidModel:  # for the compiler to judge, which may have no need of that file
        return None
    digests = [hashlib.sha256(contents).hexdigest() for contents in files]
    return hashlib.sha256(" ".join([own_key, *digests]).encode()).hexdigest() if digests else own_key


def _contents_digest(source: Any) -> str | None:
    if isinstance(source, bytes | bytearray):
        return hashlib.sha256(source).hexdigest()
    if isinstance(source, str | os.PathLike):
        path = remote.fetch() if (remote := hub.HubFile.of(source)) else Path(source)
        with suppress(OSError):
            if path.is_file():
                with path.open("rb") as contents:
                    return hashlib.file_digest(contents, "sha256").hexdigest()
        return None
    from google.protobuf.message import EncodeError, Message

    from gearline.onnx_io.source import Source

    with suppress(EncodeError, ValueError):  # a proto of over 2 GB has no bytes
        if isinstance(source, Source):
            return source.digest()
        if isinstance(source, Message):
            return hashlib.sha256(source.SerializeToString(deterministic=True)).hexdigest()
    return None


def _for_json(value: Any) -> object:
    if isinstance(value, Image | AippFile):
        return [type(value).__name__, vars(value)]
    if isinstance(value, frozenset):
        return {"set": sorted(value)}
    return dict(value) if isinstance(value, Mapping) else {"index": operator.index(value)}


@functools.cache
def package_digest() -> str:
    """Covers the version, and also the changes between two commits that have the same one."""
    root, digest = Path(errors.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")) or sorted(root.rglob("*.pyc")):
        digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()
