"""Fourier transforms, window functions and the mel filter bank. A last axis holds real and imaginary parts."""

from __future__ import annotations

import functools
import math

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F64, I64, DType
from gearline.onnx_io.converters.operands import (
    check_min_rank,
    check_rank,
    merge_axes,
    one_length,
    resized_axis,
    shaped,
    split_axis,
    stack,
    wide_floats,
)
from gearline.onnx_io.registry import Context, converts
from gearline.ops.movement import Windows

_SHORT_FRAME = 32
_DIRECT = 256  # up to this length, one product with a matrix of twiddle factors beats factoring
_LARGEST_PRIME = 1024  # a longer prime length goes through a convolution


def _roots(b: Context, powers: Value, n: Dim, sign: int, dtype: DType) -> Value:
    """exp(sign * 2 pi i * powers / n). The powers are reduced as integers, so large ones lose no digits."""
    angles = b.mul(b.div(b.cast(b.iota(n), F64), n), sign * 2 * math.pi)
    table = b.cast(stack(b, [b.map("cos", angles), b.map("sin", angles)], 1), dtype)
    return b.gather(table, b.map("fmod", powers, n), 0)


def _times_i(b: Context, x: Value) -> Value:
    return b.mul(b.slice(x, -1, 1, 2, -1), b.constant([-1, 1], x.dtype))


def _multiply(b: Context, x: Value, y: Value) -> Value:
    """`x` may be real."""
    product = b.mul(b.slice(x, -1, 0, 1), y)
    return product if x.shape[-1] == 1 else b.add(product, b.mul(b.slice(x, -1, 1, 1), _times_i(b, y)))


def _direct(b: Context, x: Value, sign: int, bins: Dim) -> Value:
    n = x.shape[-2]
    matrix = _roots(b, b.mul(b.iota(n, 0, 2), b.iota(bins)), n, sign, x.dtype)
    if x.shape[-1] == 2:
        matrix = merge_axes(b, stack(b, [matrix, _times_i(b, matrix)], 1), 0)
    return split_axis(b, b.matmul(merge_axes(b, x, -2), merge_axes(b, matrix, 1)), -1, bins, 2)


def _factored(b: Context, x: Value, sign: int, rows: Dim, *others: Dim) -> Value:
    """Cooley and Tukey: transform the columns of the signal as a matrix, twiddle, and transform the rows.

    The lengths multiply to that of the signal. Those that are not numbers must be short.
    """
    if not others:
        return (_transform if dims.is_static(rows) else _direct)(b, x, sign, rows)
    columns = dims.product(others)
    twiddles = _roots(b, b.mul(b.iota(columns, 0, 2), b.iota(rows)), rows * columns, sign, x.dtype)
    y = _factored(b, b.move_axis(split_axis(b, x, -2, rows, columns), -3, -2), sign, rows)
    y = _factored(b, b.move_axis(_multiply(b, y, twiddles), -3, -2), sign, *others)
    return merge_axes(b, b.move_axis(y, -3, -2), -3)


def _by_convolution(b: Context, x: Value, sign: int) -> Value:
    """Bluestein: as jk = (j^2 + k^2 - (k - j)^2) / 2, a transform of any length is a convolution with a chirp.

    That is done by transforms of a square length. They are in float64, as three in a row would lose digits.
    """
    n = x.shape[-2]
    (side,) = b.dims(b.cast(b.map("ceil", b.map("sqrt", b.value(2 * n, F64))), I64), 0, 1 << 25)
    side = dims.round_up(side, 16)
    length = side * side

    def chirp(steps: Value, direction: int) -> Value:
        return _roots(b, b.mul(steps, steps), 2 * n, direction, F64)

    signal = resized_axis(b, _multiply(b, b.cast(x, F64), chirp(b.iota(n), sign)), -2, length)
    kernel = chirp(b.map("min", b.iota(length), b.sub(length, b.iota(length))), -sign)
    spectrum = _multiply(b, _factored(b, signal, -1, side, side), _factored(b, kernel, -1, side, side))
    convolved = resized_axis(b, _factored(b, spectrum, 1, side, side), -2, n)
    return b.cast(_multiply(b, convolved, b.div(chirp(b.iota(n), sign), length)), x.dtype)


def _short_factors(b: Context, n: Dim) -> Value:
    """Three numbers up to `_DIRECT`, of about one size, whose product is `n`. All are 1 if none are found."""
    rest, factors, candidate = b.value(n, I64), [], b.add(b.iota(_DIRECT), 1)
    for others in (2, 1):
        # Each of the other factors should be at least as large as this one, and large enough for a product's tile.
        least = functools.reduce(b.mul, [b.map("max", candidate, 16)] * others, candidate)
        fits = b.map("and", b.equal(b.map("fmod", rest, candidate), 0), b.map("less_equal", least, rest))
        factors.append(b.reduce("max", b.where(fits, candidate, 1), [0]))
        rest = b.div(rest, factors[-1])
    found = b.where(b.map("less_equal", rest, _DIRECT), b.concat([*factors, rest], 0), 1)
    return b.map("max", found, 1)


def _of_any_length(b: Context, x: Value, sign: int) -> Value:
    """By factors where a run's length has short ones, and otherwise by a convolution.

    The method that is not chosen gets no signals. Unlike a branch, that has a gradient.
    """
    *leading, n, parts = x.shape
    short, count = _short_factors(b, n), dims.product(leading)
    factors = b.dims(short, 1, _DIRECT)
    length, signals = dims.product(factors), b.reshape(x, (count, n, parts))
    found = b.equal(b.reduce("mul", short, [0]), n)
    factored, others, awkward = b.dims(b.where(found, b.sizes([count, 0, 1]), b.sizes([0, count, n])), 0)
    first = _factored(b, resized_axis(b, resized_axis(b, signals, 0, factored), 1, length), sign, *factors)
    second = _by_convolution(b, resized_axis(b, resized_axis(b, signals, 0, others), 1, awkward), sign)
    return b.reshape(b.concat([resized_axis(b, y, 1, n) for y in (first, second)], 0), (*leading, n, 2))


def _transform(b: Context, x: Value, sign: int, bins: Dim) -> Value:
    """The first `bins` terms of the unscaled transform of `[..., n, 1 or 2]`."""
    n = x.shape[-2]
    if dims.at_most(n, _DIRECT):
        return _direct(b, x, sign, bins)
    if isinstance(n, int):
        rows = next(d for d in range(math.isqrt(n), 0, -1) if n % d == 0)
        if rows > 1:
            return b.slice(_factored(b, x, sign, rows, n // rows), -2, 0, bins)
        if n <= _LARGEST_PRIME:
            return _direct(b, x, sign, bins)
    return b.slice((_by_convolution if isinstance(n, int) else _of_any_length)(b, x, sign), -2, 0, bins)


def _signal(b: Context, x: Value) -> Value:
    """Widened, and with a last length that is a number."""
    x = wide_floats(b, x)
    if not dims.is_static(parts := x.shape[-1]):
        b.require(dims.minimum(parts - 1, 2 - parts), "the last length must be 1 or 2, but is ", parts)
        return resized_axis(b, x, -1, 2)
    if parts not in (1, 2):
        raise ShapeError(f"the last length must be 1 for real numbers or 2 for complex ones, but the input is {x.type}")
    return x


@converts("DFT")
def dft(
    b: Context,
    x: Value,
    length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    check_min_rank("the input", x, 2)
    given = (
        (1 if b.opset < 20 else -2) if axis is None else b.ints(b.scalar(axis))[0] if isinstance(axis, Value) else axis
    )
    if (along := b.axis(given, x.rank)) == x.rank - 1:
        raise ShapeError(f"axis {given} holds the real and imaginary parts, and cannot be transformed")
    y = b.move_axis(_signal(b, x), along, -2)
    to_real = inverse and onesided
    n = 2 * (y.shape[-2] - 1) if to_real else y.shape[-2]
    n = one_length(b, "the length of the transform", b.sizes(n) if length is None else length, 1)
    if to_real:
        # The other half of a real signal's spectrum is the conjugate of this one, mirrored.
        k = b.iota(n)
        y = b.gather(resized_axis(b, resized_axis(b, y, -1, 2), -2, n // 2 + 1), b.map("min", k, b.sub(n, k)), -2)
        y = b.where(b.unsqueeze(b.less(n // 2, k), 1), b.mul(y, b.constant([1, -1], y.dtype)), y)
    y = _transform(b, resized_axis(b, y, -2, n), 1 if inverse else -1, n // 2 + 1 if onesided and not inverse else n)
    if inverse:
        y = b.div(b.slice(y, -1, 0, 1) if to_real else y, n)
    return b.cast(b.move_axis(y, -2, along), x.dtype)


@converts("STFT")
def stft(
    b: Context, x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    check_rank("the signal", x, 2, 3)
    signal = _signal(b, x if x.rank == 3 else b.unsqueeze(x, 2))  # some exporters leave the last axis out
    if window is not None:
        check_rank("the window", window, 1)
    if length is None:
        length = b.sizes(x.shape[1] if window is None else window.shape[0])
    size, stride = one_length(b, "frame_length", length, 1), one_length(b, "frame_step", step, 1)
    if window is not None:
        size = b.same(size, window.shape[0], "frame_length and the length of the window")
    b.require(x.shape[1] - size, "a frame of ", size, " samples does not fit in a signal of ", x.shape[1])
    frames = b.emit(Windows(1, dims.maximum(x.shape[1] - size, 0) // stride + 1, size, stride), signal)
    # Vocoders take the phase of short frames as atan(imaginary / real). In float32 both parts of a faint bin can cancel
    # to exactly 0, which gives NaN. For such frames float64 costs next to nothing.
    frames = b.cast(frames, F64) if dims.at_most(size, _SHORT_FRAME) else frames
    if window is not None:
        frames = b.mul(frames, b.unsqueeze(b.cast(shaped(b, "the window", window, [size]), frames.dtype), 1))
    return b.cast(_transform(b, frames, -1, size // 2 + 1 if onesided else size), x.dtype)


@converts("HannWindow", "HammingWindow", "BlackmanWindow")
def cosine_window(
    b: Context, size: Value, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1
) -> Value:
    hamming = (25 / 46, -21 / 46) if b.opset < 29 else (alpha, -beta)
    sums = {"HannWindow": (0.5, -0.5), "HammingWindow": hamming, "BlackmanWindow": (0.42, -0.5, 0.08)}
    n = one_length(b, "the size", size)
    angles = b.div(b.mul(b.cast(b.iota(n), F64), 2 * math.pi), n if periodic else n - 1)
    first, *rest = sums[b.op_type]
    total = b.constant(first, F64)
    for harmonic, weight in enumerate(rest, 1):
        total = b.add(total, b.mul(b.map("cos", b.mul(angles, harmonic)), weight))
    return b.cast(total, b.dtype(output_datatype))


@converts("MelWeightMatrix")
def mel_weight_matrix(
    b: Context, bands: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: int = 1
) -> Value:
    count, n = one_length(b, "num_mel_bins", bands), one_length(b, "dft_length", length)
    # The mel scale is a multiple of log(1 + f / 700), and the factor cancels.
    low, high = (b.map("log1p", b.div(b.cast(b.scalar(edge), F64), 700)) for edge in (lowest, highest))
    mels = b.add(b.mul(b.cast(b.iota(count + 2), F64), b.div(b.sub(high, low), count + 2)), low)
    hertz = b.mul(b.map("expm1", mels), 700)
    edges = b.map("floor", b.div(b.mul(hertz, n + 1), b.cast(b.scalar(rate), F64)))
    left, centre, right = (b.slice(edges, 0, start, count) for start in range(3))
    k = b.cast(b.iota(n // 2 + 1, 0, 2), F64)
    foot = b.where(b.less(k, centre), left, right)
    slope = b.div(b.map("abs", b.sub(k, centre)), b.map("abs", b.sub(foot, centre)))
    return b.cast(b.where(b.equal(k, centre), 1, b.map("max", b.sub(1, slope), 0)), b.dtype(output_datatype))
