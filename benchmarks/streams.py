"""Streams, the weight pool and the arena: prints their figures as JSON.

python benchmarks/streams.py chains
python benchmarks/streams.py pool ZOO/bert-base
python benchmarks/streams.py arena ZOO/*

A model's folder holds model.onnx and inputs.npz.
"""

import argparse
import hashlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import gearline


def chain_model(chains: int, length: int) -> Any:
    """Independent chains of products of 16 x 64 by 64 x 64."""
    from onnx import TensorProto, helper, numpy_helper

    rng, nodes, weights = np.random.default_rng(0), [], []
    for c in range(chains):
        for i in range(length):
            weights.append(numpy_helper.from_array(rng.standard_normal((64, 64), np.float32) / 8, f"w{c}_{i}"))
            nodes.append(helper.make_node("MatMul", [f"x{c}_{i}", f"w{c}_{i}"], [f"x{c}_{i + 1}"]))
    inputs, outputs = (
        [helper.make_tensor_value_info(f"x{c}_{i}", TensorProto.FLOAT, [16, 64]) for c in range(chains)]
        for i in (0, length)
    )
    return helper.make_model(helper.make_graph(nodes, "chains", inputs, outputs, weights))


def chains(rounds: int) -> dict[str, Any]:
    """Two threads both times. The two models take turns, so that both meet the same noise."""
    source = chain_model(8, 50)
    models = [gearline.compile(source, threads=2, streams=streams) for streams in (1, 2)]
    feeds = {x.name: np.random.default_rng(1).standard_normal((16, 64), np.float32) for x in models[0].inputs}
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for model, samples in zip(models, times, strict=True):
            for _ in range(50):
                start = time.perf_counter()
                model.run(feeds)
                samples.append(time.perf_counter() - start)
    one, two = (statistics.median(samples) * 1e6 for samples in times)
    return {
        "streams": models[1].info.streams,
        "one_stream_us": one,
        "two_streams_us": two,
        "speedup": one / two,
        "same_bits": _digest(models[0].run(feeds)) == _digest(models[1].run(feeds)),
    }


def pool(folder: Path, size: int) -> dict[str, Any]:
    """Each file is loaded and run in a fresh process, whose peak resident memory counts."""
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, weight_pool in ("mapped", None), ("pooled", size):
            path = Path(scratch) / f"{name}.gear"
            with gearline.compile(folder / "model.onnx", weight_pool=weight_pool) as model:
                model.save(path)
            command = [sys.executable, __file__, "resident", str(path), str(folder / "inputs.npz")]
            figures[name] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {"pool_mb": size / 2**20, **figures, "same_bits": figures["mapped"]["digest"] == figures["pooled"]["digest"]}


def resident(path: Path, inputs: Path) -> dict[str, Any]:
    model, feeds, times = gearline.load(path), dict(np.load(inputs)), []
    for _ in range(5):
        start = time.perf_counter()
        outputs = model.run(feeds)
        times.append(time.perf_counter() - start)
    # Not `ru_maxrss`, which starts at the parent's peak.
    (peak,) = (line.split()[1] for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    return {"peak_mb": int(peak) / 1024, "run_ms": statistics.median(times) * 1e3, "digest": _digest(outputs)}


def arena(folder: Path) -> dict[str, Any]:
    """With fixed dims and one stream. Only plans the model: it makes no code, and times nothing."""
    from gearline.engines import native
    from gearline.graph import dims
    from gearline.onnx_io.importer import ImportOptions, import_model
    from gearline.onnx_io.source import read_model
    from gearline.passes.pipeline import Settings, optimise
    from gearline.target import find_target

    shapes = {name: array.shape for name, array in np.load(folder / "inputs.npz").items()}
    imported, target = import_model(read_model(folder / "model.onnx"), ImportOptions(shapes)), find_target("host")
    optimise(imported.graph, Settings(target))
    lay_out, sizes, peaks = native.lay_out, [0], [0]

    def measured(uses: Any, buffers: Any, order: Any) -> Any:
        layout = lay_out(uses, buffers, order)
        sizes.append(layout.offsets(dims.typical, int.__add__, lambda ends: max(ends, default=0))[1])
        times: dict[Any, list[int]] = {}
        for time_, use in enumerate(uses):
            for buffer in {*use.reads, *use.writes} & buffers:  # a result that overwrites its input counts once
                times.setdefault(layout.heirs.get(buffer, buffer), []).append(time_)
        live = np.zeros(len(uses), np.int64)
        for buffer, each in times.items():
            live[each[0] : each[-1] + 1] += dims.typical(buffer.size)
        peaks.append(int(live.max()))
        return layout

    with mock.patch.object(native, "lay_out", measured):
        native.Emitter(imported.graph, imported.output_names, target, (), native.Overlap(streams=1))
    return {"arena_bytes": max(sizes), "live_bytes": max(peaks), "ratio": max(sizes) / max(*peaks, 1)}


def _digest(outputs: dict[str, np.ndarray]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in outputs.values())).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=["chains", "pool", "arena", "resident"])
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=20, help="of 50 runs each, for the chains")
    parser.add_argument("--pool-mb", type=int, default=64)
    args = parser.parse_args()
    if args.figure == "chains":
        figures = chains(args.rounds)
    elif args.figure == "resident":
        figures = resident(*args.paths)
    else:
        figures = {x.name: pool(x, args.pool_mb << 20) if args.figure == "pool" else arena(x) for x in args.paths}
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
