"""Checkpoints: safetensors files with the variables by their names, and a description of the model in the metadata."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping

import safetensors

from gearline.errors import InvalidFile
from gearline.graph.dtypes import Array, is_float
from gearline.onnx_io.source import Source
from gearline.system.writing import PathLike, checked_path, saving
from gearline.train.collectives import as_bytes

_KEY, _VERSION = "gearline.checkpoint", 1
_MOST_SHOWN = 12
_KINDS = {"f": "F", "i": "I", "u": "U"}
_NAMED_TYPES = {"bool": "BOOL", "bfloat16": "BF16"}

Facts = Mapping[str, str]


def _checksum(arrays: Iterable[Array]) -> str:
    total = 0
    for x in arrays:
        total = zlib.crc32(as_bytes(x).data, total)
    return f"{total:08x}"


def facts_of(source: Source, variables: Iterable[str], parts: Iterable[str]) -> Facts:
    """Facts that tell this model from others whose variables have the same types. `parts` has each part's kind."""
    graph, changing = source.model.graph, set(variables)
    facts = {f"the number of {kind}": str(count) for kind, count in Counter(parts).items()}
    for tensor in graph.initializer:
        if tensor.name not in changing and is_float((x := source.array(tensor)).dtype):
            facts[f"the checksum of the constant {tensor.name!r}"] = _checksum([x])
    return facts


def save(path: PathLike, tensors: Mapping[str, Array], facts: Facts) -> None:
    about = {"version": _VERSION, "model": facts, "checksum": _checksum(tensors[name] for name in sorted(tensors))}
    # The library writes only to a path, or else to two more copies in memory. The widest types go first, to be aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    entries: dict[str, object] = {"__metadata__": {_KEY: json.dumps(about)}}
    end = 0
    for name, x in ordered:
        dtype = _NAMED_TYPES.get(x.dtype.name) or f"{_KINDS[x.dtype.kind]}{8 * x.itemsize}"
        entries[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": [end, end := end + x.nbytes]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with saving(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(as_bytes(x).data for _, x in ordered)


def load(path: PathLike, like: Mapping[str, Array], facts: Facts) -> dict[str, Array]:
    """Reads a checkpoint's tensors, which must have the names and types of `like`."""
    try:
        with safetensors.safe_open(checked_path(path), "numpy") as file:
            if (text := (file.metadata() or {}).get(_KEY)) is None:
                raise InvalidFile(f"{path} is a safetensors file, but not a checkpoint that a trainer has saved.")
            about = json.loads(text)
            if about["version"] != _VERSION:
                raise InvalidFile(
                    f"{path} has checkpoint version {about['version']}, but this release reads {_VERSION}."
                )
            tensors: dict[str, Array] = {name: file.get_tensor(name) for name in sorted(file.keys())}
            saved, checksum = _types(tensors) | dict(about["model"]), about["checksum"]
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InvalidFile(f"{path} cannot be read as a checkpoint: {error}.") from error
    if _checksum(tensors.values()) != checksum:
        raise InvalidFile(f"{path} is damaged: its tensors do not have the checksum that was saved with them.")
    if differences := _differences(saved, _types(like) | dict(facts)):
        more = [f"and {len(differences) - _MOST_SHOWN} more"] * (len(differences) > _MOST_SHOWN)
        lines = "".join(f"\n  {line}" for line in (*differences[:_MOST_SHOWN], *more))
        raise InvalidFile(f"{path} is a checkpoint of another model, optimizer or choice of weights:{lines}")
    return tensors


def _types(tensors: Mapping[str, Array]) -> dict[str, str]:
    return {repr(name): f"{x.dtype}{list(x.shape)}" for name, x in tensors.items()}


def _differences(saved: Facts, own: Facts) -> list[str]:
    return [
        f"{subject} is {saved.get(subject, 'absent')} in the file, and {own.get(subject, 'absent')} here"
        for subject in {**own, **saved}
        if saved.get(subject) != own.get(subject)
    ]
