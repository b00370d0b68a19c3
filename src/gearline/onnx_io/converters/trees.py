"""The tree ensembles of `ai.onnx.ml`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import BOOL, F32, F64, I64, Array, DType
from gearline.onnx_io.converters.scores import (
    ML,
    TRANSFORMS,
    best_class,
    both_classes,
    class_labels,
    feature_rows,
    labelled,
    transformed,
    vector,
)
from gearline.onnx_io.converters.tree_tables import Test, Trees, Votes, check_range, combined
from gearline.onnx_io.registry import Context, converts
from gearline.ops.reduce import Combiner, neutral

Attributes = Mapping[str, Any]

# In the order of TreeEnsemble's numbers.
_AGGREGATES: dict[str, Combiner] = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
_LEAF = -1
_MODES = {"LEAF": _LEAF} | {test.name: test.value for test in Test if test != Test.BRANCH_MEMBER}


def _rows(b: Context, x: Value) -> Value:
    return feature_rows(b, x, F64 if x.dtype == F64 else F32)


def _list(attributes: Attributes, name: str, count: int | None = None, dtype: DType = I64) -> Array:
    numbers = np.asarray(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), dtype).ravel()
    return numbers if count is None else vector(name, numbers, count, dtype=dtype)


def _nan_holds(attributes: Attributes, count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return _list(attributes, name, count, BOOL) if attributes.get(name) else np.zeros(count, BOOL)


def _by_ids(attributes: Attributes, prefix: str, target_count: int) -> tuple[Trees, Votes]:
    """Reads the older form, in which a node is named by the ids of its tree and of itself."""
    tree_ids = _list(attributes, "nodes_treeids")
    if not (count := len(tree_ids)):
        raise ShapeError("it has no trees")
    if unknown := set(attributes.get("nodes_modes", ())) - set(_MODES):
        raise ShapeError(f"nodes_modes holds {min(unknown)!r}, which is none of {', '.join(_MODES)}")
    tests = vector("nodes_modes", [_MODES[mode] for mode in attributes.get("nodes_modes", ())], count, dtype=I64)
    branch, node_ids = tests != _LEAF, _list(attributes, "nodes_nodeids", count)
    references = np.where(branch, np.cumsum(branch) - 1, -np.cumsum(~branch))
    (known_trees, firsts), known_nodes = np.unique(tree_ids, return_index=True), np.unique(node_ids)

    def codes(trees: Array, nodes: Array) -> Array:
        return np.searchsorted(known_trees, trees) * len(known_nodes) + np.searchsorted(known_nodes, nodes)

    ordered, order = np.unique(codes(tree_ids, node_ids), return_index=True)
    if len(order) < count:
        raise ShapeError("two nodes of one tree have the same id")

    def find(name: str, trees: Array, nodes: Array) -> Array:
        at = order[np.searchsorted(ordered, codes(trees, nodes)).clip(max=count - 1)]
        if (wrong := np.flatnonzero((tree_ids[at] != trees) | (node_ids[at] != nodes))).size:
            raise ShapeError(f"{name} names node {nodes[wrong[0]]} of tree {trees[wrong[0]]}, which does not exist")
        return np.asarray(references[at])

    children = [
        find(name, tree_ids[branch], _list(attributes, name, count)[branch])
        for name in ("nodes_truenodeids", "nodes_falsenodeids")
    ]
    trees = Trees(
        references[np.sort(firsts)], np.column_stack(children), tests[branch],
        _list(attributes, "nodes_featureids", count)[branch], _list(attributes, "nodes_values", count, F64)[branch],
        _nan_holds(attributes, count)[branch], {}, int((~branch).sum()),
    )  # fmt: skip
    targets = _list(attributes, f"{prefix}_ids")
    voters = find(f"{prefix}_nodeids", *(_list(attributes, f"{prefix}_{n}ids", len(targets)) for n in ("tree", "node")))
    weights, leaf = _list(attributes, f"{prefix}_weights", len(targets), F64), voters < 0  # no walk ends at a branch
    return trees, Votes(~voters[leaf], targets[leaf], weights[leaf], target_count)


def _aggregated(b: Context, x: Value, trees: Trees, votes: Votes, aggregate: str) -> Value:
    b.choice("aggregate_function", aggregate, *_AGGREGATES)
    function = _AGGREGATES[aggregate]
    y = combined(b, x, trees, votes, function)
    if function != "add":
        return b.where(b.equal(y, neutral(function, y.dtype)), 0, y)
    return b.div(y, len(trees.roots)) if aggregate == "AVERAGE" else y


@converts("TreeEnsembleRegressor", domain=ML)
def regressor(
    b: Context,
    x: Value,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Value:
    y = _aggregated(b, _rows(b, x), *_by_ids(attributes, "target", n_targets), aggregate_function)
    if (base := _list(attributes, "base_values", dtype=y.dtype)).size:
        y = b.add(y, b.constant(vector("base_values", base, n_targets, dtype=y.dtype)))
    return b.cast(transformed(b, y, post_transform), F32)


@converts("TreeEnsembleClassifier", domain=ML)
def classifier(
    b: Context,
    x: Value,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> list[Value]:
    labels, x = class_labels(classlabels_int64s, classlabels_strings), _rows(b, x)
    trees, votes = _by_ids(attributes, "class", len(labels))
    base = _list(attributes, "base_values", dtype=x.dtype)
    vector("base_values", base, 0, len(labels), *[1] * (len(labels) == 2))

    # With two classes, exporters mostly give the leaves one weight. It is a margin if any is negative, or if the
    # logistic function makes a probability of it.
    voted = np.unique(votes.targets).tolist()
    margin = bool((votes.weights < 0).any()) or post_transform == "LOGISTIC"
    bar = 0 if margin else 0.5
    if len(labels) == 2 and voted == [0] and len(base) < 2:  # this is the score of the second class, despite its id
        score = combined(b, x, trees, replace(votes, target_count=1), "add")
        score = b.add(score, b.constant(base)) if base.size else score
        pair = both_classes(b, score, post_transform, margin=margin)
        return [labelled(b, b.less(bar, score), labels), b.cast(pair, F32)]

    scores = combined(b, x, trees, votes, "add")
    scores = b.add(scores, b.constant(np.pad(base, (0, len(labels) - len(base))))) if base.size else scores
    if len(labels) == 2 and len(voted) == 1:
        best = b.less(bar, b.slice(scores, 1, voted[0], 1))
    elif not base.size and _may_lack_votes(trees, votes):  # a class without a vote has the score 0, but cannot win
        counts = combined(b, x, trees, replace(votes, weights=np.ones_like(votes.weights)), "add")
        best = best_class(b, b.where(b.less(0, counts), scores, -math.inf))
    else:
        best = best_class(b, scores)
    return [labelled(b, best, labels), b.cast(transformed(b, scores, post_transform), F32)]


def _may_lack_votes(trees: Trees, votes: Votes) -> bool:
    """Whether a class may get no vote while no other scores above 0."""
    if len(np.unique(votes.leaves * votes.target_count + votes.targets)) == trees.leaves * votes.target_count:
        return False
    return bool((votes.weights <= 0).any())


@converts("TreeEnsemble", domain=ML)
def ensemble(
    b: Context, x: Value, *, n_targets: int = 1, aggregate_function: int = 1, post_transform: int = 0, **attributes: Any
) -> Value:
    b.choice("aggregate_function", aggregate_function, *range(len(_AGGREGATES)))
    b.choice("post_transform", post_transform, *range(len(TRANSFORMS)))
    tests, targets, roots = (_list(attributes, name) for name in ("nodes_modes", "leaf_targetids", "tree_roots"))
    count, children = len(tests), []
    if not roots.size:
        raise ShapeError("it has no trees")
    check_range("tree_roots", roots, count)
    for side in ("nodes_true", "nodes_false"):
        ids, leaf = _list(attributes, f"{side}nodeids", count), _list(attributes, f"{side}leafs", count, BOOL)
        check_range(f"{side}nodeids", ids[leaf], len(targets))
        check_range(f"{side}nodeids", ids[~leaf], count)
        children.append(np.where(leaf, ~ids, ids))

    # Each set ends with a NaN, though the last need not.
    values, owners = _list(attributes, "membership_values", dtype=F64), np.flatnonzero(tests == Test.BRANCH_MEMBER)
    sets = np.split(values, np.flatnonzero(np.isnan(values[:-1])) + 1) if values.size else []
    if len(sets) != len(owners):
        raise ShapeError(f"membership_values must hold {len(owners)} sets, but holds {len(sets)}")
    trees = Trees(
        roots, np.column_stack(children), tests, _list(attributes, "nodes_featureids", count),
        _list(attributes, "nodes_splits", count, F64), _nan_holds(attributes, count),
        dict(zip(owners.tolist(), sets, strict=True)), len(targets),
    )  # fmt: skip
    votes = Votes(np.arange(len(targets)), targets, _list(attributes, "leaf_weights", len(targets), F64), n_targets)
    y = _aggregated(b, _rows(b, x), trees, votes, list(_AGGREGATES)[aggregate_function])
    return b.cast(transformed(b, y, TRANSFORMS[post_transform]), x.dtype)
