"""`gearline compare`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import gearline
from gearline.cli.flags import CompileFlags, FeedFlags, Json, OnnxModel, Threads, with_groups
from gearline.cli.models import refuse_compiled
from gearline.cli.output import progress, say, shape_text, show_json, show_table

if TYPE_CHECKING:
    from gearline.diagnostics.comparison import Difference

DIFFERS = 3  # the exit status; 1 and 2 are for errors


@with_groups
def compare(
    source: OnnxModel,
    feeding: FeedFlags,
    flags: CompileFlags,
    max_error: Annotated[float | None, typer.Option(help="By default 0.001, or more with lowered precision.")] = None,
    compiled: Annotated[Path | None, typer.Option(metavar="FILE.gear", help="Check this file against MODEL.")] = None,
    find_pass: Annotated[bool, typer.Option(help="Switch passes off, to find the one at fault.")] = True,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Compare the compiled model with its unoptimised meaning, layer by layer. Exits with 3 if they differ.

    Example: gearline compare model.onnx --inputs inputs.npz --precision int8
    """
    from gearline.cli import arrays
    from gearline.compiler.progress import watching
    from gearline.diagnostics import comparison

    refuse_compiled(source, f", and add --compiled {source}")
    feeds, options = arrays.given_feeds(feeding), flags.options()
    with flags.encrypting(), progress("Comparing") as watcher, watching(watcher):
        if compiled:
            model = gearline.load(compiled, threads=threads, key=flags.key)
        else:
            options = comparison.repeatable(options | {"threads": threads})
            model = gearline.compile(source, **options)
        feeds = arrays.completed(feeds, feeding, model, values_matter=True)
        result = comparison.compared(model, source, feeds, options, max_error, find_pass=find_pass and not compiled)

    if as_json:
        report = vars(result) | {"first": result.first and _as_json(result.first)}
        show_json(report | {"layers": [_as_json(layer) for layer in result.layers]})
    else:
        rows = [
            {
                "layer": layer.layer or f"output {layer.tensor}",
                "type": layer.op_type,
                "shape": shape_text(layer.shape),
                "error": f"{layer.error:.2e}",
                "cosine": f"{layer.cosine:.6f}",
                "": "over" if layer.is_over else "",
            }
            for layer in result.layers
        ]
        show_table(rows, left=["layer", "type", "shape", ""])
        say(str(result))
    if result.first:
        raise typer.Exit(DIFFERS)


def _as_json(layer: Difference) -> dict[str, Any]:
    """A layer's fields, with None for an infinite error, since JSON has no infinity."""
    return vars(layer) | {"error": layer.error if math.isfinite(layer.error) else None}
