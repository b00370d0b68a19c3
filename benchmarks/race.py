"""Times Gearline beside ONNX Runtime and OpenVINO in paired turns, checks its outputs, and writes JSON.

    python -m benchmarks.race [--root build/models] [GROUP or NAME or add or shapes ...]

The groups are zoo, heldout, sizes, wild and layers.
With names, only those are measured, and the file's other results stay. docs/performance.md gives the method.
The exit status is 1 if an engine fails or an output is wrong; a slow time is only reported.
"""

import argparse
import compileall
import datetime
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import gearline
from benchmarks import checks, limits, parity, turns
from benchmarks.catalogue import BUILDERS, CASES, DEFAULT_RESULTS, DEFAULT_ROOT, PEERS, Case, select
from benchmarks.turns import WorkerFailed
from gearline.target import find_target

Record = dict[str, Any]
THREAD_COUNTS = [1, 2, 3, 8]
EXTRAS = ("add", "shapes")
STARTS = 2  # from a cache, of which the better counts


@dataclass
class Race:
    root: Path
    scratch: Path
    threads: int
    rounds: int
    seconds: float
    _compiled: dict[Path, tuple[Path, Record]] = field(default_factory=dict)

    def work(self, job: str, **arguments: object) -> Record:
        environment = os.environ | {"GEARLINE_CACHE_DIR": tempfile.mkdtemp(dir=self.scratch)}
        command = [sys.executable, "-m", "benchmarks.worker", job, json.dumps(arguments, default=str)]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if done.returncode:
            raise WorkerFailed(f"{job} ended with status {done.returncode}: {done.stderr.strip()[-600:]}")
        return json.loads(done.stdout.splitlines()[-1])

    def compiled(self, folder: Path) -> tuple[Path, Record]:
        """The .gear file and the cost of making it. Other sizes of a model run the same file."""
        model = (folder / "model.onnx").resolve()
        if model not in self._compiled:
            gear = self.scratch / f"{len(self._compiled)}.gear"
            cost = self.work("compile_cold", model=model, inputs=folder / "inputs.npz", threads=self.threads, gear=gear)
            os.sync()  # or the kernel would write the file out while an engine is being timed
            self._compiled[model] = gear, cost
        return self._compiled[model]

    def time_engines(self, folder: Path, peers: Sequence[str], threads: int, *, is_int8: bool = False) -> Record:
        """Paired turns, so that a slow spell of the machine falls on all. OpenVINO is left out where it fails."""
        feeds = dict(np.load(folder / "inputs.npz"))
        if any(x.dtype == np.float64 for x in feeds.values()):  # which OpenVINO would compute in float32
            peers = ["ort"]
        models = {"gearline": self.compiled(folder)[0]} | dict.fromkeys(peers, folder / "model.onnx")
        with turns.workers(*models) as workers:
            firsts = {engine: worker.open(models[engine], feeds, threads) for engine, worker in workers.items()}
            for engine, outputs in firsts.items():
                if isinstance(outputs, str) and engine != "openvino":
                    raise WorkerFailed(f"{engine}: {outputs}")
            racers = {engine: worker for engine, worker in workers.items() if not isinstance(firsts[engine], str)}
            times = turns.take_turns(list(racers.values()), self.rounds, self.seconds)
            outputs = {engine: [*firsts[engine], *worker.outputs()] for engine, worker in racers.items()}
        want = [*parity.reference(onnx.load(folder / "model.onnx"), feeds).values()] * 2 if is_int8 else outputs["ort"]
        engines = {
            engine: {"ms": float(ms), **worker.start, "error": checks.relative_error(outputs[engine], want)}
            for (engine, worker), ms in zip(racers.items(), np.median(times, 0), strict=True)
        }
        return {"speed": turns.paired(times)[0], "engines": engines}

    def cached_starts(self, folder: Path, threads: int) -> dict[str, Record]:
        """Each engine's start from a cache of its own, which for Gearline is the .gear file."""
        best: dict[str, Record] = {}
        for engine in "gearline", *PEERS:
            with tempfile.TemporaryDirectory(dir=self.scratch) as cache:
                job = {"engine": engine, "inputs": folder / "inputs.npz", "threads": threads}
                try:
                    if engine == "gearline":
                        job["model"] = self.compiled(folder)[0]
                    else:
                        job |= {"model": folder / "model.onnx", "cache": cache}
                        self.work("start_up", **job)  # fills the cache
                        os.sync()
                    starts = [self.work("start_up", **job) for _ in range(STARTS)]
                except WorkerFailed as error:
                    print(f"{folder.name}: {engine} cannot start from its cache: {error}", file=sys.stderr)
                    continue
            best[engine] = {key: min(start[key] for start in starts) for key in ("first_s", "peak_mb")}
        return best

    def case(self, case: Case) -> Record:
        folder, threads = case.folder(self.root), case.threads or self.threads
        inputs = folder / "inputs.npz"
        gear, cost = self.compiled(folder)
        record = {"threads": threads, "rounds": self.rounds}
        record |= self.time_engines(folder, PEERS, threads, is_int8=case.is_int8)
        if case.group in ("zoo", "heldout", "sizes"):
            record["demand"] = limits.demand(folder / "model.onnx", dict(np.load(inputs)))
        if case.group in ("zoo", "heldout"):
            record["compile"] = cost
        if case.group == "zoo":
            record["cached"] = self.cached_starts(folder, threads)
        if not case.threads:
            record["thread_check"] = self.work("compare_threads", gear=gear, inputs=inputs, counts=THREAD_COUNTS)
        return record

    def add(self) -> Record:
        checks.write_small_add(self.scratch)
        return self.time_engines(self.scratch, ["ort"], self.threads)

    def shapes(self) -> Record:
        folder = CASES["minilm"].folder(self.root)
        return checks.check_shapes(folder / "model.onnx", self.compiled(folder)[0], self.threads)


def starting_results(path: Path, threads: int, merge: bool) -> Record:
    byte_products = not find_target("host").dots.isdisjoint({"uint8", "int8"})  # as with VNNI
    machine = {"processor": limits.processor(), "threads": threads, "byte_products": byte_products}
    results: Record = {"machine": machine, "rates": {}, "cases": {}}
    if merge and path.exists():
        results = json.loads(path.read_text())
        if results["machine"] != machine:
            sys.exit(f"{path} is from {results['machine']}, and this run is on {machine}. Choose another --json.")
    versions = {name: importlib.metadata.version(name) for name in ("onnxruntime", "openvino", "llvmlite", "numpy")}
    results["versions"] = {"gearline": gearline.__version__, **versions, "Python": platform.python_version()}
    results["date"] = datetime.date.today().isoformat()
    for count in {1, threads}:
        # A peak is the best ever seen: a busy moment can only lower it.
        known = results["rates"].setdefault(str(count), {})
        known |= {key: max(rate, known.get(key, 0)) for key, rate in limits.measure_rates(count).items()}
    return results


def faults_of(name: str, record: Record) -> list[str]:
    if name == "shapes":
        faults = [f"error {error:.1e} at {shape}" for shape, error in record["errors"].items() if error > 1e-4]
        return faults if record["refuses_too_long"] else [*faults, f"{checks.TOO_LONG} tokens are not refused"]
    if name == "add":
        return ["the sum is wrong"] if record["engines"]["gearline"]["error"] else []
    error, faults = record["engines"]["gearline"]["error"], []
    if error > CASES[name].tolerance:
        faults.append(f"error {error:.1e} is above {CASES[name].tolerance:.0e}")
    if "thread_check" in record and not record["thread_check"]["identical"]:
        faults.append("the outputs depend on the number of threads")
    return faults


def summary(name: str, record: Record) -> str:
    if name == "shapes":
        return f"largest error {max(record['errors'].values()):.1e}"
    engines, speed = record["engines"], record["speed"]
    times = "  ".join(f"{engine} {result['ms']:<8.4g}" for engine, result in engines.items())
    return f"speed {speed:.2f}  error {engines['gearline']['error']:.1e}  ms: {times}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="everything by default")
    parser.add_argument("--root", type=Path, default=DEFAULT_ROOT, help="where benchmarks.models put the models")
    parser.add_argument("--json", type=Path, default=DEFAULT_RESULTS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.1, help="of calls, for each engine in each round")
    args = parser.parse_args()
    if min(args.threads, args.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    words = [name for name in args.names if name not in EXTRAS]
    cases = select(words) if words or not args.names else []
    extras = [name for name in EXTRAS if name in args.names or not args.names]
    for case in [*cases, *([CASES["minilm"]] if "shapes" in extras else [])]:
        if not (case.folder(args.root) / "inputs.npz").exists():
            builder = f"python -m benchmarks.{BUILDERS[case.group]}"
            sys.exit(f"{case.name} is missing. Run: {builder} --root {args.root} {case.name}")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # so that no stopped worker is left behind
    compileall.compile_dir(Path(gearline.__file__).parent, quiet=2)  # as pip has done for the peers
    results = starting_results(args.json, args.threads, merge=bool(args.names))
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        race = Race(args.root, Path(scratch), args.threads, args.rounds, args.seconds)
        for name in [*(case.name for case in cases), *extras]:
            home = results["cases"] if name in CASES else results
            home.pop(name, None)  # an old figure must not stand in for one that now fails
            try:
                home[name] = race.case(CASES[name]) if name in CASES else getattr(race, name)()
                print(f"{name:25}{summary(name, home[name])}", flush=True)
                faults = faults_of(name, home[name])
            except WorkerFailed as error:
                faults = [str(error)]
            for fault in faults:
                print(f"{name}: FAILED: {fault}", file=sys.stderr)
            failed |= bool(faults)
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
