"""Gets a model from whatever the command line names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import gearline
from gearline.cli.flags import CompileFlags
from gearline.cli.output import notice, progress
from gearline.errors import InvalidOption

if TYPE_CHECKING:
    from gearline.api.model import Model
    from gearline.cli.atc import AtcFlags
    from gearline.program.record import Program


def is_compiled(source: str) -> bool:
    from gearline.program import file  # it needs NumPy, which `--help` does not

    return file.is_compiled(source)


def refuse_compiled(source: str, alternative: str = "") -> None:
    if is_compiled(source):
        raise InvalidOption(f"{source} is a .gear file, which is compiled already. Name the ONNX model{alternative}.")


def compile_onnx(
    source: str, flags: CompileFlags, threads: int | None = None, atc: AtcFlags | None = None
) -> tuple[Model, dict[str, float]]:
    """Compiles a model, and gives it with the seconds of each stage. There are none if it came from the cache."""
    from gearline.diagnostics import compile_times

    refuse_compiled(source)
    options = merged_options(flags.options(), atc.options(source, flags.outputs) if atc else {})
    with flags.encrypting(), progress("Compiling") as watcher, compile_times(watcher) as stages:
        model = gearline.compile(source, threads=threads, **options)
    if nodes := model.info.host_nodes:
        notice(f"note: nodes that run in Python: {len(nodes)}, starting with {nodes[0]!r}. `gearline check` says why.")
    return model, stages


def merged_options(own: dict[str, Any], atc: dict[str, Any]) -> dict[str, Any]:
    merged = own | atc
    for name in sorted(own.keys() & atc.keys()):
        ours, theirs = own[name], atc[name]
        if name in ("disable", "keep_precision"):
            merged[name] = list(dict.fromkeys(ours + theirs))
        elif isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys().isdisjoint(theirs):
            merged[name] = ours | theirs
        elif ours != theirs:
            raise InvalidOption(f"The option {name} is given by both Gearline's flags and atc's. Leave out one.")
    return merged


def open_model(source: str, flags: CompileFlags, threads: int | None) -> tuple[Model, dict[str, float]]:
    """As `compile_onnx`, but for a `.gear` file too."""
    if not is_compiled(source):
        return compile_onnx(source, flags, threads)
    _refuse_options(source, flags)
    return gearline.load(source, threads=threads, key=flags.key), {}


def open_program(source: str, flags: CompileFlags, *, mmap: bool = False) -> Program:
    """The program of an ONNX model or a `.gear` file, which may be for another processor."""
    from gearline.program import file

    if not is_compiled(source):
        return compile_onnx(source, flags)[0].program
    _refuse_options(source, flags)
    return file.load(source, mmap=mmap, key=flags.key)


def _refuse_options(source: str, flags: CompileFlags) -> None:
    if given := flags.given():
        advice = " For the lengths of made-up inputs, use --length." if flags.dim else ""
        raise InvalidOption(f"{source} is compiled already, so {', '.join(given)} cannot apply to it.{advice}")
