"""Casts to and from strings, which write and read numbers as ONNX Runtime does."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

import numpy as np
import onnx

from gearline.casting import astype
from gearline.graph.dtypes import Array, DType
from gearline.onnx_io.boundary import element_type
from gearline.onnx_io.host_operators.table import STRING, Prepared, prepares

# As in C, a number ends where its digits do.
_INTEGER = re.compile(r"\s*[-+]?\d+", re.ASCII)
_HEXADECIMAL = re.compile(r"\s*[-+]?0x([\da-f]+\.?[\da-f]*|\.[\da-f]+)(p[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_REAL = re.compile(r"\s*[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|nan)", re.ASCII | re.IGNORECASE)


@prepares("Cast")
def cast(x: onnx.TypeProto, *, to: int, saturate: int = 1, round_mode: str = "up") -> Prepared | None:
    return _cast(element_type(x), element_type(onnx.helper.make_tensor_type_proto(to, None)))


@prepares("CastLike")
def cast_like(x: onnx.TypeProto, like: onnx.TypeProto, *, saturate: int = 1, round_mode: str = "up") -> Prepared | None:
    return _cast(element_type(x), element_type(like))


def _cast(source: DType | None, target: DType | None) -> Prepared | None:
    if target is None or STRING not in (source, target) or (target != STRING and target.name.startswith("float8")):
        return None
    convert = to_strings if target == STRING else functools.partial(from_strings, dtype=target)
    return Prepared(np.errstate(all="ignore")(lambda x, like=None: convert(x)))


def to_strings(x: Array) -> Any:
    if x.dtype == STRING:
        return x
    if _is_integral(x.dtype):
        texts = [str(int(n)) for n in x.flat]
    else:
        texts = list(map(_real_text, x.astype(np.float64).ravel().tolist()))
    return np.array(texts, STRING).reshape(x.shape)


def _real_text(x: float) -> str:
    return "NaN" if math.isnan(x) else f"{x:.8G}" if math.isinf(x) else f"{x:.8g}"


def from_strings(x: Array, dtype: DType) -> Any:
    if not _is_integral(dtype):
        return astype(np.array(list(map(_real, x.flat)), np.float64), dtype).reshape(x.shape)
    numbers = [int(_prefix(_INTEGER, text)) for text in x.flat]
    if wrong := [n for n in numbers if not -(1 << 63) <= n < 1 << (63 if dtype.kind == "i" else 64)]:
        raise ValueError(f"{wrong[0]} does not fit 64 bits")
    return astype(np.array([n % (1 << 64) for n in numbers], np.uint64), dtype).reshape(x.shape)


def _real(text: str) -> float:
    return float.fromhex(match[0]) if (match := _HEXADECIMAL.match(text)) else float(_prefix(_REAL, text))


def _prefix(number: re.Pattern[str], text: str) -> str:
    if not (match := number.match(text)):
        raise ValueError(f"{text!r} is not a number")
    return match[0]


def _is_integral(dtype: DType) -> bool:
    return dtype.kind == "b" or "int" in dtype.name
