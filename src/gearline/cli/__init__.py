"""The `gearline` command. Its modules import NumPy and the compiler only when a command needs them."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import gearline
from gearline.cli import bench, cache, check, compare, compile, export, generate, inspect, profile, run, serve
from gearline.cli.output import escape_what_cannot_be_encoded, notice, show_json
from gearline.lazy import needs_compiler

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (
    compile.compile,
    run.run,
    bench.bench,
    inspect.inspect,
    check.check,
    profile.profile,
    compare.compare,
    export.export,
    generate.generate,
    serve.serve,
):
    app.command(no_args_is_help=True)(_command)
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gearline {gearline.__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compiles ONNX models to machine code, and runs them.

    Example: gearline compile model.onnx -o model.gear && gearline run model.gear --random
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 on success, 1 on an error, and 2 on a command line that cannot be parsed."""
    escape_what_cannot_be_encoded()
    try:
        with warnings.catch_warnings(), needs_compiler("This command"):
            warnings.showwarning = lambda message, *place, **more: notice(f"note: {message}")
            app(arguments, prog_name="gearline", windows_expand_args=False)  # % and $ may be in a name
    except gearline.Error as error:
        if "--json" in (sys.argv[1:] if arguments is None else arguments):
            show_json({"error": error.to_dict()})
        if isinstance(error, gearline.InternalError):
            raise  # not the user's mistake, and a report of it needs the traceback
        notice(f"error: {error}")
        sys.exit(1)
