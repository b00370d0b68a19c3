"""Simulates many cores on few: records each chunk's time on one thread, and replays the plan on 16 and 64 cores.

    python -m benchmarks.replay [--kinds] [NAME ...]

The chunks are those that a run on so many threads would have, and the replay hands them out as the task loop does. It
charges for each chunk and each task, and lets no task move its operands and results faster than the memory could. Tasks
run one after another, also where the plan has streams. The speed-up is over the measured time of a run on one thread.
It knows nothing of the cores' own caches, of shared ones, or of a clock that falls under load.
"""

import heapq
import itertools
import statistics
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import gearline
from benchmarks.catalogue import CASES
from benchmarks.harness import figure, parser_for, show, table
from gearline.observe.trace import RunTrace, Tracer
from gearline.program.abi import Context, Trace
from gearline.runtime.thread_pool import pool

CHUNK_SECONDS, TASK_SECONDS, BYTES_PER_SECOND = 1e-6, 5e-6, 100e9
CORES = (16, 64)
BATCHES = {"bert-base": 8, "vit-base": 1, "resnet50": 8, "whisper-tiny-encoder": 1}


@dataclass(frozen=True)
class Call:
    """One call of a task, or of the host engine."""

    kind: str
    chunks: Sequence[float]  # seconds
    traffic: int  # bytes

    def seconds(self, cores: int) -> float:
        return TASK_SECONDS + max(makespan(self.chunks, cores), self.traffic / BYTES_PER_SECOND)


def makespan(chunks: Sequence[float], cores: int) -> float:
    """When the last chunk ends. A core takes the front of its own range, or else the back of the next with any left."""
    count = min(cores, len(chunks))
    ranges = [deque(chunks[n * len(chunks) // count : (n + 1) * len(chunks) // count]) for n in range(count)]
    free = [(0.0, core) for core in range(count)]
    for _ in chunks:
        now, core = heapq.heappop(free)
        taken = ranges[core].popleft() if ranges[core] else next(filter(None, ranges[core:] + ranges[:core])).pop()
        heapq.heappush(free, (now + CHUNK_SECONDS + taken, core))
    return max(free, default=(0.0, 0))[0]


class _ChunkTracer(Tracer):
    def _empty_trace(self) -> memoryview:
        trace = super()._empty_trace()
        trace[Trace.BY_CHUNK] = 1
        return trace


class Recorder:
    """Runs a model on the calling thread alone, with its tasks cut into chunks for `cores` threads."""

    def __init__(self, model: gearline.Model, cores: int) -> None:
        self._program, self._runs = model.program, list[RunTrace]()
        with mock.patch.object(model._executor, "threads", cores), mock.patch.object(pool, "grow"):
            self._instance = model._executor._new_instance()
        self._instance.words[Context.POOL] = 0
        self._tracer = _ChunkTracer(model.program, self._runs)

    def record(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self._tracer(self._instance, feeds, lambda: self._instance.run(feeds, None, None))

    def calls(self, runs: slice = slice(None)) -> list[Call]:
        """Each chunk's median time over some of the runs. What a run spends before and after its tasks comes last."""
        kept, tasks = self._runs[runs], self._program.tasks
        if any(run.dropped or not np.array_equal(run.events[:, 0], kept[0].events[:, 0]) for run in kept):
            raise SystemExit("The runs have too many chunks to record, or not all the same ones.")
        times = np.median([run.events[:, 3] - run.events[:, 2] for run in kept], 0) / 1e9
        calls = []
        for task, events in itertools.groupby(zip(kept[0].events[:, 0], times, strict=True), lambda event: event[0]):
            kind, traffic = (tasks[task].kind, kept[0].work[task, 1]) if task < len(tasks) else ("host", 0)
            calls.append(Call(kind, [seconds for _, seconds in events], traffic))
        outside = statistics.median(run.end - run.start - (run.events[-1, 3] - run.events[0, 2]) for run in kept)
        return [*calls, Call("python", [outside / 1e9], 0)]


def measure(folder: Path, batch: int, rounds: int) -> tuple[float, dict[int, list[Call]]]:
    """The seconds of a run on one thread, and the calls for each number of cores. They take turns, after a warm-up."""
    feeds = {name: x.repeat(batch, 0) for name, x in np.load(folder / "inputs.npz").items()}
    with gearline.compile(folder / "model.onnx", threads=1) as model:
        recorders, times = {cores: Recorder(model, cores) for cores in CORES}, []
        for _ in range(1 + rounds):
            start = time.perf_counter()
            want = model.run(feeds)
            times.append(time.perf_counter() - start)
            for recorder in recorders.values():
                np.testing.assert_equal(recorder.record(feeds), want)
        return statistics.median(times[1:]), {n: recorder.calls(slice(1, None)) for n, recorder in recorders.items()}


def by_kind(calls: Sequence[Call], cores: int) -> str:
    """Where the simulated time goes, in ms, beside that of perfect sharing and that of the memory traffic alone."""
    sums: dict[str, Counter[str]] = {}
    for call in calls:
        times = {"Replayed": call.seconds(cores), "Perfect": sum(call.chunks) / cores}
        sums.setdefault(call.kind, Counter()).update(times, Memory=call.traffic / BYTES_PER_SECOND)
    rows = [[kind, *(figure(seconds * 1e3) for seconds in each.values())] for kind, each in sums.items()]
    return table([f"On {cores} cores", *sums["python"]], rows)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default: {', '.join(BATCHES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kinds", action="store_true", help="also show the time of each kind of task")
    given, rows = parser.parse_args(), []
    if unknown := [name for name in given.names if name not in CASES]:
        parser.error(f"{unknown[0]!r} is not one of: {', '.join(CASES)}")
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in given.names or BATCHES:
        if not ((folder := CASES[name].folder(given.root)) / "inputs.npz").exists():
            raise SystemExit(f"{name} is missing. Run: python -m benchmarks.models --root {given.root} {name}")
        alone, recorded = measure(folder, batch := BATCHES.get(name, 1), given.rounds)
        speeds = [alone / sum(call.seconds(cores) for call in calls) for cores, calls in recorded.items()]
        rows.append([name + f", batch {batch}" * (batch > 1), *map(figure, (alone * 1e3, *speeds))])
        for cores, calls in recorded.items() if given.kinds else ():
            print(name, by_kind(calls, cores), sep="\n", end="\n\n")
    header = ["Model", "One thread, measured, ms", *(f"Simulated speed-up, {cores} cores" for cores in CORES)]
    show(given, "replay", table(header, rows))


if __name__ == "__main__":
    main()
