"""Measures a model as a service uses it: many callers, many loads, more threads than CPUs, and no load at all.

    python -m benchmarks.serving

Each measurement has a process of its own. The exit status is 1 if concurrent calls give other bits than serial ones.
"""

import itertools
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import gearline
from benchmarks.catalogue import CASES
from benchmarks.harness import in_new_process, parser_for, show, table
from benchmarks.worker import Feeds, Runner, memory_mb, open_gearline
from gearline.system.cpus import usable_cpus

CALLERS, ROUNDS = 8, 3
BATCHES, LENGTHS = (1, 2, 3), (1, 5, 8, 17, 32)
Record = dict[str, Any]


def resident_mb() -> float:
    return memory_mb("VmRSS")


def mixed_calls(gear: str, feeds: Feeds, calls: int) -> Record:
    """Resident memory is read after each fifth of the calls."""
    shapes = itertools.product(BATCHES, LENGTHS)
    variants = [{name: np.resize(x, shape) for name, x in feeds.items()} for shape in shapes]
    run = open_gearline(gear, usable_cpus())
    expected = [[x.tobytes() for x in run(variant)] for variant in variants]
    picks = np.random.default_rng(0).integers(len(variants), size=calls)

    def differences(share: np.ndarray) -> int:
        return sum([x.tobytes() for x in run(variants[pick])] != expected[pick] for pick in share)

    wrong, memory = 0, []
    with ThreadPoolExecutor(CALLERS) as pool:
        for part in np.array_split(picks, 5):
            wrong += sum(pool.map(differences, np.array_split(part, CALLERS)))
            memory.append(resident_mb())
    return {"wrong": wrong, "resident_mb": memory}


def load_cycles(gear: str, feeds: Feeds, cycles: int) -> Record:
    memory = []
    for part in np.array_split(range(cycles), 5):
        for _ in part:
            with gearline.load(gear) as model:
                model.run(feeds)
        memory.append(resident_mb())
    return {"resident_mb": memory}


def gearline_throughput(gear: str, feeds: Feeds, threads: int, seconds: float) -> Record:
    return throughput([open_gearline(gear, threads)], feeds, seconds)


def ort_throughput(model: str, feeds: Feeds, threads: int, spin: bool, sessions: int, seconds: float) -> Record:
    import onnxruntime

    def opened() -> Runner:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return lambda feeds: session.run(None, feeds)

    return throughput([opened() for _ in range(sessions)], feeds, seconds)


def throughput(runners: list[Runner], feeds: Feeds, seconds: float) -> Record:
    def call_until(end: float, run: Runner) -> list[float]:
        times = []
        while (start := time.perf_counter()) < end or not times:
            run(feeds)
            times.append(time.perf_counter() - start)
        return times

    with ThreadPoolExecutor(CALLERS) as pool:
        for length in seconds / 5, seconds:  # the first round warms up
            start = time.perf_counter()
            shares = pool.map(call_until, [start + length] * CALLERS, itertools.cycle(runners))
            times = [each for share in shares for each in share]
            rate = len(times) / (time.perf_counter() - start)
    return {"rate": rate, "p99_ms": np.percentile(times, 99) * 1e3}


def latency(gear: str, feeds: Feeds, threads: int, seconds: float) -> Record:
    model, times, end = gearline.load(gear, threads=threads), [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 3:
        model.run(feeds)
        times.append(time.perf_counter() - start)
    return {"ms": statistics.median(times) * 1e3}


def idle_share(gear: str, feeds: Feeds, seconds: float) -> Record:
    """After both kinds of call, so that the pool's threads and the queue's exist."""
    model = gearline.load(gear)
    list(model.map([feeds] * 4 * CALLERS))  # which also outlasts the spinning of NumPy's BLAS threads at their start
    model.run(feeds)
    time.sleep(0.01)
    used, start = time.process_time(), time.perf_counter()
    time.sleep(seconds)
    return {"share": (time.process_time() - used) / (time.perf_counter() - start)}


def figures(folder: Path, gear: str, seconds: float, calls: int, cycles: int) -> tuple[list[list[str]], bool]:
    """The rows of the table, and whether all calls were right."""
    feeds, cpus, model = dict(np.load(folder / "inputs.npz")), usable_cpus(), str(folder / "model.onnx")
    wrong, during_calls = in_new_process(mixed_calls, gear, feeds, calls).values()
    (during_cycles,) = in_new_process(load_cycles, gear, feeds, cycles).values()
    settings = dict.fromkeys([(1, False, 1), (1, False, cpus), (cpus, False, 1), (cpus, True, 1)])
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(in_new_process(gearline_throughput, gear, feeds, cpus, seconds))
        theirs += [in_new_process(ort_throughput, model, feeds, *setting, seconds) for setting in settings]
    own, peer = (max(found, key=lambda record: record["rate"]) for found in (ours, theirs))
    turns = [[in_new_process(latency, gear, feeds, n, seconds / 2)["ms"] for n in (2, 4)] for _ in range(ROUNDS)]
    (two, four), idle = np.min(turns, 0), in_new_process(idle_share, gear, feeds, 1)["share"]

    def span(memory: list[float]) -> str:
        return f"{memory[0]:.1f} MB resident after the first fifth, and {memory[-1]:.1f} MB at the end"

    rates = f"{own['rate']:.0f} runs/s, **{own['rate'] / peer['rate']:.2f}** times ONNX Runtime's {peer['rate']:.0f}"
    return [
        [f"Throughput with {CALLERS} callers", rates],
        ["Their 99th percentile", f"{own['p99_ms']:.0f} ms, against {peer['p99_ms']:.0f} ms"],
        [
            f"{calls:,} mixed-shape calls by {CALLERS} threads",
            f"{wrong} differ from serial calls. {span(during_calls)}",
        ],
        [f"{cycles} cycles of load, run and close", span(during_cycles)],
        ["Latency with `threads=4`", f"{four / two:.2f} times that with `threads=2`"],
        ["From 10 ms after the last run", f"{idle:.2%} of a core"],
    ], not wrong


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="for each timing")
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--cycles", type=int, default=200)
    given = parser.parse_args()
    folder = CASES["minilm"].folder(given.root)
    with tempfile.TemporaryDirectory() as scratch:
        with gearline.compile(folder / "model.onnx", engines=["native"]) as model:
            model.save(gear := f"{scratch}/model.gear")
        rows, right = figures(folder, gear, given.seconds, given.calls, given.cycles)
    show(given, "serving", table(["minilm", "Result"], rows, words=2))
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
