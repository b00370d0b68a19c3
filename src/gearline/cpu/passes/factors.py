"""Chooses the types in which a product is computed: the narrowest that change no result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gearline.cpu.kernels.operands import BF16_PAIRS, FLOATS, Operands
from gearline.graph import dims
from gearline.graph.core import Value, constant
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BF16, F16, F32, F64, I8, I16, I32, U8, Array, DType
from gearline.ops.base import Movement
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
    wanted = byte_type(settings)
    if w.data is None:
        narrow = wanted is not None and (source := byte_source(w)) is not None and source.dtype == I8
    else:
        narrow = _fits_int8(w.data)
    if not narrow or "narrow_weights" in settings.disabled:
        return Factors(Operands(I16, I16), x, w)
    if wanted is None or (found := _as_bytes(b, x, wanted, -1)) is None:
        return Factors(Operands(I16, I8), x, w)
    long_steps = settings.target.long_steps and w.shape[-2] % 8 == 0
    return Factors(Operands(wanted, I8, long_steps), found[0], w, found[1])


def shifted_weights(b: Rewriter, x: Value, w: Value, settings: Settings) -> tuple[Value, Value | None]:
    """Splits integer weights into a part that fits int8 and an int32 shift for each column, which add up to them.

    Only weights with a zero point need a shift, and it pays only if the processor multiplies bytes and `x` has them.
    """
    wanted = byte_type(settings)
    if x.dtype != I16 or wanted is None or "narrow_weights" in settings.disabled or not _as_bytes(b, x, wanted, -1):
        return w, None
    if w.data is None:
        codes, zero = _as_bytes(b, w, I8, -2) or (None, None)
        return b.cast(codes or w, I16), zero and b.sub(0, zero)
    if _fits_int8(w.data):
        return w, None
    shift = w.data.min(tuple(range(w.rank - 1))).astype(I32) + 128
    return (constant(rest.astype(I16)), constant(shift)) if _fits_int8(rest := w.data - shift) else (w, None)


def _fits_int8(w: Array) -> bool:
    return bool(w.min(initial=0) >= -128 and w.max(initial=0) < 128)


def _as_bytes(b: Rewriter, x: Value, wanted: DType, depth_axis: int) -> tuple[Value, Value | None] | None:
    """Splits int16 into `codes - zero`: bytes of the wanted type, and any int32 that is constant along the depth."""
    moves: list[Movement] = []
    while moved := x.made_by(Movement):
        moves.insert(0, moved[0])
        (x,) = moved[1]
    wide, *zeros = operands(x, "sub") or [x]
    if (codes := byte_source(wide)) is None or codes.shape != x.shape:
        return None
    for z in zeros:
        along_depth = z.size if moves else z.shape[depth_axis] if z.rank >= -depth_axis else 1
        if along_depth != 1 or not as_code(z, codes):
            return None
    zero = b.cast(b.reshape(zeros[0], ()) if moves else zeros[0], I32) if zeros else None
    if codes.dtype != wanted:
        codes = b.bitcast(b.map("xor", b.bitcast(codes, U8), 128), wanted)
        zero = b.add(zero or b.constant(0, I32), 128 if wanted == U8 else -128)
    for move in moves:
        codes = b.emit(move, codes)
    return codes, zero
