"""Resize and Upsample. They are separable: each axis gets a table of indices and weights, and a gather."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, F64, I64
from gearline.onnx_io.converters.operands import part, repeat, shaped, stack
from gearline.onnx_io.converters.shapes import distinct_axes
from gearline.onnx_io.registry import Context, converts
from gearline.ops.interpolation import RADIUS, clamped_index, filter_weight, interpolable, restored

_CROP = "tf_crop_and_resize"
_CENTRED = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"
_FROM_CORNER = "asymmetric", "tf_half_pixel_for_nn"
_ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
_FLOAT32_BITS = 24
_VECTOR = 8
_EXACT_DENOMINATOR = 1 << 10


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str
    rounding: str  # one of _ROUNDINGS, or "legacy": before opset 11, down when enlarging and up when shrinking
    antialias: bool = False
    cubic_a: float = -0.75
    exclude_outside: bool = False
    extrapolation: float = 0


@dataclass(frozen=True)
class _Axis:
    """The scale is `over / under`. As a fraction it puts points that lie exactly between two pixels exactly there."""

    old: Dim
    new: Dim
    over: Value
    under: Value
    factor: int | None  # the scale, if it is known to be a whole number
    crop: tuple[Value, Value] | None


@converts("Upsample")
def upsample(b: Context, x: Value, scales: Value | Sequence[float], *, mode: str = "nearest") -> Value:
    b.choice("mode", mode, "nearest", "linear", "bilinear")
    scales = scales if isinstance(scales, Value) else b.constant(scales, F32)
    plans = _scaled_axes(b, x.shape, scales, [None] * x.rank)
    return _resample(b, x, dict(enumerate(plans)), _Method(mode.removeprefix("bi"), "asymmetric", "legacy"))


@converts("Resize")
def resize(
    b: Context,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if b.opset < 11 and roi is not None:
        return upsample(b, x, roi, mode=mode)  # the second input was the scales then
    coordinates = coordinate_transformation_mode
    b.choice("mode", mode, "nearest", *RADIUS)
    b.choice("coordinate_transformation_mode", coordinates, *_CENTRED, *_FROM_CORNER, "align_corners", _CROP)
    b.choice("nearest_mode", nearest_mode, *_ROUNDINGS)
    b.choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch", "not_larger", "not_smaller")
    chosen = distinct_axes(b, axes or range(x.rank), x.rank)
    roi, scales, sizes = (None if given is None or given.size == 0 else given for given in (roi, scales, sizes))
    lengths = [x.shape[axis] for axis in chosen]
    crops = _crops(b, roi, len(chosen)) if coordinates == _CROP else [None] * len(chosen)
    if scales is not None and sizes is None:
        plans = _scaled_axes(b, lengths, scales, crops)
    elif sizes is not None and scales is None:
        plans = _sized_axes(b, lengths, sizes, crops, keep_aspect_ratio_policy)
    else:
        raise ShapeError("exactly one of scales and sizes must be given")
    method = _Method(
        mode, coordinates, nearest_mode, bool(antialias), cubic_coeff_a, bool(exclude_outside), extrapolation_value
    )
    return _resample(b, x, dict(zip(chosen, plans, strict=True)), method)


def _crops(b: Context, roi: Value | None, count: int) -> Sequence[tuple[Value, Value] | None]:
    if roi is None:
        raise ShapeError(f"{_CROP} needs the input roi")
    roi = b.cast(shaped(b, "roi", roi, [2 * count]), F64)
    return [(part(b, roi, 0, i), part(b, roi, 0, count + i)) for i in range(count)]


def _floors(b: Context, numbers: Sequence[Value]) -> list[Dim]:
    """Floats as lengths. They are bound together, so that they end only one segment."""
    floors = b.cast(b.map("floor", stack(b, numbers, 0)), I64)
    return [b.length(length, "a length of the result") for length in b.dims(floors)]


def _scaled_length(b: Context, length: Dim, over: int, under: int) -> Dim:
    """The whole part of `length * over / under`, after that is rounded to float32 as ONNX Runtime rounds it.

    The float32 nearest to 0.7, times 30, is 20.9999996 and stands for 21. Rounding reaches the next whole number just
    where adding half a unit in the last place does. A scale of few bits gives exact products, and needs none.
    """
    b.require((1 << 62) // over - length, "a length of ", length, " is too great to be resized")
    if under <= _EXACT_DENOMINATOR:
        return length * over // under
    powers = [under << n >> 1 for n in range(_FLOAT32_BITS)]  # 0.5, 1, 2 and so on, times `under`
    halves = [dims.select(length - dims.ceildiv(power, over), power >> _FLOAT32_BITS, 0) for power in powers]
    return (length * over + dims.maximum(*halves)) // under


def _as_float32(b: Context, x: Value, limit: int) -> Value:
    """A float64, rounded to float32 where it is below `limit`."""
    return b.where(b.less(x, limit), b.cast(b.cast(x, F32), F64), x)


def _scaled_axes(
    b: Context, lengths: Sequence[Dim], scales: Value, crops: Sequence[tuple[Value, Value] | None]
) -> list[_Axis]:
    scales = b.cast(shaped(b, "scales", scales, [len(lengths)]), F64)
    each = [part(b, scales, 0, i) for i in range(len(lengths))]
    known = None if scales.data is None else scales.data.tolist()
    if known is not None and not all(0 < scale < math.inf for scale in known):
        raise ShapeError(f"scales must be positive, but are {known}")
    # A float is a fraction, so the new length is an exact expression of the old one, as long as that fits int64.
    ratios = [scale.as_integer_ratio() for scale in known or ()]
    if ratios and not any(crops) and all(max(ratio) < 1 << 40 for ratio in ratios):
        news = [_scaled_length(b, length, *ratio) for length, ratio in zip(lengths, ratios, strict=True)]
    else:
        extents = [b.mul(scale, length) for scale, length in zip(each, lengths, strict=True)]
        extents = [b.mul(n, b.sub(c[1], c[0])) if c else n for n, c in zip(extents, crops, strict=True)]
        news = _floors(b, [_as_float32(b, extent, 1 << _FLOAT32_BITS - 1) for extent in extents])
    factors = [int(scale) if scale.is_integer() else None for scale in known] if known else [None] * len(lengths)
    one = b.constant(1, F64)
    return [_Axis(lengths[i], news[i], each[i], one, factors[i], crops[i]) for i in range(len(lengths))]


def _sized_axes(
    b: Context, lengths: Sequence[Dim], sizes: Value, crops: Sequence[tuple[Value, Value] | None], policy: str
) -> list[_Axis]:
    news = [b.length(length, "a size") for length in b.lengths(shaped(b, "sizes", sizes, [len(lengths)]))]
    ratios = [(b.value(new, F64), b.value(old, F64)) for new, old in zip(news, lengths, strict=True)]
    factors = [dims.exact_quotient(new, old) for new, old in zip(news, lengths, strict=True)]
    if policy != "stretch":
        extreme = functools.partial(b.map, "min" if policy == "not_larger" else "max")
        scale = functools.reduce(extreme, (b.div(*ratio) for ratio in ratios))
        news = _floors(b, [b.add(b.mul(scale, length), 0.5) for length in lengths])
        ratios, factors = [(scale, b.constant(1, F64))] * len(lengths), [None] * len(lengths)
    return [
        _Axis(old, new, *ratio, factor if isinstance(factor, int) and factor > 0 else None, crop)
        for old, new, ratio, factor, crop in zip(lengths, news, ratios, factors, crops, strict=True)
    ]


def _changes(axis: _Axis) -> bool:
    return axis.factor != 1 or (axis.crop is not None and [end.data for end in axis.crop] != [0, 1])


def _resample(b: Context, x: Value, plans: dict[int, _Axis], method: _Method) -> Value:
    plans = {axis: plan for axis, plan in sorted(plans.items()) if _changes(plan)}
    if not plans:
        return x
    # Where axis 1 looks like channels it goes last, as in the convolutions around, and the gathers read whole vectors.
    channels = 1 if x.rank > 2 and min(plans) > 1 and dims.typical(x.shape[1] % _VECTOR) == 0 else x.rank - 1
    if x.producer is None and _repeats(method):  # an input's layout is known, and repeats are shuffles in any
        channels = x.rank - 1
    if all(dims.typical(plan.old) <= dims.typical(plan.new) for plan in plans.values()):
        plans = dict(reversed(plans.items()))  # the last axis is the dearest, so it goes while the image is smallest
    y = b.move_axis(x if method.mode == "nearest" else interpolable(b, x), channels, -1)
    outside = []
    for axis, plan in plans.items():
        axis -= axis > channels
        b.require(dims.select(plan.old - 1, 0, -plan.new), "an empty axis cannot be resized to the length ", plan.new)
        if plan.factor and _repeats(method):
            y = repeat(b, y, axis, plan.factor)
            continue
        source = _sources(b, plan, method)
        if method.mode == "nearest":
            y = b.gather(y, clamped_index(b, _nearest(b, source, plan, method.rounding), plan.old), axis)
        else:
            y = _filtered(b, y, axis, source, plan, method)
        if plan.crop:
            beyond = b.map("or", b.less(source, 0), b.less(plan.old - 1, source))
            outside.append(b.reshape(beyond, (plan.new, *[1] * (y.rank - axis - 1))))
    for beyond in outside:
        y = b.where(beyond, b.cast(b.constant(method.extrapolation, F32), y.dtype), y)
    return b.move_axis(y if method.mode == "nearest" else restored(b, y, x.dtype), -1, channels)


def _repeats(method: _Method) -> bool:
    """Whether enlarging by a whole factor repeats each pixel that often."""
    if method.mode != "nearest":
        return False
    return (
        method.coordinates in (_CENTRED if "round" in method.rounding else _FROM_CORNER) and method.rounding != "ceil"
    )


def _sources(b: Context, axis: _Axis, method: _Method) -> Value:
    """Where each element of the result lies in the input, as float64."""
    i = b.cast(b.iota(axis.new), F64)
    several = b.less(1, b.value(axis.new, I64))
    if axis.crop or method.coordinates == "align_corners":
        stretched = b.div(b.mul(i, axis.old - 1), dims.maximum(axis.new - 1, 1))
        if not axis.crop:
            return stretched
        start, end = axis.crop
        along = b.where(several, stretched, b.mul(b.value(axis.old - 1, F64), 0.5))
        return b.add(b.mul(start, axis.old - 1), b.mul(along, b.sub(end, start)))
    source = b.div(b.mul(i if method.coordinates == "asymmetric" else b.add(i, 0.5), axis.under), axis.over)
    if method.mode == "nearest":
        # Scales are float32. More digits than they have would turn 1 / (1/3) into 2.9999999, and pick another pixel.
        source = _as_float32(b, source, 1 << 20)
    if method.coordinates in _FROM_CORNER:
        return source
    source = b.sub(source, 0.5)
    if method.coordinates == "half_pixel_symmetric":
        return b.add(source, b.mul(b.sub(axis.old, b.div(b.mul(axis.under, axis.new), axis.over)), 0.5))
    return b.where(several, source, 0) if method.coordinates == "pytorch_half_pixel" else source


def _nearest(b: Context, source: Value, axis: _Axis, rounding: str) -> Value:
    if rounding == "legacy":
        return b.where(b.less(axis.over, axis.under), b.map("ceil", source), b.map("floor", source))
    if rounding == "round_prefer_floor":
        return b.map("ceil", b.sub(source, 0.5))
    return b.map("floor", b.add(source, 0.5)) if rounding == "round_prefer_ceil" else b.map(rounding, source)


def _filtered(b: Context, x: Value, position: int, source: Value, axis: _Axis, method: _Method) -> Value:
    radius: Dim = RADIUS[method.mode]
    sharpness = b.constant(1, F64)
    if method.antialias:
        sharpness = b.where(b.less(0, b.value(axis.new, I64)), b.map("min", b.div(axis.over, axis.under), 1), 1)
        (radius,) = _floors(b, [b.map("ceil", b.div(radius, sharpness))])
    pixels = b.add(b.map("floor", source), b.cast(b.sub(b.iota(2 * radius, 0, 2), radius - 1), F64))
    weights = filter_weight(b, method.mode, b.mul(b.sub(pixels, source), sharpness), method.cubic_a)
    if method.exclude_outside:
        weights = b.where(b.map("and", b.less(-1, pixels), b.less(pixels, axis.old)), weights, 0)
    if method.exclude_outside or method.antialias:
        total = b.reduce("add", weights, [0])
        weights = b.div(weights, b.where(b.equal(total, 0), 1, total))
    weights = b.reshape(b.cast(weights, x.dtype), (*weights.shape, *[1] * (x.rank - position - 1)))
    taps = b.gather(x, clamped_index(b, pixels, axis.old), position)
    # A pixel without weight must not spread its infinity or NaN, least of all into the next image of the batch.
    return b.reduce("add", b.where(b.equal(weights, 0), 0, b.mul(taps, weights)), [position], keep=False)
