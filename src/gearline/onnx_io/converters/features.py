"""The operators of `ai.onnx.ml` that prepare numeric features."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import BOOL, F32, F64, I64, Array, DType, highest, is_float
from gearline.onnx_io.converters.operands import check_min_rank, check_rank, resized_axis
from gearline.onnx_io.converters.scores import ML, vector, with_features
from gearline.onnx_io.labels import encoding
from gearline.onnx_io.registry import Context, NotNative, converts


def _per_feature(b: Context, x: Value, name: str, numbers: Sequence[float], dtype: DType) -> tuple[Value, Value]:
    """`x`, and an attribute with one number for all features or one for each."""
    if not numbers:
        raise ShapeError(f"{name} is required for an input of type {x.dtype.name}")
    if len(numbers) == 1:
        return x, b.constant(numbers[0], dtype)
    check_min_rank("X", x, 1)
    return with_features(b, x, len(numbers)), b.constant(numbers, dtype)


@converts("Scaler", domain=ML)
def scaler(b: Context, x: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Value:
    x = b.cast(x, F64 if x.dtype == F64 else F32)
    x = b.sub(*_per_feature(b, x, "offset", offset, x.dtype))
    return b.cast(b.mul(*_per_feature(b, x, "scale", scale, x.dtype)), F32)


@converts("Normalizer", domain=ML)
def normalizer(b: Context, x: Value, *, norm: str = "MAX") -> Value:
    b.choice("norm", norm, "MAX", "L1", "L2")
    check_rank("X", x, 1, 2)
    x = b.cast(x, F32)
    if norm == "MAX":
        size = b.reduce("max", b.where(b.map("isnan", x), -math.inf, x), [-1])
    elif norm == "L1":
        size = b.reduce("add", b.map("abs", x), [-1])
    else:
        size = b.map("sqrt", b.reduce("add", b.mul(x, x), [-1]))
    return b.div(x, b.where(b.equal(size, 0), 1, size))


@converts("Binarizer", domain=ML)
def binarizer(b: Context, x: Value, *, threshold: float = 0) -> Value:
    return b.cast(b.less(threshold, x if is_float(x.dtype) else b.cast(x, F64)), x.dtype)


@converts("Imputer", domain=ML)
def imputer(
    b: Context,
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Value:
    if is_float(x.dtype):
        x, fill = _per_feature(b, x, "imputed_value_floats", imputed_value_floats, x.dtype)
        missing = b.map("isnan", x) if math.isnan(replaced_value_float) else b.equal(x, replaced_value_float)
    else:
        x, fill = _per_feature(b, x, "imputed_value_int64s", imputed_value_int64s, I64)
        missing = b.equal(b.cast(x, I64), replaced_value_int64)
    return b.where(missing, b.cast(fill, x.dtype), x)


@converts("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(b: Context, x: Value, indices: Value) -> Value:
    check_min_rank("X", x, 1)
    return b.gather(b.unsqueeze(x, 0) if x.rank == 1 else x, b.reshape(indices, [indices.size]), -1)


@converts("FeatureVectorizer", domain=ML)
def feature_vectorizer(b: Context, *inputs: Value, inputdimensions: Sequence[int] = ()) -> Value:
    parts = []
    for x, length in zip(inputs, vector("inputdimensions", inputdimensions, len(inputs), dtype=I64), strict=True):
        check_min_rank("each input", x, 1)
        rows = b.reshape(x, (1, x.size) if x.rank == 1 else (x.shape[0], dims.product(x.shape[1:])))
        parts.append(resized_axis(b, b.cast(rows, F32), 1, b.length(int(length))))
    return b.concat(parts, 1)


@converts("OneHotEncoder", domain=ML)
def one_hot_encoder(
    b: Context, x: Value, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Value:
    if cats_strings or not cats_int64s:
        raise ShapeError(f"an input of type {x.dtype.name} needs cats_int64s, and no cats_strings")
    codes = b.cast(x, I64)
    if is_float(x.dtype):  # what a cast makes of NaN and of huge numbers differs between processors
        codes = b.where(b.less(b.map("abs", x), 2.0**63), codes, -(1 << 63))
    if not zeros:
        message = "with zeros=0 each element must be one of the categories, but ", None, " is not"
        codes = b.checked(codes, among(b, codes, np.array(cats_int64s, I64)), *message)
    return b.cast(b.equal(b.unsqueeze(codes, -1), b.constant(cats_int64s, I64)), F32)


def among(b: Context, x: Value, keys: Array) -> Value:
    """Whether each element is one of the keys."""
    return encoded(b, x, keys, np.ones(len(keys), BOOL), np.array(False))


def _indexed(b: Context, x: Value, keys: Array, values: Array, default: Array) -> Value:
    """By a table with a place for each integer from before the first key to after the last."""
    before, after = int(keys[0]) - 1, int(keys[-1]) + 1
    table = np.full(after - before + 1, default)
    table[keys.astype(I64) - before] = values
    return b.gather(b.constant(table), b.sub(b.clip(b.cast(x, I64), before, after), before), 0)


def _are_close(keys: Array) -> bool:
    """Whether sorted keys are integers with few enough gaps between them for a table."""
    if keys.dtype.kind != "i":
        return False
    first, last = int(keys[0]), int(keys[-1])
    return max(-first, last) < 1 << 31 and last - first < 8 * len(keys) + 256


def _searched(b: Context, x: Value, keys: Array, values: Array, default: Array) -> Value:
    """By a binary search, whose steps are written out. The keys are sorted and hold no NaN."""
    steps = (len(keys) - 1).bit_length()
    table = b.constant(np.pad(keys, (0, (1 << steps) - len(keys)), constant_values=highest(keys.dtype)))
    place = b.constant(0, I64)
    for step in (1 << n for n in reversed(range(steps))):
        place = b.add(place, b.where(b.less(b.gather(table, b.add(place, step - 1), 0), x), step, 0))
    found = b.gather(b.constant(np.append(values, np.full((1 << steps) - len(keys), default))), place, 0)
    return b.where(b.equal(b.gather(table, place, 0), x), found, b.constant(default))


@converts("LabelEncoder", domain=ML)
def label_encoder(b: Context, x: Value, **attributes: Any) -> Value:
    if b.opset < 2:
        raise NotNative("it gives strings")
    keys, values, default = encoding(attributes)
    if values.dtype == object:
        raise NotNative("it gives strings")
    return encoded(b, x, keys, values, default)


def encoded(b: Context, x: Value, keys: Array, values: Array, default: Array) -> Value:
    """The value of each element's key, or the default. Of equal keys the first counts, and a NaN equals a NaN."""
    if keys.dtype != x.dtype:
        raise ShapeError(f"the keys are of type {keys.dtype.name}, but the input is {x.type}")
    nan = keys != keys
    distinct, places = np.unique(keys[~nan], return_index=True)
    y = b.full(x.shape, b.constant(default), values.dtype)
    if distinct.size:
        y = (_indexed if _are_close(distinct) else _searched)(b, x, distinct, values[~nan][places], default)
    return b.where(b.map("isnan", x), b.constant(values[nan][0]), y) if nan.any() else y
