"""Normalisations. Statistics are taken in float32 at least, and variances around the mean."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import F64, I32, I64
from gearline.onnx_io.converters.casts import widened
from gearline.onnx_io.converters.operands import check_positive, repeat
from gearline.onnx_io.converters.reductions import as_rows, sum_of_squares
from gearline.onnx_io.registry import Context, converts
from gearline.ops.movement import Reshape, Windows, replaced
from gearline.ops.reduce import Norm

_EPSILON = 9.999999747378752e-06  # 1e-5 as float32, which is the type of ONNX's attributes


def _normalised(b: Context, x: Value, axis: int, op: Norm, stash_type: int = 1) -> Value:
    """Over the axes from `axis` on. The kernel works in float32 or the input's type, whichever is wider."""
    rows = as_rows(b, b.cast(x, F64) if b.dtype(stash_type) == F64 else x, axis)
    return b.cast(b.reshape(b.emit(op, rows), x.shape), x.dtype)


def _affine(b: Context, x: Value, scale: Value, bias: Value | None = None) -> Value:
    y = b.mul(x, b.broadcastable(scale, x.shape))
    return y if bias is None else b.add(y, b.broadcastable(bias, x.shape))


def _moments(b: Context, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance, with the axes kept."""
    mean = b.mean(x, axes)
    deviation = b.sub(x, mean)
    return mean, b.mean(b.mul(deviation, deviation), axes)


def _channels(x: Value) -> dims.Dim:
    if x.rank < 2:
        raise ShapeError(f"the input must have a batch axis and a channel axis, but is {x.type}")
    return x.shape[1]


def _per_channel(b: Context, vector: Value, x: Value) -> Value:
    """A vector with an element for each channel of `x`, shaped to broadcast to it."""
    vector = b.fit(vector, [_channels(x)], "the length of a parameter and the number of channels")
    return b.reshape(vector, [*vector.shape, *[1] * (x.rank - 2)])


@converts("LayerNormalization")
def layer_norm(
    b: Context,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> list[Value]:
    y = _affine(b, _normalised(b, x, axis, Norm(epsilon), stash_type), scale, bias)
    if not b.wants(1) and not b.wants(2):
        return [y]
    stash = b.dtype(stash_type)
    mean, variance = _moments(b, b.cast(x, F64) if stash == F64 else widened(b, x), range(axis % x.rank, x.rank))
    return [y, b.cast(mean, stash), b.cast(b.div(1, b.map("sqrt", b.add(variance, epsilon))), stash)]


@converts("RMSNormalization")
def rms_norm(
    b: Context, x: Value, scale: Value, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Value:
    x = x if x.dtype == scale.dtype else widened(b, x)
    return _affine(b, b.cast(_normalised(b, x, axis, Norm(epsilon, centred=False), stash_type), scale.dtype), scale)


@converts("InstanceNormalization")
def instance_norm(b: Context, x: Value, scale: Value, bias: Value, *, epsilon: float = _EPSILON) -> Value:
    groups, image = _channels(x), x
    # Exporters write group normalisation as this, between reshapes that would pin the layout.
    if (made := x.made_by(Reshape)) and (whole := made[1][0]).rank > 2 and whole.shape[0] == x.shape[0]:
        static = dims.is_static(groups, whole.shape[1]) and 0 not in (groups, whole.shape[1])
        image = whole if static and whole.shape[1] % groups == 0 else x
    what, size = "the length of a parameter and the number of channels", _group_size(image, groups)
    scale, bias = (repeat(b, b.fit(vector, [groups], what), 0, size) for vector in (scale, bias))
    return b.reshape(_by_groups(b, image, groups, scale, bias, epsilon), x.shape)


def _group_size(x: Value, groups: dims.Dim) -> dims.Dim:
    return 1 if x.shape[1] == groups else x.shape[1] // groups


def _by_groups(b: Context, x: Value, groups: dims.Dim, scale: Value, bias: Value, epsilon: float) -> Value:
    """Only the means of whole channels are regrouped, so the image may stay in the layout that convolutions want."""
    wide, size = widened(b, x), _group_size(x, groups)

    def mean(values: Value) -> Value:
        channels = b.mean(values, range(2, x.rank))
        grouped = b.reshape(channels, (x.shape[0], groups, size))
        return channels if size == 1 else b.reshape(b.expand(b.mean(grouped, [2]), grouped.shape), channels.shape)

    centre, (scale, bias) = mean(wide), (b.cast(_per_channel(b, vector, x), wide.dtype) for vector in (scale, bias))
    factor = b.div(scale, b.map("sqrt", b.add(mean(b.mul(deviation := b.sub(wide, centre), deviation)), epsilon)))
    # With the sign turned it is another node, so neither deviation has two readers and must be stored.
    return b.cast(b.sub(bias, b.mul(b.sub(centre, wide), factor)), x.dtype)


@converts("GroupNormalization")
def group_norm(
    b: Context, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = _EPSILON, stash_type: int = 1
) -> Value:
    channels = _channels(x)
    check_positive(num_groups=num_groups)
    b.require(-(channels % num_groups), f"the number of channels must be a multiple of {num_groups}, but is ", channels)
    size = channels // num_groups
    wide = b.fit(b.cast(x, F64) if b.dtype(stash_type) == F64 else x, replaced(x.shape, 1, size * num_groups))
    if b.opset < 21:  # the parameters used to be per group
        what = "the length of a parameter and the number of groups"
        scale, bias = (repeat(b, b.fit(vector, [num_groups], what), 0, size) for vector in (scale, bias))
    return b.fit(b.cast(_by_groups(b, wide, num_groups, scale, bias, epsilon), x.dtype), x.shape)


def _about_the_mean(b: Context, x: Value, axes: Sequence[int]) -> tuple[Value, Value, list[Value]]:
    """The deviations from the batch's mean, their own mean, which is 0, and the batch's mean and variance.

    The deviations are from a copy of the mean that has no gradient, so the mean's comes through the 0. That is the same
    gradient, but spares the backward pass a sum over all elements, and the tensor that it would store for that.
    """
    mean = b.squeeze(b.mean(x, axes), 0)
    centre = b.bitcast(b.bitcast(mean, I64 if x.dtype == F64 else I32), x.dtype)
    deviation, offset = b.sub(x, centre), b.sub(mean, centre)
    variance = b.sub(b.squeeze(b.mean(b.mul(deviation, deviation), axes), 0), b.mul(offset, offset))
    return deviation, offset, [mean, variance]


@converts("BatchNormalization")
def batch_norm(
    b: Context,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = _EPSILON,
    momentum: float = 0.8999999761581421,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    wide = widened(b, b.unsqueeze(x, 1) if x.rank == 1 else x)
    given = [
        b.cast(_per_channel(b, p, wide) if spatial else b.fit(p, wide.shape[1:]), wide.dtype)
        for p in (scale, bias, mean, variance)
    ]
    training = bool(training_mode) if b.opset >= 14 else any(b.wanted[1:])
    if not training and any(b.wanted[1:]):
        raise ShapeError("there are running statistics to output only if training_mode is set")
    axes = [0, *range(2, wide.rank)] if spatial else [0]
    moved, offset, used = _about_the_mean(b, wide, axes) if training else (wide, given[2], given[2:])
    factor = b.div(given[0], b.map("sqrt", b.add(used[1], epsilon)))
    y = b.cast(b.reshape(_affine(b, moved, factor, b.sub(given[1], b.mul(offset, factor))), x.shape), x.dtype)
    if not training:
        return [y]
    running = [b.add(b.mul(old, momentum), b.mul(new, 1 - momentum)) for old, new in zip(given[2:], used, strict=True)]
    return [y, *(b.cast(b.reshape(statistic, mean.shape), mean.dtype) for statistic in (*running, *used))]


@converts("LpNormalization")
def lp_norm(b: Context, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    b.choice("p", p, 1, 2)
    wide = widened(b, x)
    norm = b.reduce("add", b.map("abs", wide), [axis]) if p == 1 else b.map("sqrt", sum_of_squares(b, wide, [axis]))
    return b.cast(b.where(b.equal(norm, 0), 0, b.div(wide, norm)), x.dtype)


@converts("MeanVarianceNormalization")
def mean_variance_norm(
    b: Context,
    x: Value,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,  # these two are from before opset 9
    normalize_variance: int = 1,
) -> Value:
    wide = widened(b, x)
    mean, variance = _moments(b, wide, axes if axes and not across_channels else range(x.rank))
    y = b.sub(wide, mean)
    return b.cast(b.div(y, b.add(b.map("sqrt", variance), epsilon)) if normalize_variance else y, x.dtype)


@converts("LRN")
def local_response_norm(
    b: Context, x: Value, *, size: int, alpha: float = 9.999999747378752e-05, beta: float = 0.75, bias: float = 1.0
) -> Value:
    check_positive(size=size)
    channels, wide, nothing = _channels(x), widened(b, x), (0,) * x.rank
    squares = b.pad(b.mul(wide, wide), replaced(nothing, 1, (size - 1) // 2), replaced(nothing, 1, size // 2))
    total = b.reduce("add", b.emit(Windows(1, channels, size), squares), [2], keep=False)
    base = b.add(b.mul(total, alpha / size), bias)
    if beta in (0.5, 0.75):  # as in nearly all networks. Roots are many times cheaper than a power.
        root = b.map("sqrt", base)
        return b.cast(b.div(wide, root if beta == 0.5 else b.mul(root, b.map("sqrt", root))), x.dtype)
    return b.cast(b.mul(wide, b.map("pow", base, -beta)), x.dtype)
