"""Measures the most arithmetic and memory traffic that Gearline's kernels get from this machine."""

from __future__ import annotations

import time

import numpy as np

from gearline.api import create
from gearline.observe.profile import Peaks

_SECONDS = 0.3  # for each measurement: long enough to meet a moment when the machine is quiet
_SIDE = 256  # a square of weights this wide stays in any second-level cache
_ROWS = 384  # for each thread; a multiple of every target's tile
_LARGE_SIDE = 8192  # 256 MB of weights, more than a last-level cache holds


def measure_peaks(threads: int | None = None) -> Peaks:
    """Compiles and times a float32 product that stays in the caches, and a matrix-vector product that cannot."""
    rows, seconds = _best_time(_SIDE, _ROWS, threads)
    flops_per_second = 2 * rows * _SIDE**2 / seconds
    _, seconds = _best_time(_LARGE_SIDE, None, threads)
    return Peaks(flops_per_second, 4 * _LARGE_SIDE**2 / seconds)


def _best_time(side: int, rows_per_thread: int | None, threads: int | None) -> tuple[int, float]:
    """Times a product with a square of weights. Gives its rows, one for None, and its best time in the kernels."""
    import onnx  # not at the top, since profiling a .gear file has no other need of it

    signature = f"(float[{'rows' if rows_per_thread else 1}, {side}] x) => (y)"
    graph = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {signature} {{ y = MatMul(x, w) }}')
    weights = np.float32(0.1).tobytes() * side**2
    graph.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[side, side], raw_data=weights)
    del weights
    with create.compile(graph, threads=threads, disable=["narrow_weights"]) as model:
        rows = rows_per_thread * model.info.threads if rows_per_thread else 1
        feeds = {"x": np.ones((rows, side), np.float32)}
        out = model.run(feeds)
        with model.profile() as profile:
            end = time.perf_counter() + _SECONDS
            while len(profile.runs) < 3 or time.perf_counter() < end:
                model.run(feeds, out=out)
    return rows, min(int(run.events[:, 3].max() - run.events[:, 2].min()) for run in profile.runs) / 1e9
