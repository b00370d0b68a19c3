"""`gearline export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gearline.cli.flags import AnyModel, CompileFlags, Json, with_groups
from gearline.cli.models import open_program
from gearline.cli.output import say, show_json, size_text
from gearline.cli.overwriting import refuse_to_overwrite


@with_groups
def export(
    source: AnyModel,
    flags: CompileFlags,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")] = Path(),
    name: Annotated[str | None, typer.Option(help="Of the files and C functions. By default, the model's.")] = None,
    as_json: Json = False,
) -> None:
    """Write an object file, weights and a header, with which a C program runs the model without Python.

    Example: gearline export model.onnx -o build --name model --target x86-64-v3
    """
    from gearline import export as exporting

    name = exporting.default_name(Path(source).stem) if name is None else name
    exporting.check_name(name)
    refuse_to_overwrite([output / f"{name}.{suffix}" for suffix in exporting.SUFFIXES], source, flags.files())
    program = open_program(source, flags)
    sizes = {str(path): path.stat().st_size for path in exporting.export(program, output, name)}
    if as_json:
        show_json({"name": name, "target": program.target, "files": sizes})
        return
    say(f"Wrote {', '.join(f'{path} ({size_text(size)})' for path, size in sizes.items())} for {program.target}.")
