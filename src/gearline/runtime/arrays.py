"""NumPy arrays as machine code sees them: a type, and the address of dense, aligned elements."""

from __future__ import annotations

import ctypes
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gearline.errors import OutOfMemory
from gearline.program.abi import ALIGNMENT
from gearline.program.dtypes import dtype_named as dtype_named
from gearline.system import budget

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

DENSE = 0x101  # NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED, in `array.flags.num`

# NumPy aligns to 16 bytes, so a vector that a kernel stores would straddle two cache lines. From this size on, that
# costs more than aligning does.
LARGE = 1 << 17

# NumPy's ABI puts the data pointer straight after the object's header. Reading it there is ten times quicker than
# `array.ctypes.data`, which alone would cost as much as all the rest of a small run. Objects start at multiples of 8,
# so one pointer reaches that field of every array, at the index `id(array) >> 3`, and no object is made on the way.
# Use `address_of`. Only `Instance.run` has it in line, since the calls alone would add 3% to a small run.
DATA_POINTERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_uint64))
_NOWHERE = ctypes.c_int64()  # an empty array from another library may have a null pointer
# The address space from 1 on as one buffer, in which a view is made much sooner than through ctypes.
_ALL_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(1))


def address_of(array: Array) -> int:
    return DATA_POINTERS[id(array) >> 3] or ctypes.addressof(_NOWHERE)


def has_floats(value: object) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """`np.empty`, for a shape that may be more than the machine can hold. A large array starts at a cache line."""
    size = math.prod(shape) * dtype.itemsize
    try:
        if size < LARGE or dtype.hasobject:
            return budget.granted(size, lambda: np.empty(shape, dtype))
        room = budget.granted(size, lambda: np.empty(size + ALIGNMENT, np.uint8))
        return np.ndarray(shape, dtype, room, -address_of(room) % ALIGNMENT)
    except MemoryError as error:
        raise OutOfMemory(f"An array needs more memory than there is. {error}") from None


def dense(array: Array, dtype: DType) -> Array:
    """The array as kernels read it: C-contiguous, aligned and of this type. It is copied only if need be."""
    if array.dtype == dtype and dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        array = array.view(np.uint8)  # NumPy takes any nonzero byte for true, and kernels only 1
    if array.dtype == dtype and array.flags.num & DENSE == DENSE:
        return array
    return copy_of(array, dtype)


def view_of(address: int, shape: tuple[int, ...], dtype: DType) -> Array:
    """The memory at an address, as an array that does not keep it alive. Only an empty value may have the address 0."""
    return np.ndarray(shape, dtype, _ALL_MEMORY, max(address - 1, 0))


def copy_from(address: int, shape: tuple[int, ...], dtype: DType) -> Array:
    view = view_of(address, shape, dtype)
    return view.copy() if view.nbytes < budget.LEAST_COUNTED else copy_of(view)


def copy_of(array: Array, dtype: DType | None = None) -> Array:
    """A dense copy, of an array that may stand for more elements than the machine can hold."""
    copy = empty(array.shape, array.dtype if dtype is None else dtype)
    copy[...] = array
    return copy
