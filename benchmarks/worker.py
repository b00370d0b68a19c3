"""Measures in a fresh process, which keeps one engine's idle threads and memory out of another's figures.

It takes one job as JSON and prints its result as JSON, or with `serve` answers the requests of `turns.py`.
"""

import json
import os
import pickle
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]
Runner = Callable[[Feeds], list[np.ndarray]]
FEWEST_CALLS = 3


def open_ort(path: str, threads: int, cache: str | None = None) -> Runner:
    """With a folder for `cache`, the first call saves the optimised model there, and later ones open that."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if cache and (saved := Path(cache, "optimised.onnx")).exists():
        path, options.graph_optimization_level = str(saved), onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    elif cache:
        options.optimized_model_filepath = str(saved)
        # Weights that are external and packed already are mapped, and neither parsed nor copied.
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def open_openvino(path: str, threads: int, cache: str | None = None) -> Runner:
    sys.modules["openvino_telemetry"] = None  # importing it would report usage
    import openvino

    # Unless told, OpenVINO computes in bfloat16 on processors that have it.
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    if cache:
        config["CACHE_DIR"] = cache
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True, share_outputs=True).values())


def open_gearline(path: str, threads: int) -> Runner:
    import gearline

    model = gearline.load(path, threads=threads)
    return lambda feeds: list(model.run(feeds).values())


ENGINES = {"gearline": open_gearline, "ort": open_ort, "openvino": open_openvino}


def read_through(path: str | Path) -> None:
    """So that no engine pays for a cold disk."""
    with Path(path).open("rb") as file:
        while file.read(1 << 20):
            pass


def memory_mb(field: str = "VmHWM") -> float:
    """By default the peak. That is not `ru_maxrss`, which starts at the parent's."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def time_runs(engine: str, model: str, inputs: str, threads: int, seconds: float) -> dict[str, Any]:
    feeds, run = dict(np.load(inputs)), ENGINES[engine](model, threads)
    run(feeds)
    calls: list[float] = []
    end = time.perf_counter() + seconds
    while len(calls) < FEWEST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        run(feeds)
        calls.append(time.perf_counter() - start)
    return {"ms": statistics.median(calls) * 1e3}


def start_up(engine: str, model: str, inputs: str, threads: int, cache: str | None = None) -> dict[str, Any]:
    feeds = dict(np.load(inputs))
    for path in model, *(Path(cache).iterdir() if cache else ()):
        read_through(path)
    start = time.perf_counter()
    run = ENGINES[engine](model, threads, cache) if cache else ENGINES[engine](model, threads)
    run(feeds)
    return {"first_s": time.perf_counter() - start, "peak_mb": memory_mb()}


def compile_cold(model: str, inputs: str, threads: int, gear: str) -> dict[str, Any]:
    """The caller provides an empty cache."""
    feeds = dict(np.load(inputs))
    read_through(model)
    start = time.perf_counter()
    import gearline

    compiled = gearline.compile(model, threads=threads)
    compiled.run(feeds)
    result = {"first_s": time.perf_counter() - start, "peak_mb": memory_mb()}
    compiled.save(gear)
    return result


def compare_threads(gear: str, inputs: str, counts: list[int]) -> dict[str, Any]:
    import gearline
    from gearline.runtime import executor

    # Gearline uses no more threads than there are CPUs, which on a small machine would leave most counts untried.
    executor.usable_cpus = lambda: max(counts)
    feeds, seen, used = dict(np.load(inputs)), set(), []
    for count in counts:
        with gearline.load(gear, threads=count) as model:
            seen.add(tuple((array.shape, array.tobytes()) for array in model.run(feeds).values()))
            used.append(model.info.threads)
    return {"identical": len(seen) == 1, "counts": used}


def serve(engine: str) -> None:
    """Answers pickled requests on the standard streams, until the input ends."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # engines may print
    run, feeds = lambda feeds: [], {}
    while sys.stdin.buffer.peek(1):
        match pickle.load(sys.stdin.buffer):
            case "open", model, feeds, threads:
                read_through(model)
                start = time.perf_counter()
                try:
                    run = ENGINES[engine](model, threads)
                    answer = run(feeds), {"first_s": time.perf_counter() - start, "peak_mb": memory_mb()}
                except Exception as error:  # each peer has errors of its own
                    answer = str(error), {}
            case "turn", seconds:
                calls, end = [], time.perf_counter() + seconds
                while len(calls) < 2 or time.perf_counter() < end:
                    start = time.perf_counter()
                    run(feeds)
                    calls.append(time.perf_counter() - start)
                answer = statistics.median(calls[1:]) * 1e3  # the first call wakes threads and refills caches
            case _:
                answer = run(feeds)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    else:
        jobs = {function.__name__: function for function in (time_runs, start_up, compile_cold, compare_threads)}
        print(json.dumps(jobs[sys.argv[1]](**json.loads(sys.argv[2]))))
