"""`gearline bench`."""

from __future__ import annotations

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Annotated, Any

import typer

from gearline.cli.flags import AnyModel, CompileFlags, FeedFlags, Json, Threads, with_groups
from gearline.cli.models import is_compiled, open_model
from gearline.cli.output import progress, say, show_json, show_table
from gearline.errors import Error, InvalidOption

Runner = Callable[[], dict[str, Any]]

_LEAST_RUNS = 3


class Peer(StrEnum):
    ONNXRUNTIME = "onnxruntime"


@with_groups
def bench(
    source: AnyModel,
    feeding: FeedFlags,
    flags: CompileFlags,
    against: Annotated[Peer | None, typer.Option(help="Time this runtime too, and compare the outputs.")] = None,
    onnx: Annotated[str | None, typer.Option(help="The ONNX model for --against, if MODEL is a .gear file.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each runtime.")] = 2.0,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Time a model's runs. Without inputs, it makes them up.

    Example: gearline bench model.onnx --inputs inputs.npz --against onnxruntime
    """
    from gearline.cli import arrays

    if against and not importlib.util.find_spec("onnxruntime"):
        raise InvalidOption("--against onnxruntime needs that package: pip install onnxruntime")
    if against and is_compiled(onnx or source):
        raise InvalidOption("ONNX Runtime cannot open a .gear file. Name its ONNX model with --onnx.")
    given = arrays.given_feeds(feeding)
    start = time.perf_counter()
    model, _ = open_model(source, flags, threads)
    start_seconds = time.perf_counter() - start
    feeds = arrays.completed(given, feeding, model, values_matter=False)
    ours, outputs = _measure("gearline", functools.partial(model.run, feeds), start_seconds, seconds)
    report: dict[str, Any] = {"threads": model.info.threads, "runtimes": [ours]}
    model.close()

    # One after the other, since each runtime's idle threads spin for a while and would slow the other's.
    if against:
        start = time.perf_counter()
        runner = _onnxruntime(onnx or source, feeds, list(outputs), report["threads"])
        theirs, expected = _measure(against.value, runner, time.perf_counter() - start, seconds)
        report["runtimes"].append(theirs)
        report |= {"speed": theirs["median_ms"] / ours["median_ms"], "difference": _difference(outputs, expected)}

    if as_json:
        show_json(report)
        return
    rows = [
        {key.replace("_", " "): f"{value:.3f}" if isinstance(value, float) else value for key, value in row.items()}
        for row in report["runtimes"]
    ]
    show_table(rows, left=["runtime"])
    say(f"Threads: {report['threads']}.")
    if against:
        say(f"Gearline runs at {report['speed']:.2f} times the speed of {against.value}.")
        if report["difference"] is None:
            say("The outputs differ in shape, in text, or in where they are not finite.")
        else:
            say(f"The outputs differ by at most {report['difference']:.1e} of their largest value.")


def _measure(name: str, runner: Runner, start_seconds: float, seconds: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """Times a runner for so many seconds. Gives the figures, and the first run's outputs."""
    times: list[float] = []
    with progress(f"Timing {name}") as update:
        start = time.perf_counter()
        outputs = runner()
        begun = time.perf_counter()
        first = begun - start
        while (elapsed := time.perf_counter() - begun) < seconds or len(times) < _LEAST_RUNS:
            update("", round(elapsed * 1e3), round(seconds * 1e3))
            start = time.perf_counter()
            runner()
            times.append((time.perf_counter() - start) * 1e3)
    spread = {
        "median_ms": statistics.median(times),
        "best_ms": min(times),
        "p90_ms": sorted(times)[len(times) * 9 // 10],
    }
    return {"runtime": name, **spread, "runs": len(times), "start_s": start_seconds, "first_ms": first * 1e3}, outputs


def _onnxruntime(source: str, feeds: Mapping[str, Any], names: list[str], threads: int) -> Runner:
    import onnxruntime

    from gearline.onnx_io import hub

    path = str(remote.fetch()) if (remote := hub.HubFile.of(source)) else source
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Its errors share no base class but Exception.
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise Error(f"ONNX Runtime cannot load {source}: {error}") from error

    def run() -> dict[str, Any]:
        try:
            return dict(zip(names, session.run(names, feeds), strict=True))
        except Exception as error:
            raise Error(f"ONNX Runtime cannot run {source}: {error}") from error

    return run


def _difference(outputs: Mapping[str, Any], expected: Mapping[str, Any]) -> float | None:
    """The greatest difference within an output, relative to its largest value. None if no number can express it."""
    import numpy as np

    from gearline.cli.arrays import tensors

    ours, theirs = dict(tensors(outputs)), dict(tensors(expected))
    if {name: x.shape for name, x in ours.items()} != {name: x.shape for name, x in theirs.items()}:
        return None
    worst = 0.0
    for name, wanted in theirs.items():
        if wanted.dtype.kind == "U":
            if not np.array_equal(ours[name], wanted):
                return None
            continue
        got, want = ours[name].astype(np.float64), wanted.astype(np.float64)
        finite = np.isfinite(got) & np.isfinite(want)
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return None
        scale = np.abs(want[finite]).max(initial=0) or 1
        worst = max(worst, float(np.abs(got[finite] - want[finite]).max(initial=0) / scale))
    return worst
