"""Checks decision trees, and packs them into the tables of `Forest`. No operator is registered here.

Features and thresholds become integers in the same order. Every test is then `key > cut`, exactly, even for denormal
numbers. A NaN becomes the highest key in one copy of the features and the lowest in another, and each node reads the
copy that sends it the right way.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from gearline.errors import Unsupported
from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import F64, I32, I64, Array, DType, highest, lowest
from gearline.onnx_io.registry import Context
from gearline.ops.forest import MOST_COLUMNS, Forest
from gearline.ops.reduce import Combiner, neutral

_MOST_WEIGHTS = 1 << 28  # in the table, which has a place for each leaf and each target that its tree may vote for


class Test(IntEnum):
    """With the numbers that TreeEnsemble gives them."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


@dataclass(frozen=True)
class Trees:
    """A reference to a node is the number of a branch, or the complement of the number of a leaf. All are in range."""

    roots: Array
    children: Array  # for each branch, where it leads if its test holds, and where if not
    tests: Array
    features: Array
    thresholds: Array
    nan_holds: Array  # whether a NaN passes the test
    members: dict[int, Array]  # the sets of the branches that have one in place of a threshold
    leaves: int


@dataclass(frozen=True)
class Votes:
    """Each adds a weight to a target, for the rows that reach its leaf."""

    leaves: Array
    targets: Array
    weights: Array
    target_count: int


def check_range(name: str, numbers: Array, count: int) -> None:
    if (wrong := numbers[(numbers < 0) | (numbers >= count)]).size:
        raise ShapeError(f"{name} holds {wrong[0]}, but must be at least 0 and below {count}")


def _levels(children: Array) -> list[Array]:
    """The branches in groups, each after all that lead to it. Branches may share children, but not form a cycle."""
    waiting = np.bincount(children[children >= 0], minlength=len(children))
    levels = [np.flatnonzero(waiting == 0)]
    while levels[-1].size:
        below = children[levels[-1]]
        reached, times = np.unique(below[below >= 0], return_counts=True)
        waiting[reached] -= times
        levels.append(reached[waiting[reached] == 0])
    if waiting.any():
        raise ShapeError("its nodes form a cycle, so they are not trees")
    return levels


def _target_ranges(trees: Trees, votes: Votes) -> tuple[Array, Array]:
    """The lowest and the highest target that each tree votes for."""
    size = len(trees.children) + trees.leaves  # the leaves come last and backwards, so a reference is an index
    low, high = np.full(size, votes.target_count - 1), np.zeros(size, I64)
    np.minimum.at(low, ~votes.leaves, votes.targets)
    np.maximum.at(high, ~votes.leaves, votes.targets)
    for level in reversed(_levels(trees.children)):
        low[level], high[level] = low[trees.children[level]].min(1), high[trees.children[level]].max(1)
    return low[trees.roots], high[trees.roots]


def _key_type(dtype: DType) -> DType:
    return I64 if dtype == F64 else I32


def _keys_of(numbers: Array) -> Array:
    size = np.abs(numbers).view(_key_type(numbers.dtype)).astype(I64)
    return np.where(np.signbit(numbers), -size, size)


def _keys(b: Context, x: Value, nan: float) -> Value:
    bits = b.bitcast(x, _key_type(x.dtype))
    size = b.map("and", bits, highest(bits.dtype))
    return b.where(b.map("isnan", x), nan, b.where(b.less(bits, 0), b.map("neg", size), size))


def _comparisons(trees: Trees, dtype: DType) -> Array:
    """A row for each branch: its feature, whether a NaN is low, its cut, and its children below and above that."""
    tests, top = trees.tests, int(highest(_key_type(dtype)))
    thresholds, upward = trees.thresholds.astype(dtype), np.isin(tests, (Test.BRANCH_GTE, Test.BRANCH_GT))
    cuts = _keys_of(thresholds) - np.isin(tests, (Test.BRANCH_LT, Test.BRANCH_GTE))
    cuts = np.where(np.isnan(thresholds), np.where(upward, top - 1, -top), cuts)  # no number passes
    children = np.where(upward[:, None], trees.children[:, ::-1], trees.children)
    table = np.column_stack([trees.features, trees.nan_holds != upward, cuts, children])
    added: list[tuple[int, ...]] = []

    def search(feature: int, edges: list[int], even: int, odd: int) -> tuple[int, ...]:
        """A branch that leads to `even` or `odd`, by the number of edges below the key."""
        middle, sides = len(edges) // 2, []
        for part, ends in (
            (edges[:middle], (even, odd)),
            (edges[middle + 1 :], (even, odd) if middle % 2 else (odd, even)),
        ):
            if part:
                added.append(search(feature, part, *ends))
            sides.append(len(table) + len(added) - 1 if part else ends[0])
        return feature, False, edges[middle], *sides

    for branch in np.flatnonzero(tests >= Test.BRANCH_EQ).tolist():
        members, negated = trees.members.get(branch, thresholds[branch : branch + 1]), tests[branch] == Test.BRANCH_NEQ
        keys = np.unique(_keys_of(members[~np.isnan(members)].astype(dtype))).tolist()
        edges = [edge for key in keys for edge in (key - 1, key)]
        edges.append(top - 1 if trees.nan_holds[branch] and not negated else top)
        inside, outside = trees.children[branch, :: -1 if negated else 1].tolist()
        table[branch] = search(
            trees.features[branch], edges[:-1] if keys and edges[-1] == top else edges, outside, inside
        )
    return np.concatenate([table, np.array(added, I64).reshape(-1, 5)])


def _columns(b: Context, x: Value, features: Array, nan_low: Array) -> tuple[Value, Array]:
    """The keys that the branches read, and the column of each branch."""
    needed = int(features.max(initial=0)) + 1
    b.require(x.shape[1] - needed, f"the trees read {needed} features, but the input has ", x.shape[1])
    parts, columns = list[Value](), np.zeros(len(features), I64)
    for side, nan in enumerate((highest, lowest)):
        chosen = nan_low == side
        used, places = np.unique(features[chosen], return_inverse=True)
        if used.size:
            dense = used[-1] < 4 * len(used)  # a gather costs several times what a load does
            part = b.slice(x, 1, 0, int(used[-1]) + 1) if dense else b.gather(x, b.constant(used), 1)
            columns[chosen] = (features[chosen] if dense else places) + sum(dims.static(p.shape[1]) for p in parts)
            parts.append(_keys(b, part, nan(_key_type(x.dtype))))
    return b.concat(parts or [_keys(b, b.slice(x, 1, 0, 1), 0)], 1), columns


def combined(b: Context, x: Value, trees: Trees, votes: Votes, function: Combiner) -> Value:
    """For each row and target, the weights combined, in the type of `x`. With no vote it is the neutral element."""
    if not 1 <= votes.target_count <= MOST_COLUMNS:
        raise ShapeError(f"the number of targets must be from 1 to {MOST_COLUMNS}, but is {votes.target_count}")
    check_range("the list of the leaves' targets", votes.targets, votes.target_count)
    check_range("nodes_featureids", trees.features, dims.LONGEST)
    check_range("nodes_modes", trees.tests, len(Test))

    # Boosting gives each target trees of its own, and then a leaf needs one weight only.
    low, high = _target_ranges(trees, votes)
    if (low >= high).all():
        width, targets, roots = 1, np.zeros_like(votes.targets), trees.roots[np.argsort(high, kind="stable")]
        starts = np.searchsorted(np.sort(high), np.arange(votes.target_count + 1))
    else:
        width, targets, roots, starts = votes.target_count, votes.targets, trees.roots, np.array([0, len(low)])

    features, nan_low, cuts, *children = _comparisons(trees, x.dtype).T
    keys, columns = _columns(b, x, features, nan_low)
    if trees.leaves * width > _MOST_WEIGHTS or dims.static(keys.shape[1]) > MOST_COLUMNS:
        raise Unsupported(f"trees may have {_MOST_WEIGHTS} leaves times targets, and read {MOST_COLUMNS} features")
    weights = np.full((trees.leaves, width), neutral(function, x.dtype), x.dtype)
    with np.errstate(all="ignore"):
        combine = {"add": np.add, "min": np.minimum, "max": np.maximum}[function]
        combine.at(weights, (votes.leaves, targets), votes.weights.astype(x.dtype))

    # The roots come first, and then the two children of each branch, side by side.
    bits, references = int(columns.max(initial=0)).bit_length(), np.append(roots, np.column_stack(children))
    nodes, branches = np.column_stack([references, np.zeros_like(references)]), references[references >= 0]
    nodes[references >= 0] = np.column_stack([(len(roots) + 2 * branches) << bits | columns[branches], cuts[branches]])
    keys = keys if len(nodes) << bits <= highest(I32) else b.cast(keys, I64)
    tables = b.constant(nodes, keys.dtype), b.constant(weights), b.constant(starts, I64)
    return b.reshape(b.emit(Forest(function, len(roots), bits), keys, *tables), (x.shape[0], votes.target_count))
