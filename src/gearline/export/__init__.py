"""Turns a compiled model into an object file, its weights and a header, for C programs."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from gearline.errors import InvalidOption, Unsupported
from gearline.export.header import header, identifier
from gearline.export.library import library
from gearline.program.record import Program
from gearline.system.writing import made_folder, saving_together

SUFFIXES = ("h", "o", "weights")

_TAKEN = ("gearline", "iconv", "mq", "sem", "shm")  # NAME_open is the C library's, or NAME_model the header's own


def default_name(stem: str) -> str:
    name = identifier(stem).strip("_") or "model"
    return name if name[0].isalpha() and name not in _TAKEN else f"model_{name}"


def check_name(name: str) -> None:
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) or name in _TAKEN:
        raise InvalidOption(
            f"The name starts the names of C functions, so {name!r} will not do. Use a letter and then letters, "
            f"digits or _, and none of {', '.join(_TAKEN)}."
        )


def export(program: Program, folder: Path, name: str) -> list[Path]:
    """Writes NAME.h, NAME.o and NAME.weights, and gives their paths."""
    check_name(name)
    if program.system != "linux":
        raise Unsupported(
            "An export is an object file for Linux, and this model is compiled for Windows. "
            "Name a target that ends in -linux, such as x86-64-v3-linux."
        )
    if obstacles := _obstacles(program):
        raise Unsupported("\n- ".join(["The model cannot run without Python, so it cannot be exported:", *obstacles]))
    weights = program.weights
    digest = hashlib.sha256(program.image.code + program.plan + program.context)
    digest.update(weights)
    stamp = digest.digest()  # ends the weights, so that the code can tell its own
    contents: list[list[bytes | memoryview]] = [
        [header(program, name, weights.nbytes + len(stamp)).encode()],
        [library(program, name, stamp)],
        [weights, stamp],
    ]
    paths = [folder / f"{name}.{suffix}" for suffix in SUFFIXES]
    made_folder(folder)
    with saving_together(paths) as files:
        for file, parts in zip(files, contents, strict=True):
            file.writelines(parts)
    return paths


def _obstacles(program: Program) -> list[str]:
    found = [
        f"Node {call.nodes[0]!r} is compiled on first use. The options shapes, dims or freeze may settle it."
        if call.mode == "specialise"
        else f"Node {call.nodes[0]!r} runs on the host engine. `gearline check` says why."
        for call in program.host_calls
    ]
    for role, slots in ("Input", program.inputs), ("Output", program.outputs):
        found += [
            f"{role} {slot.name!r} is not a numeric tensor of known rank." for slot in slots if slot.extents is None
        ]
    return list(dict.fromkeys(found))
