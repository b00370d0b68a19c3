"""Measures a model as a service uses it: many callers, many loads, more threads than CPUs, and no load at all.

    python -m benchmarks.serving [--folder build/models/zoo/minilm] [--seconds 5] [PART ...]

The folder holds model.onnx and inputs.npz, whose inputs all have the shape [batch, sequence]. Each measurement has a
process of its own. The exit status is 1 if concurrent calls give other bits than serial ones.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import gearline
from benchmarks.catalogue import DEFAULT_ROOT
from benchmarks.worker import Feeds, Runner, open_gearline
from gearline.runtime.team import usable_cpus

CALLERS = 8
BATCHES, LENGTHS = (1, 2, 3), (1, 5, 8, 17, 32)
Record = dict[str, Any]


def resident_mb() -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS"))
    return round(int(line.split()[1]) / 1024, 1)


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
    return {"rate": rate, "p99_ms": np.percentile(times, 99) * 1e3, "resident_mb": resident_mb()}


def latency(gear: str, feeds: Feeds, threads: int, seconds: float) -> Record:
    model, times, end = gearline.load(gear, threads=threads), [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 3:
        model.run(feeds)
        times.append(time.perf_counter() - start)
    return {"ms": statistics.median(times) * 1e3, "used": model.info.threads}


def idle_share(gear: str, feeds: Feeds, seconds: float) -> Record:
    """After both kinds of call, so that the team's threads and the queue's exist."""
    model = gearline.load(gear)
    list(model.map([feeds] * 4 * CALLERS))  # which also outlasts the spinning of NumPy's BLAS threads at their start
    model.run(feeds)
    time.sleep(0.01)
    used, start = time.process_time(), time.perf_counter()
    time.sleep(seconds)
    return {"share": (time.process_time() - used) / (time.perf_counter() - start)}


JOBS: dict[str, Callable[..., Record]] = {
    job.__name__: job for job in (mixed_calls, load_cycles, gearline_throughput, ort_throughput, latency, idle_share)
}
PARTS = ("bits", "cycles", "throughput", "latency", "idle")


def report(given: argparse.Namespace, gear: Path) -> bool:
    def measure(job: Callable[..., Record], path: Path = gear, **arguments: object) -> Record:
        request = json.dumps([job.__name__, str(path), str(given.folder / "inputs.npz"), arguments])
        command = [sys.executable, "-m", "benchmarks.serving", "--job", request]
        return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])

    def rate(label: str, job: Callable[..., Record], path: Path, **arguments: object) -> float:
        found = measure(job, path, seconds=given.seconds, **arguments)
        figures = f"{found['rate']:.1f} runs/s, p99 {found['p99_ms']:.0f} ms, {found['resident_mb']} MB"
        print(f"  {label} {arguments}: {figures}")
        return found["rate"]

    parts, cpus, wrong = given.parts or PARTS, usable_cpus(), 0
    if "bits" in parts:
        wrong, memory = measure(mixed_calls, calls=given.calls).values()
        print(f"{given.calls} mixed-shape calls by {CALLERS} threads: {wrong} differ from serial calls; MB {memory}")
    if "cycles" in parts:
        memory = measure(load_cycles, cycles=given.cycles)["resident_mb"]
        print(f"{given.cycles} cycles of load, run and close: MB {memory}")
    if "throughput" in parts:
        print(f"Throughput with {CALLERS} callers on {cpus} CPUs:")
        ours = rate("Gearline", gearline_throughput, gear, threads=cpus)
        rate("Gearline", gearline_throughput, gear, threads=1)
        settings = dict.fromkeys([(1, False, 1), (1, False, cpus), (cpus, False, 1), (cpus, True, 1)])
        model = given.folder / "model.onnx"
        best = max(rate("ONNX Runtime", ort_throughput, model, threads=t, spin=s, sessions=n) for t, s, n in settings)
        print(f"  Gearline's default is {ours / best:.2f} times ONNX Runtime's best (goal: at least 1.3)")
    if "latency" in parts:
        two, four = (measure(latency, threads=threads, seconds=given.seconds) for threads in (2, 4))
        print(
            f"Latency: {two['ms']:.2f} ms with threads=2, {four['ms']:.2f} ms with threads=4 ({four['used']} used): "
            f"{four['ms'] / two['ms']:.2f} times (goal: at most 1.5)"
        )
    if "idle" in parts:
        share = measure(idle_share, seconds=min(given.seconds, 1))["share"]
        print(f"Idle from 10 ms after the last run: {share:.2%} of a core (goal: under 1%)")
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--folder", type=Path, default=DEFAULT_ROOT / "zoo" / "minilm")
    parser.add_argument("--seconds", type=float, default=5, help="for each timing")
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job:
        name, path, inputs, arguments = json.loads(given.job)
        print(json.dumps(JOBS[name](path, dict(np.load(inputs)), **arguments)))
        return 0
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as scratch:
        gear = Path(scratch) / "model.gear"
        with gearline.compile(given.folder / "model.onnx", engines=["native"]) as model:
            model.save(gear)
        return 0 if report(given, gear) else 1


if __name__ == "__main__":
    sys.exit(main())
