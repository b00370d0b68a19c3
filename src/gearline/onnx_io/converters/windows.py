"""Convolution and pooling. The core operators are channels last, so each is wrapped in transposes."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.graph import dims
from gearline.graph.core import Value
from gearline.graph.dtypes import lowest
from gearline.onnx_io.registry import Context, converts
from gearline.ops.movement import Windows
from gearline.ops.products import Conv


@converts("Conv")
def conv(
    b: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    n = x.rank - 2
    pads = pads or [0] * 2 * n
    op = Conv(tuple(strides or [1] * n), tuple(dilations or [1] * n), tuple(pads[:n]), tuple(pads[n:]), group)
    for length in op.lengths(x.shape[2:], w.shape[2:]):
        b.length(length, "the length of the result")
    y = b.emit(op, b.move_axis(x, 1, -1), b.transpose(w, (*range(2, x.rank), 1, 0)))
    return b.move_axis(y if bias is None else b.add(y, bias), -1, 1)


@converts("MaxPool")
def max_pool(
    b: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    **rest: object,
) -> Value:
    n = x.rank - 2
    y = b.pad(b.move_axis(x, 1, -1), (0, *pads[:n], 0), (0, *pads[n:], 0), lowest(x.dtype))
    for i, (size, stride) in enumerate(zip(kernel_shape, strides, strict=True)):
        y = b.emit(Windows(2 * i + 1, b.length(dims.floordiv(y.shape[2 * i + 1] - size, stride) + 1), size, stride), y)
    return b.move_axis(b.reduce("max", y, range(2, 2 * n + 1, 2), keep=False), -1, 1)
