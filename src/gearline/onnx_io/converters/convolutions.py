"""Convolutions. The core operator is channels last, so each is wrapped in transposes, which a pass cancels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.onnx_io.converters.operands import (
    check_min_rank,
    check_positive,
    check_rank,
    pad_axis,
    part,
    quotient,
    shaped,
    wide_floats,
)
from gearline.onnx_io.converters.windows import AUTO_PADS, Window, leading_share, per_axis, place_windows, span
from gearline.onnx_io.registry import Context, converts
from gearline.ops.convolutions import overlap_add, transposed
from gearline.ops.movement import Windows
from gearline.ops.products import Conv


def checked_weights(b: Context, x: Value, w: Value, group: int, kernel_shape: Sequence[int]) -> Value:
    check_min_rank("the input", x, 3)
    check_rank("the weights", w, x.rank)
    check_positive(group=group)
    first = group * quotient(b, w.shape[0], group, "the first length of the weights")
    return shaped(b, "the weights", w, (first, w.shape[1], *(kernel_shape or w.shape[2:])))


def _channels_last(b: Context, x: Value, channels: Dim) -> Value:
    x = b.fit(x, (x.shape[0], channels, *x.shape[2:]), "the channels of the input and those that the weights take")
    return b.move_axis(x, 1, -1)


def convolve(
    b: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **placement: Any,
) -> Value:
    """ONNX's Conv, but for the result, which is channels last."""
    w = checked_weights(b, x, w, group, kernel_shape)
    windows = place_windows(b, x.shape[2:], w.shape[2:], **placement)
    strides, dilations, before, after = zip(*((a.stride, a.dilation, a.before, a.after) for a in windows), strict=True)
    y = b.emit(
        Conv(strides, dilations, before, after, group),
        _channels_last(b, x, w.shape[1] * group),
        b.transpose(w, (*range(2, w.rank), 1, 0)),
    )
    return y if bias is None else b.add(y, shaped(b, "the bias", bias, w.shape[:1]))


@converts("Conv")
def conv(b: Context, x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value:
    return b.move_axis(convolve(b, x, w, bias, **attributes), -1, 1)


@converts("ConvTranspose")
def conv_transpose(
    b: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    w = checked_weights(b, x, w, group, kernel_shape)
    b.choice("auto_pad", auto_pad or "NOTSET", *AUTO_PADS)
    rank = x.rank - 2
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", () if auto_pad == "VALID" else pads, 2 * rank, 0)
    extras = per_axis("output_padding", output_padding, rank, 0)
    # Some exporters put the batch and the channels into output_shape as well.
    wanted = per_axis("output_shape", output_shape[2:] if len(output_shape) == x.rank else output_shape, rank, 0)
    crops: list[tuple[Dim, Dim]] = []  # the start and the length of the part of a full result that is kept
    for i, (length, size) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
        b.require(size - 1, "a length of the kernel must be positive, but is ", size)
        full = (length - 1) * strides[i] + span(size, dilations[i]) + extras[i]
        if output_shape or auto_pad.startswith("SAME"):
            kept = wanted[i] if output_shape else length * strides[i]
            crops.append((leading_share(dims.maximum(full - kept, 0), auto_pad), kept))
        else:
            crops.append((pads[i], b.length(full - pads[i] - pads[rank + i], "a length of the result")))
    starts, image = zip(*crops, strict=True)
    forward = Conv(tuple(strides), tuple(dilations), starts, (0,) * rank, group)
    bias = bias and shaped(b, "the bias", bias, [group * w.shape[1]])
    x, w = _channels_last(b, x, w.shape[0]), b.transpose(w, (*range(2, w.rank), 1, 0))
    return b.move_axis(transposed(b, forward, x, w, image, bias), -1, 1)


@converts("CausalConvWithState")
def causal_conv(
    b: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    b.choice("activation", activation, "none", "silu", "swish")
    check_rank("the input", x, 3)
    check_rank("the weights", w, 3)
    check_positive(dilation=dilation)
    batch, channels, length = x.shape
    size = w.shape[2]
    b.require(size - 1, "the length of the kernel must be positive, but is ", size)
    history = (size - 1) * dilation
    if past is None:
        joined = pad_axis(b, x, 2, history, 0)
    else:
        joined = b.concat([shaped(b, "past_state", past, (batch, channels, history)), x], 2)
    # A sum over windows, unlike the core Conv, lets the number of channels be symbolic.
    windows = b.emit(Windows(2, size, length, dilation), wide_floats(b, joined))
    taps = b.reshape(wide_floats(b, shaped(b, "the weights", w, (channels, 1, size))), (channels, size, 1))
    y = b.reduce("add", b.mul(windows, taps), [2], keep=False)
    if bias is not None:
        y = b.add(y, b.unsqueeze(wide_floats(b, shaped(b, "the bias", bias, [channels])), 1))
    if activation != "none":
        y = b.mul(y, b.map("sigmoid", y))
    return [b.cast(y, x.dtype), b.slice(joined, 2, length, history)]


def _shifted_sum(b: Context, x: Value, image: Sequence[Dim], windows: Sequence[Window]) -> Value:
    """Adds up the taps of `[batch, channels, *taps, *counts]`, each moved to its place. The strides are 1."""
    terms = []
    for tap in itertools.product(*(range(dims.static(window.size)) for window in windows)):
        corner = [t * window.dilation - window.before for t, window in zip(tap, windows, strict=True)]
        terms.append((functools.reduce(lambda rest, t: part(b, rest, 2, t), tap, x), corner))
    return overlap_add(b, terms, image)


@converts("Col2Im")
def col2im(b: Context, x: Value, image_shape: Value, block_shape: Value, **placement: Any) -> Value:
    """Each pixel gathers from the blocks that cover it, one axis after another, so nothing is scattered."""
    check_rank("the input", x, 3)
    image = [b.length(length, "a length of the image") for length in b.lengths(image_shape)]
    block = [b.length(length, "a length of the block") for length in b.lengths(block_shape)]
    if not image:
        raise ShapeError("image_shape must not be empty")
    windows = place_windows(b, image, block, **placement)
    counts = [window.count for window in windows]
    channels = quotient(b, x.shape[1], dims.product(block), "the second length of the input")
    x = shaped(b, "the input", x, (x.shape[0], x.shape[1], dims.product(counts)))
    y = b.reshape(x, (x.shape[0], channels, *block, *counts))
    if (
        all(window.stride == 1 for window in windows)
        and dims.is_static(*block)
        and dims.at_most(dims.product(block), 25)
    ):
        return _shifted_sum(b, y, image, windows)
    for i, (length, window) in enumerate(zip(image, windows, strict=True)):
        tap = b.iota(window.size, 0, 2)
        offset = b.sub(b.add(b.iota(length, 1, 2), window.before), b.mul(tap, window.dilation))
        covering = b.div(offset, window.stride)
        exists = b.map("and", b.equal(b.mul(covering, window.stride), offset), b.less(-1, offset))
        covering = b.where(exists, b.map("min", covering, window.count), window.count)
        # The axes that are done have gone to the end, so this axis's taps come first and its blocks follow the taps.
        y = b.move_axis(b.move_axis(y, 2 + len(image) - i, 0), 3, 0)
        y = b.move_axis(b.reduce("add", b.pick(pad_axis(b, y, 1, 0, 1), tap, covering), [0], keep=False), 0, -1)
    return y
