"""Compares Linux with Windows' Python under Wine: the bits of the outputs, and the time of a run.

    python -m benchmarks.wine compile zoo/minilm zoo/resnet50    each system compiles each folder's model.onnx
    python -m benchmarks.wine time zoo/minilm zoo/resnet50       they take turns on the folder's inputs.npz

scripts/wine.py says what Wine needs.
"""

import argparse
import hashlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import gearline
from gearline.system import host_system

ROOT = Path(__file__).parents[1]
PYTHONS = {"linux": [sys.executable], "windows": [sys.executable, str(ROOT / "scripts" / "wine.py")]}
THREADS, ROUNDS, SECONDS = 2, 5, 1.0


def compiled(folder: Path) -> Path:
    return folder / f"{host_system()}.gear"


def measure(folder: Path) -> tuple[float, str]:
    """The median milliseconds of a run, and a digest of its outputs."""
    feeds, times = dict(np.load(folder / "inputs.npz")), []
    with gearline.load(compiled(folder), threads=THREADS) as model:
        digest = hashlib.sha256(b"".join(y.tobytes() for y in model.run(feeds).values())).hexdigest()
        end = time.perf_counter() + SECONDS
        while (start := time.perf_counter()) < end:
            model.run(feeds)
            times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times), digest


def on(system: str, action: str, folders: list[Path]) -> str:
    names = [str(folder.resolve()) for folder in folders]  # Wine finds Linux's paths on the current drive
    command = [*PYTHONS[system], "-m", "benchmarks.wine", action, "--here", *names]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["compile", "time"])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--here", action="store_true", help="do only this system's part")
    given = parser.parse_args()
    if given.here and given.action == "compile":
        for folder in given.folders:
            gearline.compile(folder / "model.onnx").save(compiled(folder))
    elif given.here:
        print(json.dumps(list(map(measure, given.folders))))
    elif given.action == "compile":
        for system in PYTHONS:
            on(system, "compile", given.folders)
    else:
        rounds = [{system: json.loads(on(system, "time", given.folders)) for system in PYTHONS} for _ in range(ROUNDS)]
        for n, folder in enumerate(given.folders):
            linux, wine = (statistics.median(each[system][n][0] for each in rounds) for system in PYTHONS)
            bits = "equal" if len({each[system][n][1] for each in rounds for system in PYTHONS}) == 1 else "DIFFERENT"
            print(f"{folder.name}: Linux {linux:.2f} ms, Wine {wine:.2f} ms, speed {linux / wine:.0%}, {bits} bits")


if __name__ == "__main__":
    main()
