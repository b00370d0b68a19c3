"""Element types. They are NumPy's own, with those of `ml_dtypes` for the narrow ones."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
I16: DType = np.dtype(np.int16)
U16: DType = np.dtype(np.uint16)
I32: DType = np.dtype(np.int32)
U32: DType = np.dtype(np.uint32)
I64: DType = np.dtype(np.int64)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

_FLOATS = frozenset({F16, BF16, F32, F64})


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_arithmetic(dtype: DType) -> bool:
    """Whether kernels compute with it. They can move all others of one byte (float8, int4), as bits."""
    return dtype in _FLOATS or dtype.kind in "iub"


def is_storable(dtype: DType) -> bool:
    return is_arithmetic(dtype) or dtype.itemsize == 1


def working(dtype: DType) -> DType:
    """The type that holds an element while a kernel works on it."""
    if dtype in (F16, BF16):
        return F32
    return dtype if is_arithmetic(dtype) else U8


def lowest(dtype: DType) -> float:
    return -np.inf if is_float(dtype) else False if dtype == BOOL else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> float:
    return np.inf if is_float(dtype) else True if dtype == BOOL else int(np.iinfo(dtype).max)
