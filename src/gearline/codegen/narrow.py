"""Conversions between float32 and the 16-bit floats, which kernels hold as uint16 bits.

LLVM would call a helper library for most of them, and an image links against none.
"""

from __future__ import annotations

from gearline.codegen.values import Val
from gearline.graph.dtypes import BF16, F16, F32, F64, I32, I64, U16, U32, U64, DType


def _has_half_instructions(x: Val) -> bool:
    return not x.k.target.features.isdisjoint({"f16c", "asimd"})


def _half_type(x: Val) -> str:
    return "half" if x.lanes == 1 else f"<{x.lanes} x half>"


def widen(bits: Val, dtype: DType) -> Val:
    k = bits.k
    if dtype == BF16:
        return (bits.to(U32) << 16).view(F32)
    if _has_half_instructions(bits):
        half = k.emit(f"bitcast {bits} to {_half_type(bits)}", U16, bits.lanes, (bits,))
        wide = k.constant(0, F32, bits.lanes).type
        return k.emit(f"fpext {_half_type(bits)} {half.ref} to {wide}", F32, bits.lanes, (half,))
    size = bits.to(U32) & 0x7FFF
    normal = (size << 13) + k.select(size >= 0x7C00, k.constant(0x70000000, U32), 0x38000000)
    tiny = (size.to(I32).to(F32) * 2.0**-24).view(U32)
    return (k.select(size < 0x400, tiny, normal) | (bits.to(U32) & 0x8000) << 16).view(F32)


def narrow(x: Val, dtype: DType) -> Val:
    """Converts float32 to the bits of a 16-bit float, rounding to the nearest, and ties to even."""
    k, bits = x.k, x.view(U32)
    if dtype == BF16:
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return k.select(x.ne(x), bits >> 16 | 0x40, rounded).to(U16)
    if _has_half_instructions(x):
        half = k.emit(f"fptrunc {x} to {_half_type(x)}", U16, x.lanes, (x,))
        return k.emit(f"bitcast {_half_type(x)} {half.ref} to {half.type}", U16, x.lanes, (half,))
    size = bits & 0x7FFFFFFF
    normal = k.smaller((size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    tiny = (size.view(F32) + 0.5).view(U32) - 0x3F000000  # the addition rounds to a multiple of 2**-24
    result = k.select(x.ne(x), 0x7E00, k.select(size < 0x38800000, tiny, normal))
    return (result | bits >> 16 & 0x8000).to(U16)


def rounded_to(x: Val, dtype: DType) -> Val:
    """The value of type `dtype` nearest to `x`, in that type's working type."""
    if dtype not in (F16, BF16):
        return x.to(dtype)
    # Integers that float32 would round are beyond the range of float16.
    exact = x.dtype == F32 or x.dtype.itemsize < 4 or (x.dtype != F64 and dtype == F16)
    return widen(narrow(x.to(F32) if exact else _rounded_to_odd(x), dtype), dtype)


def _rounded_to_odd(x: Val) -> Val:
    """As float32, where an inexact number becomes the neighbour whose last bit is set.

    That neighbour is never a tie for a narrower type, so a second rounding gives what one alone would have.
    """
    k = x.k
    if x.dtype in (I64, U64):  # the same step, down to the 53 bits of a float64
        low = x & 0x7FF
        x = k.select((k.intrinsic("fabs", x.to(F64)) >= 2.0**53) & low.ne(0), (x - low) | 0x800, x)
    wide = x.to(F64)
    back, bits = wide.to(F32).to(F64), wide.to(F32).view(U32)
    toward_zero = bits - (k.intrinsic("fabs", back) > k.intrinsic("fabs", wide)).to(U32)
    return k.select(back.ne(wide), toward_zero | 1, bits).view(F32)
