"""Races tree ensembles against ONNX Runtime, for one row and for many.

    python -m benchmarks.classical [--threads 1] [--rounds 200] [MODEL.onnx ...]

Needs the `bench` extra. Without files it grows a random forest and a boosted model. A file must have one input, a
matrix of float32. Calls take different rows in turn, so that the branch predictor cannot learn the paths.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import gearline

FEATURES, BATCHES = 32, 20


def grown(trees: int, depth: int, targets: int) -> onnx.ModelProto:
    """Complete trees, in which node `n` has the children `2n + 1` and `2n + 2`."""
    rng, size = np.random.default_rng(0), 2 ** (depth + 1) - 1
    tree, node = np.divmod(np.arange(trees * size), size)
    leaf = node >= size // 2
    columns = {
        "nodes_treeids": tree, "nodes_nodeids": node, "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": rng.integers(FEATURES, size=node.size), "nodes_values": rng.normal(0, 0.5, node.size),
        "nodes_truenodeids": (2 * node + 1) * ~leaf, "nodes_falsenodeids": (2 * node + 2) * ~leaf,
        "target_treeids": tree[leaf].repeat(targets), "target_nodeids": node[leaf].repeat(targets),
        "target_ids": np.tile(np.arange(targets), leaf.sum()), "target_weights": rng.random(leaf.sum() * targets),
    }  # fmt: skip
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> g (float[n, {FEATURES}] x) => (float[n, m] y)'
        f"{{ y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = {targets}>(x) }}"
    )
    model.graph.node[0].attribute.extend(helper.make_attribute(k, v.tolist()) for k, v in columns.items())
    return model


def microseconds(call: Callable[[dict[str, np.ndarray]], object], feeds: dict[str, np.ndarray]) -> float:
    start = time.perf_counter()
    call(feeds)
    return (time.perf_counter() - start) * 1e6


def race(name: str, model: onnx.ModelProto, threads: int, rounds: int) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (port,) = session.get_inputs()
    with gearline.compile(model, threads=threads) as compiled:
        for rows in (1, 1000):
            batches = np.random.default_rng(1).normal(size=(rounds if rows == 1 else BATCHES, rows, port.shape[1]))
            feeds = [{port.name: batch} for batch in batches.astype(np.float32)]
            ours, theirs = (
                statistics.median(microseconds(call, feeds[n % len(feeds)]) for n in range(rounds))
                for call in (compiled.run, lambda given: session.run(None, given))
            )
            print(f"{name}, {rows} rows: {ours:.1f} us, ONNX Runtime {theirs:.1f} us, {theirs / ours:.2f} x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()
    models = {path: onnx.load(path) for path in args.models} or {
        "forest": grown(100, 8, 4),
        "boosted": grown(300, 5, 1),
    }
    for name, model in models.items():
        race(name, model, args.threads, args.rounds)


if __name__ == "__main__":
    main()
