"""Operators that read images at points which come from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I64
from gearline.onnx_io.converters.convolutions import checked_weights
from gearline.onnx_io.converters.operands import (
    check_min_rank,
    check_positive,
    check_rank,
    merge_axes,
    part,
    quotient,
    shaped,
    split_axis,
    wide_floats,
)
from gearline.onnx_io.converters.windows import per_axis, place_windows
from gearline.onnx_io.registry import Context, converts
from gearline.ops.interpolation import (
    Boundary,
    clamped_index,
    interpolable,
    interpolate,
    restored,
    weighted_taps,
)
from gearline.ops.products import Conv
from gearline.ops.warp import Warp

_FEW_CHANNELS = 7  # more are worth a vector


@converts("GridSample")
def grid_sample(
    b: Context, x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: Boundary = "zeros"
) -> Value:
    b.choice("mode", mode, "linear", "nearest", "cubic", "bilinear", "bicubic")
    b.choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    check_min_rank("the input", x, 3)
    check_rank("the grid", grid, x.rank)
    grid = wide_floats(b, shaped(b, "the grid", grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2)))
    positions = []
    for axis, length in enumerate(x.shape[2:]):
        doubled = b.add(part(b, grid, -1, x.rank - 3 - axis), 1)  # a point lists its coordinates innermost first
        positions.append(b.mul(b.mul(doubled, length - 1) if align_corners else b.sub(b.mul(doubled, length), 1), 0.5))
    plain = mode.endswith("linear") and padding_mode != "reflection" and x.dtype == grid.dtype and x.rank <= 5
    if plain and dims.at_most(x.shape[1], _FEW_CHANNELS):
        return b.emit(Warp(zeros=padding_mode == "zeros"), x, *positions)
    if padding_mode == "reflection" and align_corners:
        padding_mode = "reflection_at_centres"
    images = b.move_axis(x if mode == "nearest" else interpolable(b, x), 1, -1)
    which = b.iota(x.shape[0], 0, x.rank - 1)
    y = interpolate(b, images, which, positions, mode.removeprefix("bi"), padding_mode)
    return b.move_axis(y if mode == "nearest" else restored(b, y, x.dtype), -1, 1)


@converts("AffineGrid")
def affine_grid(b: Context, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    lengths = [b.length(length, "a size") for length in b.lengths(size)]
    if len(lengths) not in (4, 5):
        raise ShapeError(f"size must have 4 or 5 elements, but has {len(lengths)}")
    image, rank = lengths[2:], len(lengths) - 2
    matrix = wide_floats(b, shaped(b, "theta", theta, (lengths[0], rank, rank + 1)))
    matrix = b.unsqueeze(matrix, *range(1, rank + 1))
    grid = part(b, matrix, -1, rank)
    for axis, length in enumerate(image):
        twice = b.cast(b.mul(b.iota(length, axis + 1, rank + 2), 2), matrix.dtype)
        coordinate = b.div(twice, dims.maximum(length - 1, 1)) if align_corners else b.div(b.add(twice, 1), length)
        grid = b.add(grid, b.mul(part(b, matrix, -1, rank - 1 - axis), b.sub(coordinate, 1)))
    return b.cast(grid, theta.dtype)


@converts("DeformConv")
def deform_conv(
    b: Context,
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    **placement: Any,
) -> Value:
    """Samples what each tap sees, and then convolves that with a kernel of one pixel."""
    w = checked_weights(b, x, w, group, kernel_shape)
    check_positive(offset_group=offset_group)
    x = shaped(b, "the input", x, (x.shape[0], w.shape[1] * group, *x.shape[2:]))
    (batch, channels, *image), kernel = x.shape, w.shape[2:]
    windows = place_windows(b, image, kernel, **placement)
    rank, taps, counts = len(image), dims.product(kernel), [window.count for window in windows]

    def per_point(name: str, given: Value, width: int) -> Value:
        """As `[batch, *counts, *kernel, offset_group, width]`."""
        given = wide_floats(b, shaped(b, name, given, (batch, offset_group * taps * width, *counts)))
        given = split_axis(b, b.move_axis(given, 1, -1), -1, offset_group, *kernel, width)
        return b.move_axis(given, rank + 1, -2)

    shifts, axes = per_point("offset", offset, rank), 2 * rank + 2
    positions = []
    for i, window in enumerate(windows):
        start = b.sub(b.mul(b.iota(window.count, 1 + i, axes), window.stride), window.before)
        pixel = b.add(start, b.mul(b.iota(window.size, 1 + rank + i, axes), window.dilation))
        positions.append(b.add(b.cast(pixel, shifts.dtype), part(b, shifts, -1, i)))
    images = split_axis(b, wide_floats(b, x), 1, offset_group, quotient(b, channels, offset_group, "the channels"))
    images = merge_axes(b, b.move_axis(images, 2, -1), 0)
    which = b.add(b.mul(b.iota(batch, 0, axes), offset_group), b.iota(offset_group, -1, axes))
    seen = interpolate(b, images, which, positions, "linear", "zeros")
    if mask is not None:
        seen = b.mul(seen, per_point("mask", mask, 1))
    seen = b.reshape(seen, (batch, dims.product(counts), taps, group, w.shape[1]))
    seen = merge_axes(b, b.move_axis(seen, 3, 2), 2, 3)
    weights = b.reshape(b.transpose(wide_floats(b, w), (*range(2, w.rank), 1, 0)), (1, taps * w.shape[1], w.shape[0]))
    y = b.emit(Conv((1,), (1,), (0,), (0,), group), seen, weights)
    if bias is not None:
        y = b.add(y, wide_floats(b, shaped(b, "the bias", bias, w.shape[:1])))
    return b.move_axis(b.cast(split_axis(b, y, 1, *counts), x.dtype), -1, 1)


# Regions are pooled over tensors whose axes are [sample row, sample column, region, bin row, bin column].
# Each bin gets as many samples as the largest needs, and ignores the rest.
_REGION_RANK = 5


def _per_region(b: Context, x: Value) -> Value:
    return b.unsqueeze(x, 0, 1, 3, 4)


def _most(b: Context, counts: Value) -> Dim:
    """The greatest of some whole numbers, and at least 1."""
    (most,) = b.dims(b.cast(b.map("max", b.reduce("max", counts, range(counts.rank), keep=False), 1), I64))
    return dims.maximum(most, 1)


@converts("RoiAlign")
def roi_align(
    b: Context,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> Value:
    coordinates = coordinate_transformation_mode or ("half_pixel" if b.opset >= 16 else "output_half_pixel")
    b.choice("coordinate_transformation_mode", coordinates, "half_pixel", "output_half_pixel")
    b.choice("mode", mode, "avg", "max")
    check_positive(output_height=output_height, output_width=output_width)
    check_rank("the input", x, 4)
    check_rank("batch_indices", batch_indices, 1)
    corners = b.mul(wide_floats(b, shaped(b, "rois", rois, (*batch_indices.shape, 4))), spatial_scale)
    corners = b.sub(corners, 0.5) if coordinates == "half_pixel" else corners
    positions, used, inside, counts = [], [], [], []
    for axis, bins in enumerate((output_height, output_width)):
        start, end = (_per_region(b, part(b, corners, 1, corner - axis)) for corner in (1, 3))
        extent = b.sub(end, start) if coordinates == "half_pixel" else b.map("max", b.sub(end, start), 1)
        step = b.div(extent, bins)
        count = b.constant(sampling_ratio, step.dtype) if sampling_ratio > 0 else b.map("ceil", step)
        sample = b.cast(b.iota(_most(b, count), axis, _REGION_RANK), step.dtype)
        first = b.add(start, b.mul(b.cast(b.iota(bins, 3 + axis, _REGION_RANK), step.dtype), step))
        counts.append(b.map("max", count, 1))
        positions.append(b.add(first, b.div(b.mul(b.add(sample, 0.5), step), counts[-1])))
        used.append(b.less(sample, count))
        within = b.map("less_equal", -1, positions[-1]), b.map("less_equal", positions[-1], x.shape[2 + axis])
        inside.append(b.map("and", *within))
    positions = [b.clip(position, 0, length - 1) for position, length in zip(positions, x.shape[2:], strict=True)]
    images, which = b.move_axis(wide_floats(b, x), 1, -1), _per_region(b, batch_indices)
    terms = weighted_taps(b, images, which, positions, "linear", "border")
    terms = b.where(b.unsqueeze(b.map("and", *inside), -1), terms, 0)
    counted = b.unsqueeze(b.map("and", *used), -1)
    if mode == "avg":
        total = b.reduce("add", b.where(counted, terms, 0), range(4))
        y = b.div(total, b.unsqueeze(b.mul(*counts), -1) if sampling_ratio <= 0 else sampling_ratio**2)
    else:
        # ONNX's tests, and the runtimes, take the largest weighted tap rather than the largest interpolated sample.
        y = b.reduce("max", b.where(counted, terms, float("-inf")), range(4))
        y = b.where(b.reduce("max", counted, [0, 1]), y, 0)
    return b.move_axis(b.cast(b.squeeze(y, *range(4)), x.dtype), -1, 1)


@converts("MaxRoiPool")
def max_roi_pool(b: Context, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1) -> Value:
    check_rank("the input", x, 4)
    check_rank("rois", rois, 2)
    rois = wide_floats(b, shaped(b, "rois", rois, (rois.shape[0], 5)))
    scaled = b.mul(rois, spatial_scale)
    corners = b.mul(b.map("sign", scaled), b.map("floor", b.add(b.map("abs", scaled), 0.5)))  # halves away from 0
    indices, filled = [], []
    for axis, (bins, length) in enumerate(zip(per_axis("pooled_shape", pooled_shape, 2, 1), x.shape[2:], strict=True)):
        start, end = (_per_region(b, part(b, corners, 1, corner - axis)) for corner in (2, 4))
        step = b.div(b.map("max", b.add(b.sub(end, start), 1), 1), bins)
        bin_ = b.cast(b.iota(bins, 3 + axis, _REGION_RANK), step.dtype)
        first = b.clip(b.add(start, b.map("floor", b.mul(bin_, step))), 0, length)
        stop = b.clip(b.add(start, b.map("ceil", b.mul(b.add(bin_, 1), step))), 0, length)
        sample = b.cast(b.iota(_most(b, b.sub(stop, first)), axis, _REGION_RANK), step.dtype)
        indices.append(clamped_index(b, b.map("min", b.add(first, sample), b.sub(stop, 1)), length))
        filled.append(b.less(first, stop))
    which = _per_region(b, b.cast(part(b, rois, 1, 0), I64))
    largest = b.reduce("max", b.pick(b.move_axis(x, 1, -1), which, *indices), [0, 1])
    return b.move_axis(b.squeeze(b.where(b.unsqueeze(b.map("and", *filled), -1), largest, 0), 0, 1), -1, 1)
