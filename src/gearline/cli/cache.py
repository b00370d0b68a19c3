"""`gearline cache`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gearline.cli.flags import Json
from gearline.cli.output import say, show_json, show_table, size_text

if TYPE_CHECKING:
    from gearline.system.disk_cache import DiskCache, Entry

app = typer.Typer(no_args_is_help=True)


@app.callback()
def _overview() -> None:
    """Show, fill or empty the caches of kernels, models, tuning results and exports.

    Example: gearline cache info
    """


@app.command()
def info(as_json: Json = False) -> None:
    """Show each cache's entries, size, limit and folder.

    Example: gearline cache info --json
    """
    report = {name: _describe(cache, cache.entries()) for name, cache in _caches().items()}
    if as_json:
        show_json(report)
        return
    rows = [
        {"cache": name, "entries": x["entries"], "size": size_text(x["bytes"]), "limit": size_text(x["limit"])}
        | {"folder": x["folder"]}
        for name, x in report.items()
    ]
    show_table(rows, left=["cache", "folder"])


@app.command()
def add(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="ONNX files.")], as_json: Json = False
) -> None:
    """Compile models for this processor, so that their first sessions in gearline.compat start at once.

    Example: gearline cache add model.onnx
    """
    from gearline.api.create import compile
    from gearline.system.disk_cache import model_cache

    for path in models:
        compile(path, cache=model_cache().folder).close()
        if not as_json:
            say(f"Added {path}.")
    if as_json:
        show_json({"added": list(map(str, models))})


@app.command()
def clear(as_json: Json = False) -> None:
    """Remove the entries that Gearline wrote. Other files in those folders stay.

    Example: gearline cache clear --json
    """
    report = {name: _describe(cache, cache.clear()) for name, cache in _caches().items()}
    if as_json:
        show_json(report)
        return
    count, size = (sum(x[key] for x in report.values()) for key in ("entries", "bytes"))
    say(f"Removed {count} {'entry' if count == 1 else 'entries'}, {size_text(size)}.")


def _caches() -> dict[str, DiskCache]:
    from gearline.pytorch.cache import export_cache
    from gearline.system.disk_cache import kernel_cache, model_cache, tuning_cache

    return {"kernels": kernel_cache(), "models": model_cache(), "tuning": tuning_cache(), "exports": export_cache()}


def _describe(cache: DiskCache, entries: list[Entry]) -> dict[str, Any]:
    size = sum(entry.size for entry in entries)
    return {"folder": str(cache.folder), "entries": len(entries), "bytes": size, "limit": cache.limit}
