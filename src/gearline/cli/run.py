"""`gearline run`."""

from __future__ import annotations

import time
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gearline.cli.flags import AnyModel, CompileFlags, FeedFlags, Json, Threads, with_groups
from gearline.cli.models import open_model
from gearline.cli.output import say, shape_text, show_json, show_table
from gearline.cli.overwriting import refuse_to_overwrite
from gearline.errors import InvalidOption

if TYPE_CHECKING:
    from gearline.runtime.arrays import Array

_SHOWN = 4  # values of each output

_WATCHING = "Dumps and profiles"


class DumpMode(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    ALL = "all"


def _watching(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=_WATCHING)


@with_groups
def run(
    source: AnyModel,
    feeding: FeedFlags,
    flags: CompileFlags,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz file.")] = None,
    timeout: Annotated[float | None, typer.Option(min=0, help="Stop the run after this many seconds.")] = None,
    dump: Annotated[Path | None, _watching(metavar="FOLDER", help="Write the layers' tensors as .npy files.")] = None,
    dump_layer: Annotated[list[str] | None, _watching(metavar="NODE", help="A node to dump. By default, all.")] = None,
    dump_mode: Annotated[DumpMode | None, _watching(help="Which of its tensors. By default, the outputs.")] = None,
    dump_exceptions: Annotated[
        Path | None, _watching(metavar="FOLDER", help="If the run fails, save the inputs of the task at fault.")
    ] = None,
    detect_overflow: Annotated[
        bool, _watching("--detect-overflow", help="Fail where a task first makes infinity or NaN.")
    ] = False,
    profile: Annotated[Path | None, _watching(metavar="FILE", help="Write a Chrome trace, for Perfetto.")] = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Run a model once, and describe its outputs.

    Example: gearline run model.gear --inputs inputs.npz -o outputs.npz
    """
    from gearline.cli import arrays

    if dump is None and (dump_layer or dump_mode):
        raise InvalidOption("--dump-layer and --dump-mode need --dump, with the folder to write to.")
    if output and profile and output.resolve() == profile.resolve():
        raise InvalidOption(f"--output and --profile both name {output}. Give each a file of its own.")
    refuse_to_overwrite([output, profile, dump and dump / "index.json"], source, flags.files() + feeding.files())
    given = arrays.given_feeds(feeding)
    model, _ = open_model(source, flags, threads)
    feeds = arrays.completed(given, feeding, model, values_matter=True)
    with ExitStack() as stack:
        dumped = dump and stack.enter_context(model.dump(dump, dump_layer or None, mode=dump_mode or DumpMode.OUTPUT))
        if dump_exceptions:
            stack.enter_context(model.dump_exceptions(dump_exceptions))
        if detect_overflow:
            stack.enter_context(model.detect_overflow())
        start = time.perf_counter()
        results = model.run(feeds, timeout=timeout)
        seconds = time.perf_counter() - start
    tensors = dict(arrays.tensors(results))
    if output:
        arrays.write(output, tensors)
    if profile:  # a run of its own: the first sets up memory and threads, and a dumped one pauses
        with model.profile() as recorded:
            model.run(feeds, timeout=timeout, state=model.new_state())
        recorded.save(profile)
    summaries = [_summary(name, array) for name, array in tensors.items()]
    if as_json:
        report: dict[str, Any] = {"seconds": seconds, "outputs": summaries}
        if dumped:
            report["dump"] = {"files": [str(file.path) for file in dumped.files], "notes": dumped.notes}
        if profile:
            report["profile"] = recorded.to_dict()
        show_json(report)
        return
    show_table([_cells(summary) for summary in summaries], left=["output", "dtype", "shape", "first values"])
    say(f"The run took {seconds * 1e3:.3f} ms." + (f" Wrote {output}." if output else ""))
    if dumped:
        say(f"Dumped {len(dumped.files)} tensor{'s' * (len(dumped.files) != 1)}. {dump}/index.json lists them.")
    if profile:
        say(f"{recorded.summary()} Wrote {profile}.")


def _summary(name: str, array: Array) -> dict[str, Any]:
    """The least, mean and greatest of the finite values. JSON has no others, so `first` holds them as text."""
    import numpy as np

    summary: dict[str, Any] = {"name": name, "dtype": array.dtype.name, "shape": array.shape}
    first = array.flat[:_SHOWN]
    if array.dtype.kind in "USc":
        return summary | {"first": [str(value) for value in first]}
    if array.dtype.isbuiltin == 2:  # one of ml_dtypes' types
        array, first = array.astype(np.float32), first.astype(np.float32)
    finite = array[np.isfinite(array)]
    summary |= {
        "first": [x.item() if np.isfinite(x) else str(x) for x in first],
        "not_finite": array.size - finite.size,
    }
    if finite.size:
        mean = float(np.divide(finite, finite.size, dtype=np.float64).sum())  # dividing first, it cannot overflow
        summary |= {"min": finite.min().item(), "mean": mean, "max": finite.max().item()}
    return summary


def _cells(summary: dict[str, Any]) -> dict[str, object]:
    def text(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    first = " ".join(map(text, summary["first"]))
    return {
        "output": summary["name"],
        "dtype": summary["dtype"],
        "shape": shape_text(summary["shape"]),
        **{figure: text(summary.get(figure, "")) for figure in ("min", "mean", "max")},
        "first values": first + (f" ({summary['not_finite']} not finite)" if summary.get("not_finite") else ""),
    }
