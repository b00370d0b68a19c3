"""The operators of com.microsoft that work on images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from gearline.graph import dims
from gearline.graph.core import Value
from gearline.graph.dims import Dim
from gearline.onnx_io.converters import sampling
from gearline.onnx_io.converters.convolutions import conv_transpose
from gearline.onnx_io.converters.operands import check_rank, part, shaped, wide_floats
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.registry import Context, converts
from gearline.ops.interpolation import interpolate


@converts("GridSample", domain=MICROSOFT)
def grid_sample(
    b: Context,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    return sampling.grid_sample(b, x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


@converts("ConvTransposeWithDynamicPads", domain=MICROSOFT)
def conv_transpose_with_dynamic_pads(
    b: Context,
    x: Value,
    w: Value,
    pads: Value | None = None,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    lists: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "output_padding": output_padding}
    amounts = () if pads is None or auto_pad != "NOTSET" else b.ints(pads)
    return conv_transpose(b, x, w, bias, auto_pad=auto_pad, group=group, pads=amounts, strides=strides, **lists)


def _spaced(b: Context, start: Value, end: Value, count: Dim, length: Dim) -> Value:
    """For each box `count` positions in pixels. The last is exactly its end, and a lone one is its centre."""
    index = b.iota(count)
    step = b.div(b.mul(b.sub(end, start), length - 1), dims.maximum(count - 1, 1))
    position = b.add(b.mul(start, length - 1), b.mul(b.cast(index, start.dtype), step))
    position = b.where(b.equal(index, count - 1), b.mul(end, length - 1), position)
    return b.where(b.equal(count, 1), b.mul(b.mul(b.add(start, end), 0.5), length - 1), position)


@converts("CropAndResize", domain=MICROSOFT)
def crop_and_resize(
    b: Context,
    x: Value,
    rois: Value,
    batch_indices: Value,
    crop_size: Value,
    *,
    extrapolation_value: float = 0,
    mode: Literal["bilinear", "nearest"] = "bilinear",
) -> Value:
    """A box is (y1, x1, y2, x2), where 0 and 1 are the centres of the first and last pixel."""
    check_rank("the input", x, 4)
    check_rank("batch_indices", batch_indices, 1)
    corners = b.unsqueeze(wide_floats(b, shaped(b, "rois", rois, (*batch_indices.shape, 4))), 2)
    positions, inside = [], []
    for axis, count in enumerate(b.lengths(shaped(b, "crop_size", crop_size, [2]))):
        b.require(count - 1, "crop_size must be positive, but has ", count)
        start, end, length = part(b, corners, 1, axis), part(b, corners, 1, axis + 2), x.shape[2 + axis]
        position = b.unsqueeze(_spaced(b, start, end, dims.maximum(count, 1), length), 2 - axis)
        inside.append(b.map("and", b.map("less_equal", 0, position), b.map("less_equal", position, length - 1)))
        positions.append(b.map("floor", b.add(position, 0.5)) if mode == "nearest" else position)  # halves go up
    which = b.checked(batch_indices, b.map("less_equal", 0, batch_indices), "the batch index ", None, " is negative")
    images = b.move_axis(wide_floats(b, x), 1, -1)
    y = interpolate(b, images, b.unsqueeze(which, 1, 2), positions, mode.removeprefix("bi"), "border")
    y = b.where(b.unsqueeze(b.map("and", *inside), -1), y, extrapolation_value)
    return b.move_axis(b.cast(y, x.dtype), -1, 1)
