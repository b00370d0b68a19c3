"""Random operators.

A node draws new numbers on each run, unless it has a `seed`. The specification has that attribute take the place of
the seed that would be generated, so such a node gives the same numbers on every run. Rounds of a loop always differ.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, F32, F64, I32, I64, DType, is_float, working
from gearline.onnx_io.converters.casts import convert, widened
from gearline.onnx_io.registry import Context, converts
from gearline.ops.cumulate import Cumulate
from gearline.ops.random import RandomBits
from gearline.ops.reduce import Softmax
from gearline.ops.symbols import RUN_SEED


def _uniform(b: Context, shape: Sequence[Dim], dtype: DType, seed: float | None, draw: int = 0) -> Value:
    """float32 or float64 from 0 up to, but without, 1. A node that needs several tensors numbers them with `draw`."""
    node, *rounds = b.random_key()
    key = (RUN_SEED.dim, node) if seed is None else (int(np.float64(seed).view(I64)), -1 - draw)
    bits, digits = b.emit(RandomBits(tuple(shape), (*key, *rounds))), np.finfo(dtype).nmant + 1
    whole = b.cast(b.map("shift_right", bits, 64 - digits), I64 if dtype == F64 else I32)
    return b.mul(b.cast(whole, dtype), 2.0**-digits)


def _result(b: Context, like: Value | None, shape: Sequence[int], code: int | None) -> tuple[Sequence[Dim], DType]:
    """The shape and the type to draw."""
    dtype = b.dtype(code) if code is not None else F32 if like is None else like.dtype
    if not is_float(dtype):
        raise ShapeError(f"the result must be floats, but would be {dtype.name}")
    return [b.length(length) for length in shape] if like is None else like.shape, dtype


@converts("RandomUniform", "RandomUniformLike")
def random_uniform(
    b: Context,
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    lengths, result = _result(b, like, shape, dtype)
    x = b.cast(b.add(b.mul(_uniform(b, lengths, working(result), seed), high - low), low), result)
    # Rounding must not reach `high`.
    return b.map("min", x, b.constant(np.nextafter(result.type(high), result.type(low)), result)) if low < high else x


@converts("RandomNormal", "RandomNormalLike")
def random_normal(
    b: Context,
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    """By the transform of Box and Muller."""
    lengths, result = _result(b, like, shape, dtype)
    u, v = (_uniform(b, lengths, working(result), seed, draw) for draw in range(2))
    radius = b.map("sqrt", b.mul(b.map("log", b.sub(1, u)), -2))
    return b.cast(b.add(b.mul(b.mul(radius, b.map("cos", b.mul(v, 2 * math.pi))), scale), mean), result)


@converts("Bernoulli")
def bernoulli(b: Context, x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    chance = b.cast(x, working(_result(b, x, (), None)[1]))
    hit = b.less(_uniform(b, x.shape, chance.dtype, seed), chance)
    return b.cast(hit, x.dtype if dtype is None else b.dtype(dtype))


@converts("Multinomial")
def multinomial(b: Context, x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    b.choice("dtype", b.dtype(dtype).name, "int32", "int64")
    if x.rank != 2:
        raise ShapeError(f"the input must be a matrix, but is {x.type}")
    batch, classes = x.shape
    b.require(classes - 1, "there must be at least one class")
    bounds = b.unsqueeze(b.emit(Cumulate("add", 1), b.cast(b.emit(Softmax(), widened(b, x)), F64)), 1)
    # Scaled by the total as it was rounded, a draw never lands on a last class of probability 0.
    draws = _uniform(b, [batch, b.length(sample_size, "sample_size"), 1], F64, seed)
    passed = b.map("less_equal", bounds, b.mul(draws, b.slice(bounds, 2, classes - 1, 1)))
    return b.reduce("add", b.cast(passed, b.dtype(dtype)), [2], keep=False)


@converts("Dropout")
def dropout(
    b: Context, x: Value, ratio: Value | float | None = None, training: Value | None = None, *, seed: int | None = None
) -> list[Value | None]:
    if training is None or (training.data is not None and not training.data.any()):
        return [x, b.full(x.shape, 1, BOOL if b.opset >= 10 else x.dtype) if b.wants(1) else None]
    wide = x if x.dtype == F64 else convert(b, x, F32)
    share = convert(b, b.scalar(ratio), wide.dtype) if isinstance(ratio, Value) else b.constant(0.5, wide.dtype)
    if share.data is not None and training.data is not None and not 0 <= share.data < 1:
        raise ShapeError(f"the ratio must be at least 0 and less than 1, but is {share.data}")
    share = b.where(b.scalar(training), share, 0)
    mask = b.map("less_equal", share, _uniform(b, x.shape, wide.dtype, seed))
    y = b.mul(b.mul(wide, b.cast(mask, wide.dtype)), b.div(1, b.sub(1, share)))
    return [convert(b, y, x.dtype), mask]
