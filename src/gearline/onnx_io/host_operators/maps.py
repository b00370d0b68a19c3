"""The operators of `ai.onnx.ml` that make a tensor of a map."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from gearline.graph.core import ShapeError
from gearline.graph.dtypes import F32, I64, DType
from gearline.onnx_io.attributes import check_choice
from gearline.onnx_io.boundary import element_type, tensor_proto
from gearline.onnx_io.host_operators.casts import from_strings
from gearline.onnx_io.host_operators.table import ML, STRING, Prepared, prepares


def _values_type(x: onnx.TypeProto) -> DType:
    return element_type(x.map_type.value_type) or F32


def _blank(length: int, dtype: DType, string: str) -> Any:
    return np.array([[string] * length], STRING) if dtype == STRING else np.zeros((1, length), dtype)


def _check_map(given: object, key: type | tuple[type, ...], values: DType) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping):
        raise TypeError("the input must be a dict")
    for name, value in given.items():
        if not isinstance(name, key) or isinstance(value, str) != (values == STRING):
            raise TypeError(f"the map's type does not allow the entry {name!r}: {value!r}")
    return given


@prepares("DictVectorizer", ML)
def dict_vectorizer(
    x: onnx.TypeProto, *, string_vocabulary: Sequence[str] = (), int64_vocabulary: Sequence[int] = ()
) -> Prepared:
    has_strings = x.map_type.key_type == onnx.TensorProto.STRING if x.ByteSize() else bool(string_vocabulary)
    vocabulary, dtype = string_vocabulary if has_strings else int64_vocabulary, _values_type(x)
    if not vocabulary:
        raise ShapeError(f"the map's keys need {'string' if has_strings else 'int64'}_vocabulary")
    columns: dict[object, list[int]] = {}
    for column, key in enumerate(vocabulary):
        columns.setdefault(key, []).append(column)

    @np.errstate(all="ignore")
    def run(given: object) -> Any:
        row = _blank(len(vocabulary), dtype, "")
        for key, value in _check_map(given, str if has_strings else (int, np.integer), dtype).items():
            for column in columns.get(key, ()):
                row[0, column] = value
        return row

    return Prepared(run, [tensor_proto(dtype, [1, len(vocabulary)])])


@prepares("CastMap", ML)
def cast_map(x: onnx.TypeProto, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Prepared:
    """DENSE gives the values in the order of their keys. SPARSE puts each at its key, if that is below `max_map`."""
    targets = {"TO_FLOAT": F32, "TO_INT64": I64, "TO_STRING": STRING}
    check_choice("cast_to", cast_to, *targets)
    check_choice("map_form", map_form, "DENSE", "SPARSE")
    source, target, sparse = _values_type(x), targets[cast_to], map_form == "SPARSE"
    if sparse and max_map < 1:
        raise ShapeError(f"max_map must be positive, but is {max_map}")

    @np.errstate(all="ignore")
    def run(given: object) -> Any:
        entries = _check_map(given, (int, np.integer), source)
        keys = sorted(key for key in entries if not sparse or key < max_map)
        values = np.array([entries[key] for key in keys], source)
        if source != target and STRING in (source, target):
            values = from_strings(values, target) if source == STRING else np.array([f"{n:f}" for n in values], STRING)
        if not sparse:
            return values.astype(target)[None]
        if keys and keys[0] < 0:
            raise ValueError(f"a key may not be negative, but one is {keys[0]}")
        row = _blank(max_map, target, "0.f")
        row[0, keys] = values.astype(target)
        return row

    return Prepared(run, [tensor_proto(target, [1, max_map if sparse else None])])
