"""Chooses the types in which a product is computed: the narrowest that change no result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gearline.cpu.kernels.operands import BF16_PAIRS, FLOATS, Operands
from gearline.graph import dims
from gearline.graph.core import Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BF16, F16, F32, F64, I8, I16, I32, U8, Array, DType
from gearline.passes.quantised_products import as_code, byte_source
from gearline.passes.rewrite import Rewriter, Settings, operands

_SMALL_WEIGHTS = 1 << 14
_CACHED_SHARE = 16  # weights below this share of the cache's bytes stay there, so their width costs nothing
MANY_ROWS = 64


@dataclass(frozen=True)
class Factors:
    """A product's operands in their chosen types: it is `(x - zero) @ w`. `zero` is int32, one for each row."""

    operands: Operands
    x: Value
    w: Value
    zero: Value | None = None


def factors(b: Rewriter, x: Value, w: Value, rows: Dim, settings: Settings) -> Factors:
    if x.dtype == I16:
        return _integers(b, x, w, settings)
    if x.dtype == F64:
        return Factors(Operands(F64, F64), x, w)
    source = as_bfloat16(x, settings)
    if source and (w.dtype == BF16 or (w.data is not None and w.dtype == F32 and _fits_bfloat16(w.data))):
        return Factors(BF16_PAIRS, source, w)
    x = b.cast(x, F32)
    cached = dims.at_most(MANY_ROWS, rows) and dims.at_most(w.size, settings.target.l2_bytes // _CACHED_SHARE)
    if w.data is None or cached or not dims.at_most(_SMALL_WEIGHTS, w.size) or "narrow_weights" in settings.disabled:
        return Factors(FLOATS, x, w)
    return Factors(Operands(F32, _narrowest(w.data, settings) if w.dtype == F32 else w.dtype), x, w)


def as_bfloat16(x: Value, settings: Settings) -> Value | None:
    """`x` as bfloat16, if that is what it holds and the processor multiplies. Those instructions flush denormals."""
    if BF16.name not in settings.target.dots or "flush_denormals" in settings.disabled:
        return None
    return next((source for source in (x, *operands(x, "cast")) if source.dtype == BF16), None)


def byte_type(settings: Settings) -> DType | None:
    """The kind of bytes that the processor multiplies by int8, if any."""
    return next((dtype for dtype in (U8, I8) if dtype.name in settings.target.dots), None)


def _samples(w: Array) -> tuple[Array, Array]:
    """The first row and then the whole, since testing a row settles most cases."""
    return w[(0,) * (w.ndim - 1)] if w.size else w, w


def _fits_bfloat16(w: Array) -> bool:
    return not any(np.bitwise_or.reduce(data.view(np.uint32), None) & 0xFFFF for data in _samples(w))


def _narrowest(w: Array, settings: Settings) -> DType:
    if _fits_bfloat16(w):
        return BF16
    fast = not settings.target.features.isdisjoint({"f16c", "asimd"})
    with np.errstate(over="ignore"):
        return F16 if fast and all(np.array_equal(data.astype(F16), data) for data in _samples(w)) else F32


def _integers(b: Rewriter, x: Value, w: Value, settings: Settings) -> Factors:
    narrow = w.data is not None and w.data.min(initial=0) >= -128 and w.data.max(initial=0) < 128
    if not narrow or "narrow_weights" in settings.disabled:
        return Factors(Operands(I16, I16), x, w)
    wanted = byte_type(settings)
    wide, *zeros = operands(x, "sub") or [x]
    codes = byte_source(wide)
    by_row = codes and codes.shape == x.shape and all(z.shape[-1:] in ((), (1,)) and as_code(z, codes) for z in zeros)
    if wanted is None or codes is None or not by_row:
        return Factors(Operands(I16, I8), x, w)
    zero = b.cast(zeros[0], I32) if zeros else None
    if codes.dtype != wanted:
        codes = b.bitcast(b.map("xor", b.bitcast(codes, U8), 128), wanted)
        zero = b.add(zero or b.constant(0, I32), 128 if wanted == U8 else -128)
    return Factors(Operands(wanted, I8), codes, w, zero)
