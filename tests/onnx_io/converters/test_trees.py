import numpy as np
import pytest

import gearline
from tests.onnx_io.converters.classical import TRANSFORMS, ml_node, numbers
from tests.support import assert_same, check, onnxruntime_outputs, run

MODES = [f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
EDGES = np.float32([-np.inf, -1, -1e-42, -0.0, 0, 1e-42, 0.5, np.nextafter(np.float32(0.5), 1), 2, np.inf, np.nan])


def rows(count=83, features=5, dtype=np.float32):
    return np.random.default_rng(1).choice(EDGES, (count, features)).astype(dtype)


def grown(prefix, targets_of, trees=7, modes=MODES, low=-1.0, high=1.0, features=5, depth=5):
    """The attributes of random trees. `targets_of(tree, rng)` gives the targets that a leaf votes for."""
    rng, nodes, votes = np.random.default_rng(0), [], []

    def grow(tree, first, depth):
        node = [tree, len(nodes) - first, "LEAF", 0, 0.0, 0, 0, 0]
        nodes.append(node)
        if depth and rng.random() < 0.85:
            test = str(rng.choice(modes)), int(rng.integers(features)), float(rng.choice(EDGES)), int(rng.integers(2))
            node[2:] = *test, grow(tree, first, depth - 1), grow(tree, first, depth - 1)
        else:
            votes.extend((tree, node[1], int(target), rng.uniform(low, high)) for target in targets_of(tree, rng))
        return node[1]

    for tree in range(trees):
        grow(tree, len(nodes), depth)
    names = ["treeids", "nodeids", "modes", "featureids", "values", "missing_value_tracks_true"]
    names = [f"nodes_{name}" for name in (*names, "truenodeids", "falsenodeids")]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return dict(zip(names, map(list, columns), strict=True))


LAYOUTS = {
    "all": lambda tree, rng: range(3),
    "boosted": lambda tree, rng: [tree % 3],
    "sparse": lambda tree, rng: [rng.integers(3)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_regressor(layout, aggregate):
    trees = grown("target", LAYOUTS[layout])
    settings, base = {"n_targets": 4, "aggregate_function": aggregate, **trees}, np.float32([1, 2, 3, 4])
    # ONNX Runtime leaves out the base value of a target that gets no vote, as the last does here.
    (want,) = onnxruntime_outputs(*ml_node("TreeEnsembleRegressor", rows(), **settings))
    check(*ml_node("TreeEnsembleRegressor", rows(), base_values=base.tolist(), **settings), [want + base])


@pytest.mark.parametrize("target", ["host", "x86-64-v2"])
@pytest.mark.parametrize("trees", [1, 70])
def test_any_number_of_rows_and_threads_gives_the_same_bits(trees, target):
    x = rows(700)
    model, _ = ml_node("TreeEnsembleRegressor", x, n_targets=1, **grown("target", lambda *_: [0], trees))
    (want,) = onnxruntime_outputs(model, {"x0": x})
    with gearline.compile(model, threads=2, target=target) as compiled:
        for count in (0, 1, 2, 3, 7, 16, 17, 63, 64, 65, 700):
            assert_same(compiled.run({"x0": x[:count]})["y0"], want[:count], 0, 0)


@pytest.mark.parametrize("x", [rows(dtype=np.float64), rows(1), np.int64(numbers(9, 5) * 2), rows(9, 900)])
def test_kinds_of_input(x):
    model, feeds = ml_node(
        "TreeEnsembleRegressor", x, n_targets=3, **grown("target", LAYOUTS["all"], features=x.shape[-1])
    )
    if x.dtype == np.int64:  # which ONNX Runtime lacks
        twin = ml_node("TreeEnsembleRegressor", np.float32(x), n_targets=3, **grown("target", LAYOUTS["all"]))
        check(model, feeds, onnxruntime_outputs(*twin))
    else:
        check(model, feeds)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("base", [{}, {"base_values": [0.1, -0.2, 0.3]}])
def test_classifier(layout, base):
    trees = grown("class", LAYOUTS[layout], trees=3)
    check(*ml_node("TreeEnsembleClassifier", rows(), classlabels_int64s=[5, 3, 9], **base, **trees))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 3])
def test_transforms(transform, targets):
    trees = grown("target", lambda tree, rng: [rng.integers(targets)], trees=3, low=0.02, high=0.13)
    check(*ml_node("TreeEnsembleRegressor", rows(), n_targets=targets, post_transform=transform, **trees), rtol=1e-4)


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize("low", [0.0, -0.3])
@pytest.mark.parametrize(("voted", "base"), [(0, {}), (0, {"base_values": [0.1]}), (1, {})])
def test_two_classes_with_one_weight(transform, low, voted, base):
    trees = grown("class", lambda *_: [voted], trees=3, low=low, high=0.3, depth=3) | base
    model, feeds = ml_node(
        "TreeEnsembleClassifier", rows(), classlabels_int64s=[7, 9], post_transform=transform, **trees
    )
    labels, shares = onnxruntime_outputs(model, feeds)
    if transform == "LOGISTIC" and low == 0:  # ONNX Runtime's labels then contradict its probabilities
        labels = np.where(shares[:, 1] > 0.5, 9, 7)
    check(model, feeds, [labels, shares])


def test_two_classes_with_opposite_weights():
    trees = grown("class", lambda *_: [0, 1])
    trees["class_weights"][::2] = [-weight for weight in trees["class_weights"][1::2]]
    check(*ml_node("TreeEnsembleClassifier", rows(), classlabels_int64s=[0, 1], post_transform="LOGISTIC", **trees))


@pytest.mark.parametrize(("voted", "base"), [(0, [-0.2]), (1, [0.0, -0.2])])
def test_a_logistic_label_follows_its_probability_though_no_leaf_is_negative(voted, base):
    trees = grown("class", lambda *_: [voted])
    weights = np.abs(trees["class_weights"])
    trees["class_weights"] = (weights * 0.2 / weights.mean() / len(set(trees["class_treeids"]))).tolist()
    node = {"classlabels_int64s": [0, 1], "post_transform": "LOGISTIC", "base_values": base}
    labels, shares = run(*ml_node("TreeEnsembleClassifier", rows(), **node, **trees))
    assert set(labels) == {0, 1}
    assert labels.tolist() == (shares[:, 1] > 0.5).tolist()


def test_two_classes_with_a_weight_each_follow_the_specification():
    votes = {"base_values": [0.1, 0.2]}
    twin = ml_node("TreeEnsembleRegressor", rows(), n_targets=2, **votes, **grown("target", lambda *_: [0, 1]))
    (scores,) = onnxruntime_outputs(*twin)
    model = ml_node(
        "TreeEnsembleClassifier", rows(), classlabels_int64s=[7, 9], **votes, **grown("class", lambda *_: [0, 1])
    )
    check(*model, [np.int64([7, 9])[scores.argmax(1)], scores])


def test_string_labels_leave_the_trees_native():
    trees = grown("class", LAYOUTS["all"])
    model, feeds = ml_node("TreeEnsembleClassifier", rows(), classlabels_strings=["a", "ü", ""], **trees)
    check(model, feeds, engines=["native", "host"])
    assert [(node.op_type, node.engine) for node in gearline.check(model).nodes] == [
        ("TreeEnsembleClassifier", "native"),
        ("CategoryMapper", "host"),
    ]


def ensemble(dtype=np.float32, **changes):
    attributes = {
        "n_targets": 2, "tree_roots": [0, 2], "nodes_modes": np.uint8([6, 1, 6]), "nodes_featureids": [0, 1, 2],
        "nodes_splits": np.array([0, 0.5, 0], dtype), "nodes_missing_value_tracks_true": [1, 1, 0],
        "membership_values": np.array([2, -1, 0.5, 0, 7, np.nan, 2, np.nan], dtype),
        "nodes_truenodeids": [1, 0, 3], "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 4], "nodes_falseleafs": [1, 1, 1],
        "leaf_targetids": [0, 1, 0, 1, 0], "leaf_weights": np.array([1, 2, 4, 8, 16], dtype),
    }  # fmt: skip
    return ml_node("TreeEnsemble", rows(dtype=dtype), version=5, **attributes | changes)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_sets(dtype):
    model, feeds = ensemble(dtype)
    first, second, third = feeds["x0"].T[:3]
    member = np.isin(first, [2, -1, 0.5, 0, 7]) | np.isnan(first)
    want = np.where(member[:, None], np.where(second[:, None] >= 0.5, [0, 2], [1, 0]), [4, 0])
    check(model, feeds, [(want + np.where(third[:, None] == 2, [0, 8], [16, 0])).astype(dtype)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [1, 0, 3], "nodes_trueleafs": [0, 0, 1]}, "cycle"),
        ({"nodes_truenodeids": [0, 0, 3]}, "cycle"),
        ({"nodes_truenodeids": [3, 0, 3]}, "nodes_truenodeids holds 3"),
        ({"nodes_falsenodeids": [2, 1, 5]}, "nodes_falsenodeids holds 5"),
        ({"nodes_falsenodeids": [2, -1, 4]}, "nodes_falsenodeids holds -1"),
        ({"tree_roots": [3]}, "tree_roots holds 3"),
        ({"nodes_featureids": [0, -1, 2]}, "nodes_featureids holds -1"),
        ({"nodes_featureids": [0, 5, 2]}, "read 6 features"),
        ({"nodes_featureids": [0]}, "must have 3 elements"),
        ({"leaf_targetids": [0, 1, 2, 1, 0]}, "targets holds 2"),
        ({"n_targets": 1 << 40}, "number of targets"),
        ({"nodes_modes": np.uint8([6, 7, 6])}, "nodes_modes holds 7"),
        ({"membership_values": np.float32([1])}, "2 sets"),
    ],
)
def test_bad_tables_are_refused(changes, message):
    with pytest.raises(gearline.InvalidModel, match=message):
        run(*ensemble(**changes))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nodes_truenodeids", 0, "cycle"),
        ("nodes_falsenodeids", 999, "node 999 of tree 0"),
        ("target_treeids", -4, "of tree -4"),
        ("nodes_nodeids", 1, "the same id"),
        ("nodes_modes", "BRANCH", "none of LEAF"),
    ],
)
def test_bad_ids_are_refused(name, value, message):
    trees = grown("target", LAYOUTS["all"])
    trees[name][0] = value
    with pytest.raises(gearline.InvalidModel, match=message):
        run(*ml_node("TreeEnsembleRegressor", rows(), n_targets=3, **trees))


def test_too_few_features_fail_the_run():
    model, _ = ml_node("TreeEnsembleRegressor", rows(), n_targets=3, symbolic=True, **grown("target", LAYOUTS["all"]))
    with pytest.raises(gearline.InvalidInput, match="read 5 features, but the input has 4"):
        run(model, {"x0": rows(3, 4)})
