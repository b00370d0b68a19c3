"""The size of a file with four gears against one, and each gear's time against general code.

python benchmarks/gears.py MODELS [--only minilm] [--seconds 2] [--threads 1]

MODELS is a folder with NAME/model.onnx and NAME/inputs.npz.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import gearline

BATCHES = (1, 2, 4, 8)


def file_bytes(model: gearline.Model) -> int:
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.gear"))
        return path.stat().st_size


def medians(models: list[gearline.Model], feeds: dict[str, Any], seconds: float) -> list[float]:
    """In milliseconds. The models take turns, so that a busy spell hits them alike."""
    times: list[list[float]] = [[] for _ in models]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 2:
        for model, own in zip(models, times, strict=True):
            start = time.perf_counter()
            model.run(feeds)
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) * 1e3 for own in times]


def measure(folder: Path, seconds: float, threads: int) -> None:
    sample = {name: x[:1] for name, x in np.load(folder / "inputs.npz").items()}
    shapes = {name: ["batch", *x.shape[1:]] for name, x in sample.items()}
    gears = [{"batch": batch} for batch in BATCHES]
    general, one, four = (
        gearline.compile(folder / "model.onnx", shapes=shapes, gears=each, threads=threads)
        for each in (None, gears[:1], gears)
    )
    sizes = file_bytes(one), file_bytes(four)
    print(f"{folder.name}: {sizes[0] / 1e6:.1f} MB with one gear, and {sizes[1] / sizes[0]:.3f} times that with four")
    for batch in BATCHES:
        feeds = {name: x.repeat(batch, 0) for name, x in sample.items()}
        for got, want in zip(four.run(feeds).values(), general.run(feeds).values(), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max())
        geared, plain = medians([four, general], feeds, seconds)
        print(f"  batch {batch}: gear {geared:.2f} ms, general code {plain:.2f} ms, ratio {geared / plain:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", nargs="+", default=["resnet50", "minilm"])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.only:
        measure(arguments.models / name, arguments.seconds, arguments.threads)
