"""Tensors as the Open Inference Protocol writes them: in JSON, or as the bytes of Triton's binary extension."""

from __future__ import annotations

import itertools
import json
import math
import struct
from typing import Any

import numpy as np
import orjson

from gearline.api.info import ValueInfo
from gearline.casting import astype
from gearline.runtime.arrays import Array, DType
from gearline.server.errors import Refusal, invalid

_DATATYPES = {
    **{f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "object": "BYTES",
}
_LENGTH = struct.Struct("<I")  # before each element of a BYTES tensor
_MOST_AXES = 32


def datatype(dtype: DType | None) -> str | None:
    """None if the protocol has no such type. What is not a tensor is given as BYTES: see `as_tensor`."""
    return "BYTES" if dtype is None else _DATATYPES.get(dtype.name)


def metadata(value: ValueInfo) -> dict[str, Any]:
    shape = [-1] if value.shape is None else [n if isinstance(n, int) else -1 for n in value.shape]
    return {"name": value.name, "datatype": datatype(value.dtype), "shape": shape}


def checked_shape(name: str, shape: list[Any]) -> tuple[int, ...]:
    if len(shape) > _MOST_AXES or not all(type(n) is int and 0 <= n < 1 << 63 for n in shape):
        raise invalid(f"The shape of input {name!r} must be at most {_MOST_AXES} lengths that are not negative.")
    return tuple(shape)


def from_json(name: str, dtype: DType, shape: tuple[int, ...], data: list[Any]) -> Array:
    """`data` is flat, or nested exactly as the shape says. No value is changed, except that floats are rounded."""
    if data and type(data[0]) is list:
        data = [data]
        for length in shape:
            if not all(type(inner) is list and len(inner) == length for inner in data):
                raise invalid(f"The data of input {name!r} must be flat, or nested as its shape {list(shape)}.")
            data = list(itertools.chain.from_iterable(data))
    if len(data) != math.prod(shape):
        raise invalid(f"Input {name!r} has the shape {list(shape)}, but {len(data)} elements.")
    is_float = "float" in dtype.name
    allowed = {int, float} if is_float else {str if dtype.hasobject else bool if dtype.kind == "b" else int}
    if not set(map(type, data)) <= allowed:
        raise invalid(f"Input {name!r} has an element that is not {datatype(dtype)}.")
    try:
        array = given = np.array(data, np.float64 if is_float else dtype)
        if is_float:
            with np.errstate(over="ignore"):
                array = astype(given, dtype)
            if (np.isfinite(given) & ~np.isfinite(array)).any():
                raise OverflowError
        if dtype.hasobject:
            "".join(data).encode()
    except (OverflowError, UnicodeEncodeError):
        raise invalid(f"Input {name!r} has an element that {datatype(dtype)} cannot hold.") from None
    return _shaped(name, array, shape)


def from_bytes(name: str, dtype: DType, shape: tuple[int, ...], data: memoryview) -> Array:
    count = math.prod(shape)
    if dtype.hasobject:
        return _shaped(name, _strings(name, count, data), shape)
    if len(data) != count * dtype.itemsize:
        raise invalid(f"Input {name!r} of shape {list(shape)} takes {count * dtype.itemsize} bytes, not {len(data)}.")
    return _shaped(name, np.frombuffer(data, dtype), shape)


def as_tensor(value: object) -> Array:
    """An output as an array. A sequence or a map, such as a classifier's ZipMap, becomes a JSON text for each item."""
    if isinstance(value, np.ndarray):
        return value
    items = value if isinstance(value, list) else [] if value is None else [value]
    return np.array([json.dumps(item, default=lambda array: array.tolist()) for item in items], object)


def to_json_data(array: Array) -> Any:
    """The flat elements, for `to_json`."""
    if array.dtype.hasobject:
        return array.reshape(-1).tolist()
    is_narrow = array.dtype.name in ("float16", "bfloat16")
    flat = np.ascontiguousarray(array, np.float32 if is_narrow else None).reshape(-1)
    if flat.dtype.kind == "f" and not np.isfinite(flat).all():  # JSON has no form for these, and null would lose them
        return orjson.Fragment(json.dumps(flat.tolist()))
    return flat


def to_bytes(array: Array) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    return b"".join(_LENGTH.pack(len(data)) + data for data in (text.encode() for text in array.flat))


def _strings(name: str, count: int, data: memoryview) -> Array:
    def damaged() -> Refusal:
        return invalid(f"The bytes of input {name!r} must be {count} texts in UTF-8, each after its length.")

    texts, end = list[str](), 0
    try:
        while len(texts) < count:
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            texts.append(str(data[start:end], "utf-8"))
    except (struct.error, UnicodeDecodeError):
        raise damaged() from None
    if end != len(data):
        raise damaged()
    return np.array(texts, object)


def _shaped(name: str, flat: Array, shape: tuple[int, ...]) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError:  # no elements, but other axes that are too long for NumPy
        raise invalid(f"The shape of input {name!r} is too large.") from None
