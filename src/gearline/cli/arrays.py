"""Gathers a run's feeds from the command line, makes up those that are missing, and writes its outputs."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gearline.api.info import ValueInfo
from gearline.api.model import Model
from gearline.cli.flags import FeedFlags, assignments
from gearline.cli.input_files import named_arrays, one_array
from gearline.cli.output import notice
from gearline.errors import InvalidInput, InvalidOption, OutOfMemory
from gearline.program.abi import NUMBER_TOKENS
from gearline.runtime.arrays import Array
from gearline.system.writing import saving
from gearline.validation import unknown_name

_ONLY_INPUT = ""  # stands for the name in `-i FILE`, until the model is known


def given_feeds(flags: FeedFlags) -> dict[str, Any]:
    """The feeds in files. Commands read them before they compile, so that a mistyped path costs no wait."""
    feeds: dict[str, Any] = {}
    if flags.inputs:
        feeds.update(named_arrays(flags.inputs, f"Pass it as -i NAME={flags.inputs}."))
    lone = flags.input[0] if flags.input and len(flags.input) == 1 else ""
    if "=" in lone and os.path.isfile(lone):  # noqa: PTH113
        return feeds | {_ONLY_INPUT: lone}  # only the model's inputs tell whether this is NAME=FILE
    if "=" not in lone and (Path(lone).suffix or os.path.isfile(lone)):  # noqa: PTH113
        return feeds | {_ONLY_INPUT: one_array(Path(lone))}
    paths = assignments("--input", flags.input, Path, "x=x.npy")
    return feeds | {name: one_array(path) for name, path in paths.items()}


def completed(given: Mapping[str, Any], flags: FeedFlags, model: Model, *, values_matter: bool) -> dict[str, Any]:
    """Adds made-up feeds for the missing inputs: if `flags` asks, or unasked if the values do not matter."""
    feeds = dict(given)
    required = [
        value.name
        for value in model.inputs
        if value.name not in model.program.defaults and not value.onnx_type.startswith("optional")
    ]
    if isinstance(text := feeds.get(_ONLY_INPUT), str):
        name, _, path = feeds.pop(_ONLY_INPUT).partition("=")
        is_named = any(value.name == name for value in model.inputs)
        feeds[name if is_named else _ONLY_INPUT] = one_array(Path(path if is_named else text))
    if _ONLY_INPUT in feeds:
        if len(required) != 1:
            raise InvalidOption(f"--input takes a value such as x=x.npy here, since the model needs {required}.")
        feeds[required[0]] = feeds.pop(_ONLY_INPUT)
    lengths = assignments("--length", flags.length, int, "sequence=128")
    named = [dim for value in model.inputs for dim in value.shape or () if isinstance(dim, str)]
    for dim, length in lengths.items():
        if dim not in named:
            raise InvalidOption(f"{unknown_name('dim', dim, named)} Its dims are {sorted(set(named))}.")
        if length < 0:
            raise InvalidOption(f"--length {dim} must not be negative, and is {length}.")

    missing = []
    for value in model.inputs:
        if value.name in feeds:
            array = feeds[value.name] = _with_true_dtype(feeds[value.name], value)
            lengths |= {dim: n for dim, n in zip(value.shape or (), array.shape, strict=False) if isinstance(dim, str)}
        elif value.name in required:
            missing.append(value)
    if missing and not flags.random and not flags.length:
        if given:
            return feeds  # the run names what is missing
        if values_matter:
            names = [value.name for value in missing]
            raise InvalidInput(f"The model needs the inputs {names}. Use --inputs, -i or --random.")

    defaults = {dim: min(max(1, low), high) for dim, (low, high) in model.program.ranges.items()}
    defaults |= dict(*model.program.gears.extremes(lengths)[:1])
    generator = np.random.default_rng(0)
    # Zeros in a mask would hide work from a timing.
    least = int(any(task.kind == NUMBER_TOKENS for task in model.info.tasks))
    for value in missing:
        feeds[value.name] = _made_up(value, defaults | lengths, least, generator)
    if missing:
        notice("note: made up " + ", ".join(f"{value.name} {list(feeds[value.name].shape)}" for value in missing))
    return feeds


def tensors(outputs: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """Each output as arrays: a sequence's or a map's items are NAME/KEY, and an empty optional has none."""
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from tensors({f"{name}/{key}": item for key, item in items})
        elif value is not None:
            array = np.asarray(value)
            yield name, array.astype(str) if array.dtype == object else array


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """As `np.savez`, which would take an output named "file" for its own parameter."""
    with saving(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # The format has no names for ml_dtypes' types, so those are stored as raw bytes.
                stored = array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == 2 else array
                np.save(member, stored, allow_pickle=False)


def _with_true_dtype(array: Array, value: ValueInfo) -> Array:
    if value.dtype is not None and value.dtype.isbuiltin == 2 and array.dtype == f"V{value.dtype.itemsize}":
        return array.view(value.dtype)
    return array


def _made_up(value: ValueInfo, lengths: Mapping[str, int], least: int, generator: np.random.Generator) -> Array:
    """A random input. Floats are normally distributed; integers are `least` or 1, which suits indices and masks."""
    if value.dtype is None or value.shape is None:
        raise InvalidInput(f"Input {value.name!r} is not a tensor of known rank, so it cannot be made up.")
    shape = [lengths.get(dim, 1) if isinstance(dim, str) else dim for dim in value.shape]
    try:
        if value.dtype == object:
            return np.full(shape, "text", object)
        if value.dtype == bool or "int" in value.dtype.name:
            return generator.integers(least, 2, shape, np.int8).astype(value.dtype)
        return generator.standard_normal(shape, np.float32).astype(value.dtype)
    except (MemoryError, ValueError):
        raise OutOfMemory(f"Input {value.name!r} of shape {shape} needs more memory than there is.") from None
