"""Element types, by the names under which a program stores them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gearline.errors import InvalidFile

_PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128 object"


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    if name in _PLAIN.split():
        return np.dtype(name)
    import ml_dtypes

    scalar = getattr(ml_dtypes, name, None)
    if not (isinstance(scalar, type) and issubclass(scalar, np.generic)):
        raise InvalidFile(f"The model has the element type {name!r:.40}, which this release does not know.")
    return np.dtype(scalar)
