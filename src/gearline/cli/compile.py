"""`gearline compile`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from gearline.cli.atc import AtcFlags
from gearline.cli.flags import ONNX_MODEL, CompileFlags, Json, with_groups
from gearline.cli.models import compile_onnx, merged_options, refuse_compiled
from gearline.cli.output import progress, say, show_json, show_table, size_text
from gearline.cli.overwriting import refuse_to_overwrite
from gearline.errors import InvalidFile


@with_groups
def compile(
    flags: CompileFlags,
    atc: AtcFlags,
    source: Annotated[str | None, typer.Argument(metavar="MODEL", help=ONNX_MODEL)] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, the model's name with .gear.")
    ] = None,
    times: Annotated[bool, typer.Option("--times", help="Show the time of each stage.")] = False,
    as_json: Json = False,
) -> None:
    """Compile an ONNX model to a .gear file.

    Example: gearline compile model.onnx -o model.gear --dim batch=1 --dim sequence=1:512
    """
    if [source, atc.model, atc.singleop].count(None) != 2:
        raise typer.BadParameter("Name the model once: as the argument, or with --model or --singleop.")
    if atc.singleop is not None:
        _compile_single_ops(Path(atc.singleop), output or Path(), flags, atc, as_json)
        return
    source = source or atc.model or ""
    if output and atc.given and output.suffix != ".gear":  # atc adds the suffix
        output = Path(f"{output}.gear")
    output = output or Path(f"{Path(source).stem}.gear")
    if not output.parent.is_dir():  # now, rather than after a long compile
        raise InvalidFile(f"{output} cannot be written: there is no folder {output.parent}.")
    refuse_compiled(source)
    refuse_to_overwrite([output], source, flags.files() + atc.files())
    start = time.perf_counter()
    model, stages = compile_onnx(source, flags, atc=atc)
    model.save(output, key=flags.key)
    seconds, size, info = time.perf_counter() - start, output.stat().st_size, model.info
    if as_json:
        contents = {"target": info.target, "tasks": len(info.tasks), "host_nodes": info.host_nodes}
        show_json({"path": str(output), "bytes": size, **contents, "seconds": seconds, "stages": stages})
        return
    if times:
        show_stages(stages)
    say(f"Wrote {output} in {seconds:.1f} s: {size_text(size)}, {len(info.tasks)} tasks for {info.target}.")


def _compile_single_ops(path: Path, folder: Path, flags: CompileFlags, atc: AtcFlags, as_json: bool) -> None:
    """Writes a file for each operator of the list, once all have compiled."""
    from gearline.cli.singleop import compile_list
    from gearline.system.writing import made_folder

    with flags.encrypting(), progress("Compiling"):
        models = compile_list(path, merged_options(flags.options(), atc.options("", None)))
    paths = [folder / name for name in models]
    refuse_to_overwrite(paths, str(path), flags.files())
    made_folder(folder)
    for written, model in zip(paths, models.values(), strict=True):
        model.save(written, key=flags.key)
        if not as_json:
            say(f"Wrote {written}: ({', '.join(x.name for x in model.inputs)}) for {model.info.target}.")
    if as_json:
        show_json({"files": {str(written): written.stat().st_size for written in paths}})


def show_stages(stages: dict[str, float]) -> None:
    whole = sum(stages.values())
    rows = [{"stage": stage, "s": f"{took:.3f}", "share": f"{took / whole:.1%}"} for stage, took in stages.items()]
    show_table(rows, left=["stage"])
