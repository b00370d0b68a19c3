"""Pools: reductions over windows, channels last like the convolutions around them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import I64, highest, is_float, lowest
from gearline.onnx_io.converters.operands import check_min_rank, shaped, wide_floats
from gearline.onnx_io.converters.windows import Window, per_axis, place_windows, unfold
from gearline.onnx_io.registry import Context, converts
from gearline.ops.reduce import Combiner
from gearline.ops.scatter import Scatter

_PASS = 4  # the cost of storing a result, in taps


def _place(b: Context, x: Value, kernel_shape: Sequence[int], placement: dict[str, Any]) -> list[Window]:
    check_min_rank("the input", x, 3)
    return place_windows(b, x.shape[2:], kernel_shape, partial=True, **placement)


def _taps(unfolded: Value) -> range:
    return range(2, unfolded.rank - 1, 2)


def _pooled(b: Context, function: Combiner, x: Value, windows: Sequence[Window], fill: float) -> Value:
    """Windows that overlap much are reduced one axis after another, which takes the sum of their sides in steps."""
    sizes = [dims.typical(w.size) for w in windows]
    in_turn = sum(size * math.prod(w.stride for w in windows[:i]) + _PASS for i, size in enumerate(sizes))
    stages: list[Sequence[Window | None]] = [windows]
    if in_turn < math.prod(sizes):
        axes = reversed(range(len(windows)))  # so that the gradient still goes to the first of equal taps
        stages = [[window if i == axis else None for i, window in enumerate(windows)] for axis in axes]
    for stage in stages:
        whole = [window or Window(1, 1, 1, 0, 0, length) for window, length in zip(stage, x.shape[1:], strict=False)]
        unfolded = unfold(b, x, whole, fill)
        x = b.reduce(function, unfolded, _taps(unfolded), keep=False)
    return x


def window_sums(b: Context, x: Value, windows: Sequence[Window]) -> Value:
    return _pooled(b, "add", x, windows, 0)


@converts("MaxPool")
def max_pool(
    b: Context, x: Value, *, kernel_shape: Sequence[int], storage_order: int = 0, **placement: Any
) -> list[Value]:
    b.choice("storage_order", storage_order, 0, 1)
    windows = _place(b, x, kernel_shape, placement)
    image = b.move_axis(x, 1, -1)
    results = [_pooled(b, "max", image, windows, lowest(x.dtype))]
    if b.wants(1):
        unfolded = unfold(b, image, windows, lowest(x.dtype))
        found = b.equal(unfolded, b.unsqueeze(results[0], *_taps(unfolded)))
        if is_float(x.dtype):
            found = b.map("or", found, b.map("isnan", unfolded))
        results.append(_first_found(b, x, found, windows, column_major=bool(storage_order)))
    return [b.move_axis(result, -1, 1) for result in results]


def _first_found(b: Context, x: Value, found: Value, windows: Sequence[Window], *, column_major: bool) -> Value:
    """For each window the position in `x` of the first tap that is `found`, or -1 if it covers only padding."""
    batch, channels, *image = x.shape
    area, nowhere = dims.product(image), highest(I64)
    positions = unfold(b, b.reshape(b.iota(area), (1, *image, 1)), windows, nowhere)
    first = b.reduce("min", b.where(found, positions, nowhere), _taps(found), keep=False)
    position = first
    if column_major:
        position = b.constant(0, I64)
        for axis, stride in enumerate(dims.dense_strides(image)):
            coordinate = b.map("fmod", b.div(first, stride), image[axis])
            position = b.add(position, b.mul(coordinate, dims.product(image[:axis])))
    plane = b.add(b.mul(b.iota(batch, 0, x.rank), channels), b.iota(channels, -1, x.rank))
    return b.where(b.equal(first, nowhere), -1, b.add(b.mul(plane, area), position))


@converts("AveragePool")
def average_pool(
    b: Context, x: Value, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **placement: Any
) -> Value:
    windows = _place(b, x, kernel_shape, placement)
    total = window_sums(b, b.move_axis(wide_floats(b, x), 1, -1), windows)
    counted = x.shape[2:]
    if count_include_pad:
        # The padding counts, but what ceil_mode adds beyond it never does.
        counted = tuple(w.before + length + w.after for w, length in zip(windows, counted, strict=True))
        windows = [dataclasses.replace(w, before=0, after=0) for w in windows]
    # Before opset 19, ONNX Runtime counts what a short image lacks of its one window as padding.
    if count_include_pad and b.opset < 19 and not placement.get("ceil_mode"):
        mean = b.div(total, dims.product(kernel_shape))
    elif all((w.before, w.after, w.overhang) == (0, 0, 0) for w in windows):
        mean = b.div(total, dims.product(w.size for w in windows))
    else:
        mean = b.div(total, window_sums(b, b.full((1, *counted, 1), 1, total.dtype), windows))
    return b.move_axis(b.cast(mean, x.dtype), -1, 1)


def _powers(b: Context, x: Value, p: float) -> Value:
    if p <= 0:
        raise ShapeError(f"p must be positive, but is {p}")
    x = wide_floats(b, x)
    return b.mul(x, x) if p == 2 else b.map("abs", x) if p == 1 else b.map("pow", b.map("abs", x), p)


def _root(b: Context, x: Value, p: float) -> Value:
    return b.map("sqrt", x) if p == 2 else x if p == 1 else b.map("pow", x, 1 / p)


@converts("LpPool")
def lp_pool(b: Context, x: Value, *, kernel_shape: Sequence[int], p: float = 2, **placement: Any) -> Value:
    windows = _place(b, x, kernel_shape, placement)
    total = window_sums(b, _powers(b, b.move_axis(x, 1, -1), p), windows)
    return b.move_axis(b.cast(_root(b, total, p), x.dtype), -1, 1)


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(b: Context, x: Value, *, p: float = 2) -> Value:
    check_min_rank("the input", x, 2)
    y, image = b.move_axis(x, 1, -1), range(1, x.rank - 1)
    if b.op_type == "GlobalMaxPool":
        y = b.reduce("max", y, image)
    elif b.op_type == "GlobalAveragePool":
        y = b.mean(wide_floats(b, y), image)
    else:
        y = _root(b, b.reduce("add", _powers(b, y, p), image), p)
    return b.move_axis(b.cast(y, x.dtype), -1, 1)


@converts("MaxUnpool")
def max_unpool(
    b: Context,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    check_min_rank("the input", x, 3)
    rank = x.rank - 2
    kernel, strides = per_axis("kernel_shape", kernel_shape, rank, 1), per_axis("strides", strides, rank, 1)
    pads = per_axis("pads", pads, 2 * rank, 0)
    if output_shape is None:
        axes = enumerate(x.shape[2:])
        shape = [*x.shape[:2], *((n - 1) * strides[i] + kernel[i] - pads[i] - pads[rank + i] for i, n in axes)]
    else:
        shape = b.lengths(shaped(b, "output_shape", output_shape, [x.rank]))
    shape = [b.length(length, "a length of the result") for length in shape]
    positions = b.reshape(shaped(b, "the indices", indices, x.shape), [x.size])
    zeros = b.full([dims.product(shape)], 0, x.dtype)
    return b.reshape(b.emit(Scatter(), zeros, b.reshape(x, [x.size]), positions), shape)
