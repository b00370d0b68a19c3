"""The linear models and support vector machines of `ai.onnx.ml`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import F32, I64, Array
from gearline.onnx_io.converters.scores import (
    ML,
    best_class,
    both_classes,
    class_labels,
    feature_rows,
    labelled,
    matrix,
    products,
    transformed,
    vector,
    with_features,
)
from gearline.onnx_io.registry import Context, converts
from gearline.ops.couple import Couple

Floats = Sequence[float]

_LEAST_CHANCE = 1e-7  # of a class against another, so that coupling divides by no zero


def _affine(b: Context, x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    y = products(b, feature_rows(b, x), matrix("coefficients", coefficients, count))
    return b.add(y, b.constant(vector("intercepts", intercepts, count))) if intercepts else y


@converts("LinearRegressor", domain=ML)
def linear_regressor(
    b: Context,
    x: Value,
    *,
    coefficients: Floats = (),
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    return transformed(b, _affine(b, x, coefficients, intercepts, targets), post_transform)


@converts("LinearClassifier", domain=ML)
def linear_classifier(
    b: Context,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    labels = class_labels(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(labels)
    scores = _affine(b, x, coefficients, intercepts, count)
    if count > 1:
        vector("the list of labels", labels, count)
        return [labelled(b, best_class(b, scores), labels), transformed(b, scores, post_transform)]
    if len(labels) != 2:
        return [labelled(b, b.less(0, scores), (0, 1)), transformed(b, scores, post_transform)]
    pair = both_classes(b, scores, post_transform, margin=post_transform == "LOGISTIC")
    return [labelled(b, b.less(0, scores), labels), pair]


def _similarities(b: Context, x: Value, vectors: Array, kernel: str, parameters: Floats) -> Value:
    """The kernel function of each row and each support vector."""
    b.choice("kernel_type", kernel, "LINEAR", "POLY", "RBF", "SIGMOID")
    gamma, offset, degree = vector("kernel_params", parameters or (0, 0, 0), 3).tolist()
    if kernel == "RBF":  # as a product it would lose the distances of near points to cancellation
        x = with_features(b, x, vectors.shape[1])
        gaps = b.sub(b.unsqueeze(x, 2), b.constant(np.ascontiguousarray(vectors.T)))
        return b.map("exp", b.mul(b.reduce("add", b.mul(gaps, gaps), [1], keep=False), -gamma))
    if kernel == "LINEAR":
        return products(b, x, vectors)
    inner = b.add(b.mul(products(b, x, vectors), gamma), offset)
    if kernel == "SIGMOID":
        return b.map("tanh", inner)
    if degree in (2, 3):
        return b.mul(inner, inner if degree == 2 else b.mul(inner, inner))
    return b.map("pow", inner, degree)


@converts("SVMRegressor", domain=ML)
def svm_regressor(
    b: Context,
    x: Value,
    *,
    coefficients: Floats = (),
    rho: Floats = (),
    n_supports: int = 0,
    support_vectors: Floats = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: str = "NONE",  # which ONNX Runtime ignores
) -> Value:
    x = feature_rows(b, x)
    if n_supports:
        x = _similarities(b, x, matrix("support_vectors", support_vectors, n_supports), kernel_type, kernel_params)
    y = b.add(products(b, x, matrix("coefficients", coefficients, 1)), b.constant(vector("rho", rho, 1)))
    return b.where(b.less(0, y), b.constant(1, F32), -1) if one_class else y


def _pair_weights(coefficients: Floats, counts: Sequence[int]) -> Array:
    """For each pair of classes, the weight of each support vector. A vector has one against each other class."""
    classes, ends = len(counts), np.cumsum(counts)
    against = vector("coefficients", coefficients, (classes - 1) * ends[-1]).reshape(classes - 1, -1)
    own = [slice(end - count, end) for end, count in zip(ends, counts, strict=True)]
    weights = np.zeros((classes * (classes - 1) // 2, ends[-1]), F32)
    for row, i, j in zip(weights, *np.triu_indices(classes, 1), strict=True):
        row[own[i]], row[own[j]] = against[j - 1, own[i]], against[i, own[j]]
    return weights


def _probabilities(b: Context, chances: Value, classes: int) -> Value:
    """`chances` has, for each pair of classes, that of the first against the second."""
    pairs = np.zeros((classes, classes), I64)
    pairs[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    chance = b.gather(b.clip(chances, _LEAST_CHANCE, 1 - _LEAST_CHANCE), b.constant(pairs + pairs.T), 1)
    diagonal, rest = b.constant(np.eye(classes, dtype=bool)), b.sub(1, chance)
    loses = b.where(diagonal, 0, b.where(b.constant(np.tri(classes, dtype=bool)), chance, rest))
    squares = b.reduce("add", b.mul(loses, loses), [2])
    return b.emit(Couple(), b.where(diagonal, squares, b.map("neg", b.mul(chance, rest))))


@converts("SVMClassifier", domain=ML)
def svm_classifier(
    b: Context,
    x: Value,
    *,
    coefficients: Floats = (),
    rho: Floats = (),
    vectors_per_class: Sequence[int] = (),
    support_vectors: Floats = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> list[Value]:
    labels, x = class_labels(classlabels_ints, classlabels_strings), feature_rows(b, x)
    classes = len(labels)
    if not any(vectors_per_class):
        offset = vector("rho", rho[:1], 1)
        scores = b.add(products(b, x, matrix("coefficients", coefficients, classes)), b.constant(offset))
        best = best_class(b, scores)
        if classes == 2 and not prob_a:  # any score that is high enough counts for the second class
            peak = b.reduce("max", scores, [1], keep=False)
            best = b.where(b.map("less_equal", 0.5, peak) if min(coefficients) >= 0 else b.less(0, peak), 1, best)
        return [labelled(b, best, labels), transformed(b, scores, post_transform)]

    if classes < 2 or len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise ShapeError(f"vectors_per_class must have a count for each of two or more labels, and there are {classes}")
    vectors = matrix("support_vectors", support_vectors, sum(vectors_per_class))
    pairs = classes * (classes - 1) // 2
    offsets = b.constant(vector("rho", rho, pairs))
    similarities = _similarities(b, x, vectors, kernel_type, kernel_params)
    margins = b.add(products(b, similarities, _pair_weights(coefficients, vectors_per_class)), offsets)

    # Each pair votes for its second class, and a positive margin moves that vote to the first.
    first, second = (np.eye(classes, dtype=F32)[:, each] for each in np.triu_indices(classes, 1))
    votes = b.add(products(b, b.cast(b.less(0, margins), F32), first - second), b.constant(second.sum(1)))
    if prob_a or prob_b:
        slopes, shifts = b.constant(-vector("prob_a", prob_a, pairs)), b.constant(vector("prob_b", prob_b, pairs))
        chances = b.map("sigmoid", b.sub(b.mul(margins, slopes), shifts))
        scores = transformed(b, _probabilities(b, chances, classes), post_transform)
    elif classes == 2:
        scores = both_classes(b, margins, post_transform, margin=post_transform in ("NONE", "LOGISTIC"))
    else:
        scores = transformed(b, margins, post_transform)
    return [labelled(b, best_class(b, votes), labels), scores]
