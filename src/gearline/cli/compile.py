"""`gearline compile`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated, Any

import typer

import gearline
from gearline.cli.atc import AtcFlags
from gearline.cli.flags import ONNX_MODEL, CompileFlags, Json, with_groups
from gearline.cli.models import compile_onnx, merged_options, refuse_compiled
from gearline.cli.output import progress, say, show_json, show_table, size_text
from gearline.cli.overwriting import refuse_to_overwrite
from gearline.errors import InvalidFile, InvalidOption


@with_groups
def compile(
    flags: CompileFlags,
    atc: AtcFlags,
    source: Annotated[str | None, typer.Argument(metavar="MODEL", help=f"{ONNX_MODEL} Or a saved stage.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, the model's name with .gear.")
    ] = None,
    stop_after: Annotated[
        str | None, typer.Option(metavar="import|PASS|optimise", help="Write a stage, to be compiled further later.")
    ] = None,
    save_tuning: Annotated[Path | None, typer.Option(metavar="FILE", help="Write what --tune has found.")] = None,
    times: Annotated[bool, typer.Option("--times", help="Show the time of each stage.")] = False,
    as_json: Json = False,
) -> None:
    """Compile an ONNX model to a .gear file.

    Example: gearline compile model.onnx -o model.gear --dim batch=1 --dim sequence=1:512
    """
    if [source, atc.model, atc.singleop].count(None) != 2:
        raise typer.BadParameter("Name the model once: as the argument, or with --model or --singleop.")
    if atc.singleop is not None and (stop_after or save_tuning):
        raise InvalidOption("--stop-after and --save-tuning are for one model, and not for --singleop.")
    if stop_after is not None and (save_tuning or flags.key_file):
        raise InvalidOption("--stop-after excludes --save-tuning, and --key-file, since a stage is never encrypted.")
    if atc.singleop is not None:
        _compile_single_ops(Path(atc.singleop), output or Path(), flags, atc, as_json)
        return
    source = source or atc.model or ""
    suffix = ".gear" if stop_after is None else ".stage"
    if output and atc.given and output.suffix != suffix:  # atc adds the suffix
        output = Path(f"{output}{suffix}")
    output = output or Path(f"{Path(source).stem}{suffix}")
    for path in filter(None, (output, save_tuning)):
        if not path.parent.is_dir():  # now, rather than after a long compile
            raise InvalidFile(f"{path} cannot be written: there is no folder {path.parent}.", path=path)
    if save_tuning and save_tuning.resolve() == output.resolve():
        raise InvalidOption(f"--output and --save-tuning both name {output}. Give each a file of its own.")
    refuse_compiled(source)
    refuse_to_overwrite([output, save_tuning], source, flags.files() + atc.files())
    if stop_after is not None:
        _save_stage(
            source,
            output,
            stop_after,
            merged_options(flags.options(), atc.options(source, flags.outputs)),
            times,
            as_json,
        )
        return
    start = time.perf_counter()
    model, stages = compile_onnx(source, flags, atc=atc)
    model.save(output, key=flags.key)
    if save_tuning:
        model.save_tuning(save_tuning)
    seconds, size, info = time.perf_counter() - start, output.stat().st_size, model.info
    if as_json:
        contents = {"target": info.target, "tasks": len(info.tasks), "host_nodes": info.host_nodes}
        show_json({"path": str(output), "bytes": size, **contents, "seconds": seconds, "stages": stages})
        return
    if times:
        show_stages(stages)
    say(f"Wrote {output} in {seconds:.1f} s: {size_text(size)}, {len(info.tasks)} tasks for {info.target}.")


def _save_stage(source: str, output: Path, after: str, options: dict[str, Any], times: bool, as_json: bool) -> None:
    from gearline.diagnostics import compile_times

    with progress("Compiling") as watcher, compile_times(watcher) as stages:
        gearline.save_stage(source, output, after=after, **options)
    size = output.stat().st_size
    if as_json:
        show_json({"path": str(output), "bytes": size, "after": after, "stages": stages})
        return
    if times:
        show_stages(stages)
    say(f"Wrote {output} after {after}: {size_text(size)}. Go on with `gearline compile {output}`.")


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
