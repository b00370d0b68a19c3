"""NumPy arrays as machine code sees them: a type, and the address of dense, aligned elements."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gearline.program import memory

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

DENSE = 0x101  # NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED, in `array.flags.num`

# NumPy's ABI puts the data pointer straight after the object's header. Reading it there is ten times quicker than
# `array.ctypes.data`, which alone would cost as much as all the rest of a small run. Objects start at multiples of 8,
# so one pointer reaches that field of every array, at the index `id(array) >> 3`, and no object is made on the way.
DATA_POINTERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_uint64))
_NOWHERE = ctypes.c_int64()  # an empty array from another library may have a null pointer


def address_of(array: Array) -> int:
    return DATA_POINTERS[id(array) >> 3] or ctypes.addressof(_NOWHERE)


@functools.cache
def dtype_named(name: str) -> DType:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """`np.empty`, for a shape that may be more than the machine can hold."""
    memory.require(math.prod(shape) * dtype.itemsize)
    return np.empty(shape, dtype)


def dense(array: Array, dtype: DType) -> Array:
    """The same values as kernels read them, copied only if need be."""
    if array.dtype == dtype and dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        array = array.view(np.uint8)  # NumPy takes any nonzero byte for true, and kernels only 1
    if array.dtype == dtype and array.flags.num & DENSE == DENSE:
        return array
    copy = empty(array.shape, dtype)
    copy[...] = array
    return copy


def copy_from(address: int, shape: tuple[int, ...], dtype: DType) -> Array:
    array = empty(shape, dtype)
    ctypes.memmove(address_of(array), address, array.nbytes)
    return array
