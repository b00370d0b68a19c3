"""Conversions between element types.

Types of 8 bits or fewer are stored one to a byte, as `ml_dtypes` does, and kernels only move their bits. So they are
converted by integer arithmetic on those bits, which fuses like any other map.
"""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from gearline.casting import astype
from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    U8,
    Array,
    DType,
    is_arithmetic,
    is_float,
    is_storable,
)
from gearline.onnx_io.registry import Context, NotNative, converts
from gearline.ops.build import GraphBuilder

_INTEGERS = frozenset(map(np.dtype, (ml_dtypes.int2, ml_dtypes.uint2, ml_dtypes.int4, ml_dtypes.uint4)))
_UNSIGNED_ZERO = frozenset(map(np.dtype, (ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz)))
_POWERS_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
_ROUNDING = {"up": (1 << 52) - 1, "nearest": 1 << 51, "down": 0}  # what to add to a float64 before cutting its fraction


def _limits(dtype: DType) -> Any:
    describe: Any = ml_dtypes.iinfo if dtype in _INTEGERS else ml_dtypes.finfo
    return describe(dtype)


def bit_width(dtype: DType) -> int:
    return 8 * dtype.itemsize if is_arithmetic(dtype) else int(_limits(dtype).bits)


def convert(b: GraphBuilder, x: Value, dtype: DType, *, saturate: bool = True, round_mode: str = "up") -> Value:
    """ONNX's `Cast`, between any two real types. Integers wrap around; `saturate` is about the 8-bit floats."""
    if round_mode not in _ROUNDING:
        raise ShapeError(f"round_mode must be one of {', '.join(map(repr, _ROUNDING))}, but is {round_mode!r}")
    if not is_storable(dtype):
        raise NotNative(f"kernels have no type {dtype.name}")
    if x.dtype == dtype:
        return x
    if not is_arithmetic(x.dtype):
        x = _unpacked(b, x)
    if is_arithmetic(dtype):
        return b.cast(x, dtype)
    if dtype == _POWERS_OF_TWO:
        code = _power_code(b, b.cast(x, F64), saturate, round_mode)
    elif x.data is not None:
        return b.constant(_narrowed(x.data, dtype, saturate))
    elif dtype in _INTEGERS:
        code = _integer_code(b, x, dtype)
    else:
        # Integers that float32 would round are far beyond the range of all these types.
        code = _float_code(b, x if x.dtype == F64 else b.cast(x, F32), dtype, saturate)
    return b.bitcast(b.cast(code, U8), dtype)


def widened(b: GraphBuilder, x: Value) -> Value:
    """Narrow floats as float32, for a formula that must not round after each of its steps."""
    return b.cast(x, F32) if is_float(x.dtype) and x.dtype != F64 else x


def _unpacked(b: GraphBuilder, x: Value) -> Value:
    """The same numbers in a type that kernels compute with."""
    if x.data is not None:
        return b.constant(x.data.astype(I8 if x.dtype in _INTEGERS else F32))
    if x.dtype not in _INTEGERS:
        return b.gather(b.constant(np.arange(256, dtype=U8).view(x.dtype).astype(F32)), b.bitcast(x, U8), 0)
    spare, byte = 8 - bit_width(x.dtype), I8 if _limits(x.dtype).min else U8
    return b.map("shift_right", b.map("shift_left", b.bitcast(x, byte), spare), spare)


def _narrowed(data: Array, dtype: DType, saturate: bool) -> Array:
    with np.errstate(all="ignore"):
        if dtype in _INTEGERS:
            return astype(data, dtype)
        wide, limit = data.astype(F64 if data.dtype == F64 else F32), float(_limits(dtype).max)
        return astype(wide.clip(-limit, limit) if saturate else wide, dtype)


def _code(number: float, dtype: DType) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(number, F32).astype(dtype).view(U8))


def _integer_code(b: GraphBuilder, x: Value, dtype: DType) -> Value:
    """ONNX leaves a float that is out of range undefined. It wraps around, as ONNX's own tests expect."""
    if is_float(x.dtype):
        x = b.where(b.less(b.map("abs", widened(b, x)), 2.0**31), x, 0)
    return b.map("and", b.cast(x, I32), (1 << _limits(dtype).bits) - 1)


def _float_code(b: GraphBuilder, x: Value, dtype: DType, saturate: bool) -> Value:
    """The bits of the nearest number of a narrow float type. Ties go to the even one."""
    old, new, integer = _limits(x.dtype), _limits(dtype), I64 if x.dtype == F64 else I32
    size, cut = b.map("abs", x), old.nmant - new.nmant
    # With the exponent's bias changed, the code is the leading bits. A carry from rounding moves into the exponent.
    rebiased = b.sub(b.bitcast(size, integer), (new.minexp - old.minexp) << old.nmant)
    odd = b.map("and", b.map("shift_right", rebiased, cut), 1)
    normal = b.map("shift_right", b.add(b.add(rebiased, odd), (1 << (cut - 1)) - 1), cut)
    subnormal = b.cast(b.map("round", b.mul(size, 2.0 ** (new.nmant - new.minexp))), integer)
    code = b.where(b.less(size, 2.0**new.minexp), subnormal, normal)

    largest = _code(float(new.max), dtype)
    code = b.where(b.less(largest, code), largest if saturate else _code(math.inf, dtype), code)
    negative = b.less(b.bitcast(x, integer), 0)
    if dtype in _UNSIGNED_ZERO:
        negative = b.map("and", negative, b.less(0, code))
    code = b.where(negative, b.map("or", code, 1 << (new.bits - 1)), code)
    return b.where(b.map("isnan", x), _code(math.nan, dtype), code)


def _power_code(b: GraphBuilder, x: Value, saturate: bool, round_mode: str) -> Value:
    """The bits of float8e8m0, which are an exponent alone, for a float64. The sign is ignored."""
    size = b.map("abs", x)
    inside = b.clip(size, 2.0**-127, 2.0**127)
    exponent = b.map("shift_right", b.add(b.bitcast(inside, I64), _ROUNDING[round_mode]), 52)
    return b.where(b.equal(inside, inside if saturate else size), b.sub(exponent, 1023 - 127), 0xFF)


def _cast(b: Context, x: Value, dtype: DType, saturate: int, round_mode: str) -> Value:
    if dtype in _UNSIGNED_ZERO and x.dtype != dtype and b.opset < 24:  # infinities did not yet saturate
        x = convert(b, x, F64 if x.dtype == F64 else F32)
        x = b.where(b.equal(b.map("abs", x), math.inf), math.nan, x)
    if dtype in (F16, BF16) and x.dtype != dtype:
        return b.explicit_cast(x if is_arithmetic(x.dtype) else _unpacked(b, x), dtype)
    return convert(b, x, dtype, saturate=bool(saturate), round_mode=round_mode)


@converts("Cast")
def cast(b: Context, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(b, x, b.dtype(to), saturate, round_mode)


@converts("CastLike")
def cast_like(b: Context, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(b, x, like.dtype, saturate, round_mode)


@converts("BitCast")
def bitcast(b: Context, x: Value, *, to: int) -> Value:
    if not is_storable(dtype := b.dtype(to)):
        raise NotNative(f"kernels have no type {dtype.name}")
    if bit_width(x.dtype) != bit_width(dtype):
        raise ShapeError(f"{x.dtype.name} has {bit_width(x.dtype)} bits, but {dtype.name} has {bit_width(dtype)}")
    return b.bitcast(x, dtype)
