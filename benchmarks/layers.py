"""Races drawn layers against the faster of ONNX Runtime and OpenVINO, and lists the slowest.

    python -m benchmarks.layers [--seed 1] [--count 300] [--publish]

Layers that take that peer under 50 microseconds are not counted. Fix the worst kind, and draw again with a new seed.
The exit status is 1 if an output differs from ONNX Runtime's.
"""

import itertools
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import gearline
from benchmarks import turns
from benchmarks.checks import relative_error
from benchmarks.drawn import drawn
from benchmarks.harness import figure, parser_for, show, table

_SHORTEST_MS = 0.05
_TOLERANCE = 1e-3  # of the largest output. ONNX Runtime's DFT of 1,000 points is 1e-4 from the exact one.
_ROUNDS, _TURN_SECONDS = 7, 0.015


class Result(NamedTuple):
    speed: float
    family: str
    text: str
    right: bool


def race(seed: int, threads: int, scratch: Path) -> Iterator[Result]:
    source, compiled = scratch / "layer.onnx", scratch / "layer.gear"
    with turns.workers("gearline", "ort", "openvino") as workers:
        for number in itertools.count():
            family, layer = drawn(seed, number)
            onnx.save(layer.model(), source)
            if isinstance(want := workers["ort"].open(source, layer.feeds, threads), str):
                continue
            with gearline.compile(source) as model:
                model.save(compiled)
            got = workers["gearline"].open(compiled, layer.feeds, threads)
            if isinstance(got, str):
                sys.exit(f"Layer {number} failed: {layer}: {got}")
            peers = [workers["ort"]]
            narrowed = any(x.dtype in (np.float64, np.int64) for x in want)  # OpenVINO computes these in 32 bits
            if not narrowed and not isinstance(workers["openvino"].open(source, layer.feeds, threads), str):
                peers.append(workers["openvino"])
            speed, peer_ms = turns.speed(workers["gearline"], peers, _ROUNDS, _TURN_SECONDS)
            right = relative_error(got, want) <= _TOLERANCE
            if peer_ms > _SHORTEST_MS or not right:
                yield Result(speed, family, f"{number}: {layer}", right)


def _row(name: str, results: list[Result]) -> list[object]:
    speeds = [result.speed for result in results]
    share = sum(speed >= 0.9 for speed in speeds) / len(speeds)
    return [name, len(speeds), figure(statistics.geometric_mean(speeds)), f"{share:.0%}", figure(min(speeds))]


def main() -> None:
    parser = parser_for(__doc__, models=False)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        racing = race(given.seed, given.threads, Path(scratch))
        results = sorted(itertools.islice(racing, given.count))
        racing.close()
    for result in results[:40]:
        print(f"{result.speed:.2f}  {result.text}")
    if wrong := [result.text for result in results if not result.right]:
        sys.exit("\n".join(["These outputs differ:", *wrong]))
    families = sorted({result.family for result in results})
    rows = [_row(name.capitalize(), [result for result in results if result.family == name]) for name in families]
    header = "Family", "Layers", "Speed, geometric mean", "At 0.9 or more", "Lowest"
    show(given, "layers", table(header, [*rows, _row("All", results)]))


if __name__ == "__main__":
    main()
