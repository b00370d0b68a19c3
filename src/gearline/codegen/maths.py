"""Elementary functions on uniform or varying floats.

float32 uses the approximations below, whose coefficients are minimax fits or Taylor's. `ERROR_BOUNDS` gives each one's
greatest relative error, for results that are normal numbers. float64, and the rarer functions, call the C library.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from gearline.codegen.values import Val
from gearline.graph.dtypes import F32, F64, I32, I64

ERROR_BOUNDS = {
    "exp": 2e-7, "expm1": 3e-7, "log": 3e-7, "log1p": 4e-7, "tanh": 5e-7, "erf": 5e-7, "sigmoid": 4e-7,
    "sin": 7e-8, "cos": 7e-8, "pow": 7e-8,
}  # fmt: skip
GELU_BOUNDS = (3e-7, 1e-4)

_EXP = (1.0, 1.0, 0.499999996, 0.166665773, 0.0416668534, 0.00836314479, 0.00139012866)
_EXP2 = (1.0, 0.693146978, 0.24022242, 0.0555073376, 0.00967151798, 0.00132647423)
_LOG2_TAIL = (  # of erfc(x / sqrt(2)) / 2. It is fitted up to 5.5, and keeps falling beyond.
    -1.0, -1.15111109, -0.459143396, -0.0527236633, 0.00742144363, -0.000422723809, -6.69036693e-05, 1.47264679e-05,
    -8.50149942e-07,
)  # fmt: skip
_TANH = (
    (1.0, 0.133810277, 0.00349559056, 2.06091208e-05, 1.33547117e-08),
    (1.0, 0.467143433, 0.0258769916, 0.000328563874, 7.77657953e-07),
)
_ERF = (
    (1.12837915, 0.189667376, 0.0526681616, 0.0037383713, 0.000285063038, 2.06647268e-06),
    (1.0, 0.501421117, 0.113819192, 0.0149143274, 0.00115738279, 3.82700584e-05),
)
_LN2_HIGH = 45426 / 65536  # its products with exponents are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is left in the low bits
_BIASED_ROUNDER = ROUNDER + 127  # leaves the exponent field of that power of two
_WIDE_ROUNDER = 1.5 * 2**52  # the same for float64
_PI_HIGH = math.floor(math.pi * 2**26) / 2**26  # its products with up to 25 bits are exact in float64
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what `math.pi` lacks
_SINE_RANGE = 2.0**24
LIFT = 32  # bits, by which `exp_nonpositive` can raise its results clear of the denormal numbers


def library(name: str, *operands: Val) -> Val:
    """Calls the C library for each lane."""
    k = operands[0].k
    args = k.alike(*operands)
    dtype, lanes = args[0].dtype, args[0].lanes
    name += "f" * (dtype == F32)
    results = [k.call(name, dtype, *(k.extract(arg, lane) for arg in args)) for lane in range(lanes)]
    return k.gather_lanes(results)


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """Horner's rule. The constant term comes first."""
    total = x.k.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = x.k.fma(total, x, coefficient)
    return total


def clamp(x: Val, low: float, high: float) -> Val:
    """Limits `x` to a range. NaN passes through."""
    return x.k.smaller(high, x.k.larger(low, x))


def maximum(a: Val, b: Val) -> Val:
    """The larger operand, or NaN if either is NaN."""
    if a.dtype.kind != "f" or _is_number(a) or _is_number(b):
        return a.k.larger(*((b, a) if _is_number(b) else (a, b)))
    return a.k.select(a.ne(a), a, a.k.larger(a, b))


def minimum(a: Val, b: Val) -> Val:
    """The smaller operand, or NaN if either is NaN."""
    if a.dtype.kind != "f" or _is_number(a) or _is_number(b):
        return a.k.smaller(*((b, a) if _is_number(b) else (a, b)))
    return a.k.select(a.ne(a), a, a.k.smaller(a, b))


def _is_number(x: Val) -> bool:
    return x.number is not None and not math.isnan(x.number)


def _reduced_exp(x: Val) -> tuple[Val, Val]:
    """`r` and `n + ROUNDER` such that `exp(x) = exp(r) * 2**n`, with `r` as small as it can be."""
    k = x.k
    shifted = k.fma(x, 1 / math.log(2), ROUNDER)
    n = shifted - ROUNDER
    return k.fma(n, -_LN2_LOW, k.fma(n, -_LN2_HIGH, x)), shifted


def _power_of_two(n: Val) -> Val:
    return ((n + 127) << 23).view(F32)


def exp(x: Val) -> Val:
    if x.dtype != F32:
        return library("exp", x)
    r, shifted = _reduced_exp(clamp(x, -105, 89))
    n = shifted.view(I32) - x.k.constant(ROUNDER, F32).view(I32)
    # Two factors, since 2**n itself is out of range near both ends.
    return polynomial(r, _EXP) * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def exp_nonpositive(x: Val, lift: int = 0) -> Val:
    """A cheaper `exp(x) * 2**lift`, for softmax. It is 0 where that would be below about `2**-126`.

    A lift of `LIFT` keeps all that `exp` gives as denormal numbers. A quotient cancels it, and so it costs nothing.
    """
    if x.dtype != F32:
        return library("exp", x) * 2.0**lift
    k, x = x.k, x.k.larger(-(127 + lift) * math.log(2), x)
    shifted = k.fma(x, 1 / math.log(2), _BIASED_ROUNDER + lift)
    n = shifted - (_BIASED_ROUNDER + lift)
    # A fused product is exact, so float32's own error in log(2) is all that a single step adds.
    r = k.fma(n, -math.log(2), x) if k.target.fuses else k.fma(n, -_LN2_LOW, k.fma(n, -_LN2_HIGH, x))
    return polynomial(r, _EXP) * (shifted.view(I32) << 23).view(F32)


def expm1(x: Val) -> Val:
    if x.dtype != F32:
        return library("expm1", x)
    k = x.k
    r, shifted = _reduced_exp(clamp(x, -20, 89))
    small = k.fma(r * r, polynomial(r, [1 / math.factorial(i) for i in range(2, 8)]), r)
    half = _power_of_two(shifted.view(I32) - 1)  # 2**n itself may be out of range
    return k.select(k.intrinsic("fabs", x) < 2.0**-25, x, k.fma(half, small, half - 0.5) * 2)


def log(x: Val) -> Val:
    if x.dtype != F32:
        return library("log", x)
    k, tiny = x.k, x < 2.0**-126
    # x = m * 2**n with m between sqrt(1/2) and sqrt(2), and log(m) = 2 * atanh((m - 1) / (m + 1)).
    bits = k.select(tiny, x * 2.0**24, x).view(I32)
    exponent = (bits - k.constant(math.sqrt(0.5), F32).view(I32)) >> 23
    m = (bits - (exponent << 23)).view(F32)
    n = k.select(tiny, exponent - 24, exponent).to(F32)
    s = (m - 1) / (m + 1)
    result = k.fma(n, _LN2_HIGH, k.fma(n, _LN2_LOW, s * polynomial(s * s, (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9))))
    special = k.select(x.eq(0), -math.inf, k.select(x < 0, math.nan, x))
    return k.select((x > 0) & (x < math.inf), result, special)


def log1p(x: Val) -> Val:
    if x.dtype != F32:
        return library("log1p", x)
    k, u = x.k, x + 1
    lost = k.select((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0)  # by rounding the sum
    return k.select(u.eq(1), x, log(u) + lost)


def logaddexp(a: Val, b: Val) -> Val:
    """`log(exp(a) + exp(b))`, without overflow."""
    k = a.k
    gap = k.select(a.eq(b), 0, k.intrinsic("fabs", a - b))  # equal infinities have no difference
    return k.larger(a, b) + log1p(exp(-gap))


def _wide_log(x: Val) -> Val:
    """The logarithm of a positive, finite, normal float64, to 2e-12. The method is that of `log`."""
    k, bits = x.k, x.view(I64)
    exponent = (bits - k.constant(math.sqrt(0.5), F64).view(I64)) >> 52
    m = (bits - (exponent << 52)).view(F64)
    s = (m - 1) / (m + 1)
    return k.fma(exponent.to(I32).to(F64), math.log(2), s * polynomial(s * s, [2 / i for i in range(1, 15, 2)]))


def _wide_exp(x: Val) -> Val:
    """The exponential of a float64 between -700 and 700, to 3e-10."""
    k = x.k
    shifted = k.fma(x, 1 / math.log(2), _WIDE_ROUNDER)
    r = k.fma(shifted - _WIDE_ROUNDER, -math.log(2), x)
    return polynomial(r, [1 / math.factorial(i) for i in range(9)]) * ((shifted.view(I64) + 1023) << 52).view(F64)


def power(base: Val, exponent: Val) -> Val:
    """C's `pow`, with its special cases. It works in float64, since the exponent magnifies the logarithm's error."""
    if base.dtype != F32:
        return library("pow", base, exponent)
    k = base.k
    x, y = k.alike(base, exponent)
    size = k.intrinsic("fabs", x)
    ordinary = (size > 0) & (size < math.inf)
    logarithm = k.select(ordinary, _wide_log(size.to(F64)), k.select(size.eq(0), -math.inf, size).to(F64))
    result = k.select(y.eq(0) | size.eq(1), 1, _wide_exp(clamp(logarithm * y.to(F64), -200, 200)).to(F32))
    whole, even = (k.intrinsic("floor", part).eq(part) for part in (y, y * 0.5))
    result = k.select(whole & ~even, k.intrinsic("copysign", result, x), result)
    return k.select(ordinary & (x < 0) & ~whole, math.nan, result)


def _sinusoid(name: str, x: Val, phase: float) -> Val:
    """`sin(x + phase * pi)`. It works in float64, which keeps it accurate near the zeros of large arguments."""
    if x.dtype != F32:
        return library(name, x)
    k, wide = x.k, x.to(F64)
    # x + phase * pi = n * pi + r, and the result is sin(r), negated if n is odd.
    shifted = k.fma(wide, 1 / math.pi, phase) + _WIDE_ROUNDER
    turns = shifted - _WIDE_ROUNDER - phase
    r = k.fma(turns, -_PI_LOW, k.fma(turns, -_PI_HIGH, wide))
    sine = r * polynomial(r * r, [(-1) ** i / math.factorial(2 * i + 1) for i in range(7)])
    result = k.variable((sine.view(I64) ^ shifted.view(I64) << 63).view(F64).to(F32))
    huge = k.intrinsic("fabs", x) > _SINE_RANGE
    with k.when(k.any(huge)):
        result.set(k.select(huge, library(name, x), result))
    return result.get()


def sin(x: Val) -> Val:
    return _sinusoid("sin", x, 0)


def cos(x: Val) -> Val:
    return _sinusoid("cos", x, 0.5)


def _saturating(x: Val, limit: float, fit: tuple[Sequence[float], Sequence[float]]) -> Val:
    """An odd function that is `x * P(x**2) / Q(x**2)` up to `limit`, and exactly 1 far beyond it."""
    x = clamp(x, -limit, limit)
    square = x * x
    return clamp(x * polynomial(square, fit[0]) / polynomial(square, fit[1]), -1, 1)


def tanh(x: Val) -> Val:
    # Past the fitted range both quotients rise above 1, where the second clamp catches them.
    return _saturating(x, 12, _TANH) if x.dtype == F32 else library("tanh", x)


def erf(x: Val) -> Val:
    return _saturating(x, 5, _ERF) if x.dtype == F32 else library("erf", x)


def sigmoid(x: Val) -> Val:
    small, one = exp_nonpositive(-x.k.intrinsic("fabs", x), LIFT), 2.0**LIFT
    return x.k.select(x > 0, one, small) / (one + small)


def gelu(x: Val) -> Val:
    """GELU, computed from the tail of the normal distribution, since `1 + erf` cancels for negative `x`.

    `GELU_BOUNDS` gives its greatest error relative to `x`, and relative to the result for `x` above -5.5.
    """
    k = x.k
    if x.dtype != F32:
        return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))
    exponent = k.larger(-127, polynomial(k.intrinsic("fabs", x), _LOG2_TAIL))
    shifted = exponent + _BIASED_ROUNDER
    tail = polynomial(exponent - (shifted - _BIASED_ROUNDER), _EXP2) * (shifted.view(I32) << 23).view(F32)
    return x * k.select(x > 0, 1 - tail, tail)
