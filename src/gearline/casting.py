"""Converts arrays between element types, with the same results on every release of `ml_dtypes`.

Its releases differ in whether they round a float64 or a wide integer once or twice, and in what a float that is out of
range gives as an integer. They agree on float32, so conversions of its types go through that.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_REGISTERED = 2  # `dtype.isbuiltin` of the types that a library has added to NumPy


def astype(array: Any, dtype: np.dtype[Any]) -> Array:
    """Like `array.astype(dtype, copy=False)`. A float is rounded once, to the nearest.

    As int4 or int2, a number wraps around, and a float that int32 cannot hold gives 0.
    """
    x: Array = np.asarray(array)
    if x.dtype == dtype:
        return x
    if x.dtype.isbuiltin == _REGISTERED:
        x = x.astype(np.int8 if "int" in x.dtype.name else np.float32)
    if dtype.isbuiltin != _REGISTERED or x.dtype.kind not in "fiu":
        return x.astype(dtype, copy=False)
    with np.errstate(all="ignore"):
        if "int" not in dtype.name:
            return _rounded_to_odd(x).astype(dtype)
        if x.dtype.kind == "f":
            x = np.where(np.abs(x.astype(np.float64)) < 2**31, x, 0).astype(np.int32)
        return x.astype(dtype)


def _rounded_to_odd(x: Array) -> Array:
    """As float32, where an inexact number becomes the neighbour whose last bit is set.

    That neighbour is never a tie for a narrower type, so a second rounding gives what one alone would have.
    """
    if np.can_cast(x.dtype, np.float32):
        return x.astype(np.float32, copy=False)
    if x.dtype.kind != "f" and x.itemsize == 8:  # the same step, down to the 53 bits of a float64
        low = x & 0x7FF
        x = np.where((np.abs(x.astype(np.float64)) >= 2.0**53) & (low != 0), (x - low) | 0x800, x)
    wide = x.astype(np.float64, copy=False)
    near = wide.astype(np.float32)
    truncated = near.view(np.uint32) - (np.abs(near) > np.abs(wide))
    return np.asarray(truncated | (near != wide), np.uint32).view(np.float32)
