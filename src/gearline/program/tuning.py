"""A file of tuning results, which carries them to another machine."""

from __future__ import annotations

import json
import os
from pathlib import Path

from gearline.errors import InvalidFile, InvalidOption
from gearline.program.record import Program
from gearline.system.writing import saving

_FORMAT = "gearline tuning 1"
_LARGEST = 16 << 20


def save_tuning(program: Program, path: str | os.PathLike[str]) -> None:
    if program.options.tuning is None:
        raise InvalidOption("The model has no tuning results. Compile it with tune=True, or --tune.", option="tune")
    record = {"format": _FORMAT, "target": program.target, "choices": program.options.tuning}
    with saving(path) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


def read_tuning(path: str | os.PathLike[str]) -> dict[str, str]:
    """The variant for each site. These are only names: one that a pass does not offer is never used."""
    try:
        with Path(path).open("rb") as file:
            record = json.loads(file.read(_LARGEST))
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidFile(f"{path} cannot be read as tuning results: {reason}.", path=path) from None
    choices = record.get("choices") if isinstance(record, dict) and record.get("format") == _FORMAT else None
    if not (isinstance(choices, dict) and all(isinstance(variant, str) for variant in choices.values())):
        raise InvalidFile(f"{path} does not hold tuning results in a form that this release reads.", path=path)
    return choices
