"""What the models of `ai.onnx.ml` share: rows of features in, scores and labels out. No operator is registered here.

The specification leaves much open, above all for two classes. Exporters write what ONNX Runtime makes of it, so that
is the meaning here.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import F32, I64, Array, DType
from gearline.onnx_io.converters.operands import check_rank
from gearline.onnx_io.converters.selection import first_extreme
from gearline.onnx_io.registry import Context, NotNative
from gearline.ops.reduce import Softmax

ML = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in the order of TreeEnsemble's numbers

_ZERO = 1e-7  # scores up to this size are the zeros of SOFTMAX_ZERO
_WINITZKI = 0.147


def feature_rows(b: Context, x: Value, dtype: DType = F32) -> Value:
    """A vector is one row."""
    check_rank("X", x, 1, 2)
    return b.cast(x if x.rank == 2 else b.unsqueeze(x, 0), dtype)


def matrix(name: str, numbers: Sequence[float], rows: int) -> Array:
    if rows < 1 or not numbers or len(numbers) % rows:
        raise ShapeError(f"{name} must fill {rows} rows of one length, but has {len(numbers)} numbers")
    return np.array(numbers, F32).reshape(rows, -1)


def vector(name: str, numbers: Sequence[float] | Array, *lengths: int, dtype: DType = F32) -> Array:
    if len(numbers) not in lengths:
        allowed = " or ".join(map(str, dict.fromkeys(lengths)))
        raise ShapeError(f"{name} must have {allowed} elements, but has {len(numbers)}")
    return np.array(numbers, dtype)


def with_features(b: Context, x: Value, count: int) -> Value:
    return b.fit(x, (*x.shape[:-1], count), "the numbers of features in the input and in the model")


def products(b: Context, x: Value, vectors: Array) -> Value:
    """Of each row with each of the vectors."""
    return b.matmul(with_features(b, x, vectors.shape[1]), b.constant(np.ascontiguousarray(vectors.T)))


def class_labels(numbers: Sequence[int], strings: Sequence[str]) -> Sequence[int]:
    if strings:  # in a subgraph: elsewhere `with_numbered_classes` has taken them out
        raise NotNative("its labels are strings")
    return numbers


def best_class(b: Context, scores: Value) -> Value:
    """The first of the highest in each row. A NaN never wins, so a row of them gives the first class."""
    scores = b.where(b.map("isnan", scores), -math.inf, scores)
    return b.squeeze(first_extreme(b, scores, 1, largest=True), 1)


def labelled(b: Context, classes: Value, labels: Sequence[int]) -> Value:
    classes = b.reshape(b.cast(classes, I64), classes.shape[:1])
    return classes if list(labels) == list(range(len(labels))) else b.gather(b.constant(labels, I64), classes, 0)


def _probit(b: Context, p: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, as in ONNX's reference. It is within 0.2 %."""
    x = b.sub(b.mul(p, 2), 1)
    log = b.map("log", b.mul(b.sub(1, x), b.add(1, x)))
    half = b.add(b.mul(log, 0.5), 2 / (math.pi * _WINITZKI))
    square = b.sub(b.map("sqrt", b.sub(b.mul(half, half), b.div(log, _WINITZKI))), half)
    return b.mul(b.map("sqrt", b.mul(b.map("max", square, 0), 2)), b.map("sign", x))


def transformed(b: Context, scores: Value, transform: str) -> Value:
    """Applies a `post_transform` to each row. Only PROBIT changes a row of one score."""
    b.choice("post_transform", transform, *TRANSFORMS)
    if transform == "PROBIT":
        return _probit(b, scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return b.map("sigmoid", scores)
    if transform == "SOFTMAX_ZERO":
        scores = b.where(b.map("less_equal", b.map("abs", scores), _ZERO), -math.inf, scores)
    return b.emit(Softmax(), scores)


def both_classes(b: Context, score: Value, transform: str, *, margin: bool) -> Value:
    """The scores of two classes from that of the second, which is a margin around 0 or else a probability."""
    b.choice("post_transform", transform, *TRANSFORMS)
    second = b.constant([False, True])
    pair = b.where(second, score, b.map("neg", score) if margin else b.sub(1, score))
    return transformed(b, pair, transform) if transform == "PROBIT" or (margin and transform == "LOGISTIC") else pair
