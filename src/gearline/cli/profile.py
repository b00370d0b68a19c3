"""`gearline profile`."""

from __future__ import annotations

import dataclasses
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gearline.cli.compile import show_stages
from gearline.cli.flags import AnyModel, CompileFlags, FeedFlags, Json, Threads, with_groups
from gearline.cli.models import open_model
from gearline.cli.output import progress, say, show_json, show_table
from gearline.cli.overwriting import refuse_to_overwrite


class Grouping(StrEnum):
    TASK = "task"
    KERNEL = "kernel"
    KIND = "kind"


@with_groups
def profile(
    source: AnyModel,
    feeding: FeedFlags,
    flags: CompileFlags,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write a Chrome trace, for Perfetto.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to record, after one to warm up.")] = 10,
    by: Annotated[Grouping, typer.Option(help="What a row of the table stands for.")] = Grouping.TASK,
    top: Annotated[int, typer.Option(min=0, help="How many of the slowest rows to show; 0 for all.")] = 30,
    peaks: Annotated[bool, typer.Option("--peaks", help="Measure this machine's peaks, and compare.")] = False,
    times: Annotated[bool, typer.Option("--times", help="Show the time of each compile stage.")] = False,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Show where a run's time goes, by the model's node names. Without inputs, it makes them up.

    Example: gearline profile model.gear --inputs inputs.npz --peaks -o trace.json
    """
    from gearline.cli import arrays
    from gearline.diagnostics import measure_peaks

    refuse_to_overwrite([output], source, flags.files() + feeding.files())
    given = arrays.given_feeds(feeding)
    model, stages = open_model(source, flags, threads)
    feeds = arrays.completed(given, feeding, model, values_matter=False)
    with progress("Profiling") as update:
        model.run(feeds)
        with model.profile() as recorded:
            for done in range(runs):
                update("runs", done, runs)
                model.run(feeds)
        update("peaks" if peaks else "", runs, runs)
        best = measure_peaks(threads) if peaks else None
    if output:
        recorded.save(output)

    rows = recorded.rows if by == Grouping.TASK else recorded.grouped(by)
    if as_json:
        more = {"rows": [dataclasses.asdict(row) for row in rows], "peaks": best and dataclasses.asdict(best)}
        show_json(recorded.to_dict() | more | {"stages": stages})
        return
    if times and stages:
        show_stages(stages)
        say()
    rows.sort(key=lambda row: -row.seconds)
    show_table(recorded.cells(rows[: top or None], best), left=["kind", "nodes"])
    say(recorded.summary())
    if best:
        say(f"This machine's peaks: {best.flops_per_second / 1e9:.0f} GFLOP/s, {best.bytes_per_second / 1e9:.1f} GB/s.")
    if output:
        say(f"Wrote {output}. Open it at https://ui.perfetto.dev.")
