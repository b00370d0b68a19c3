"""The operators of `ai.onnx.ml` on strings and maps. Each reads its attributes once, and gives a function."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gearline.graph.dtypes import F32, I64, Array
from gearline.onnx_io.labels import encoding
from gearline.string_codes import StringCodes

Function = Callable[..., Any]

_MOST_DISPLAYED = 16


def _look_up(keys: Sequence[Any], values: Array, default: Any) -> Function:
    """Of equal keys the first counts, and a NaN equals a NaN."""
    places = {key: place for place, key in reversed(list(enumerate(keys)))}
    nan = next((place for place, key in enumerate(keys) if key != key), None)
    table = np.append(values, np.array(default, values.dtype))
    listed = len(keys) if list(keys) == list(range(len(keys))) else 0  # as the numbers of classes are

    def run(x: Array) -> Any:
        if listed and x.dtype is I64 and x.ndim:
            if x.size == 1 and 0 <= x.item() < listed:
                return table[x]
            return table.take(np.minimum(x.view(np.uint64), listed).view(I64))
        found = np.fromiter(map(places.get, x.ravel().tolist(), itertools.repeat(-1)), I64, x.size)
        if nan is not None:
            found[np.isnan(x).ravel()] = nan
        return table[found].reshape(x.shape)

    return run


class Coder:
    """Gives strings their codes."""

    def __init__(self, cats_strings: Sequence[str] = (), cats_int64s: Sequence[int] = ()) -> None:
        self.table = StringCodes(zip(cats_strings, cats_int64s, strict=True))

    def __call__(self, x: Array) -> Any:
        return np.fromiter(map(self.table.__getitem__, x.ravel().tolist()), I64, x.size).reshape(x.shape)


def _category_mapper(
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Function:
    if len(cats_int64s) != len(cats_strings):
        raise ValueError(f"there are {len(cats_int64s)} cats_int64s but {len(cats_strings)} cats_strings")
    numbers = _look_up(cats_strings, np.array(cats_int64s, I64), default_int64)
    strings = _look_up(cats_int64s, np.array(cats_strings, object), default_string)
    return lambda x: strings(x) if x.dtype is I64 or x.dtype.kind not in "OU" else numbers(x)


def _label_encoder(classes_strings: Sequence[str] = (), **attributes: Any) -> Function:
    if classes_strings:  # opset 1
        return _category_mapper(range(len(classes_strings)), classes_strings, **attributes)
    keys, values, default = encoding(attributes)
    return _look_up(keys.tolist(), values, default)


def _one_hot_encoder(cats_strings: Sequence[str] = (), cats_int64s: Sequence[int] = (), zeros: int = 1) -> Function:
    columns = np.arange(len(cats_strings or cats_int64s))
    look_up = _look_up(cats_strings or cats_int64s, columns, -1)

    def run(x: Array) -> Any:
        places = look_up(x)
        if not zeros and (places < 0).any():
            raise ValueError(f"{x[places < 0][0]!r} is none of the categories")
        return (places[..., None] == columns).astype(F32)

    return run


def _zip_map(classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()) -> Function:
    labels = classlabels_strings or classlabels_int64s
    count, maps = len(labels), _map_maker(labels)

    def run(x: Array) -> Any:
        if x.ndim not in (1, 2) or x.shape[-1] != count:
            raise ValueError(f"each row must have a score for each of {count} labels")
        return maps(x)

    return run


def _map_maker(labels: Sequence[Any]) -> Function:
    """For a few labels this writes a dict display, which is three times as quick. They enter it as variables."""
    if not 1 < len(labels) <= _MOST_DISPLAYED:
        return lambda x: list(map(dict, map(zip, itertools.repeat(labels), np.atleast_2d(x).tolist())))
    numbers = range(len(labels))
    entries, scores = ", ".join(f"label{n}: score{n}" for n in numbers), ", ".join(f"score{n}" for n in numbers)
    # A list for each of many rows would keep the garbage collector busy.
    rows = f"(x.tolist() if x.shape[0] < 8 and x.ndim == 2 else zip(*[iter(x.ravel().tolist())] * {len(labels)}))"
    function: Function = eval(
        f"lambda x: [{{{entries}}} for {scores} in {rows}]", {f"label{n}": label for n, label in enumerate(labels)}
    )
    return function


def _array_feature_extractor() -> Function:
    return lambda x, indices: (x if x.ndim > 1 else x.reshape(1, -1)).take(indices.ravel(), -1)


LABEL_OPERATORS: dict[str, Callable[..., Function]] = {
    "ArrayFeatureExtractor": _array_feature_extractor,
    "CategoryMapper": _category_mapper,
    "LabelEncoder": _label_encoder,
    "OneHotEncoder": _one_hot_encoder,
    "ZipMap": _zip_map,
}
