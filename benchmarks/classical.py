"""Races tree ensembles against ONNX Runtime, for one row and for many.

    python -m benchmarks.classical [--threads 1] [MODEL.onnx ...]

Needs the `bench` extra. Without files it grows a random forest and a boosted model. A file must have one input, a
matrix of float32. Calls take different rows in turn, so that the branch predictor cannot learn the paths.
"""

import numpy as np
import onnx
from onnx import helper

import gearline
from benchmarks.harness import figure, in_turns, parser_for, show, table
from benchmarks.worker import open_ort

FEATURES, CALLS = 32, 200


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


def race(model: onnx.ModelProto, rows: int, threads: int) -> list[str]:
    name, rng = model.graph.input[0].name, np.random.default_rng(1)
    width = model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
    feeds = [{name: x} for x in rng.standard_normal((CALLS // 10 if rows > 1 else CALLS, rows, width), np.float32)]
    with gearline.compile(model, threads=threads) as compiled:
        runs = compiled.run, open_ort(model.SerializeToString(), threads)
        ours, theirs = in_turns([lambda n, run=run: run(feeds[n % len(feeds)]) for run in runs], 5, len(feeds))
    return [figure(ours * 1e3), figure(theirs * 1e3), figure(theirs / ours)]


def main() -> None:
    parser = parser_for(__doc__, models=False)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    models = {path: onnx.load(path) for path in given.files} or {
        "100 trees of depth 8": grown(100, 8, 4),
        "300 trees of depth 5": grown(300, 5, 1),
    }
    rows = [[name, n, *race(model, n, given.threads)] for name, model in models.items() for n in (1, 1000)]
    show(given, "classical", table(["Model", "Rows", "Gearline µs", "ONNX Runtime µs", "Speed"], rows))


if __name__ == "__main__":
    main()
