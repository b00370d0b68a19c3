"""Where the windows of a convolution or a pool lie. No operator is registered here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.onnx_io.registry import Context
from gearline.ops.movement import Windows

AUTO_PADS = "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"

_MANY_TAPS = 8  # fewer are faster as a loop of fixed length, even if some of them lie beyond the image


@dataclass(frozen=True)
class Window:
    """The windows along one image axis."""

    size: Dim
    stride: int
    dilation: int
    before: Dim  # padding
    after: Dim
    count: Dim
    overhang: int = 0  # how far the last window may reach beyond the padding


def per_axis(name: str, values: Sequence[int], count: int, least: int) -> list[int]:
    """A list attribute. Its least allowed value is also its default."""
    if values and (len(values) != count or min(values) < least):
        raise ShapeError(f"{name} must be {count} numbers of at least {least}, but is {list(values)}")
    return list(values) or [least] * count


def span(size: Dim, dilation: int) -> Dim:
    """The length that a dilated kernel covers."""
    return (size - 1) * dilation + 1


def leading_share(total: Dim, auto_pad: str) -> Dim:
    """How much of the automatic padding goes before the image."""
    return total // 2 if auto_pad == "SAME_UPPER" else total - total // 2


def place_windows(
    b: Context,
    image: Sequence[Dim],
    kernel: Sequence[Dim],
    *,
    partial: bool = False,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> list[Window]:
    """Takes the attributes that ONNX's windowed operators have in common.

    With `partial`, an image that falls short of one window by less than a stride still gets that window, cut to its
    length, as in ONNX Runtime's pools.
    """
    rank = len(image)
    if len(kernel) != rank:
        raise ShapeError(f"the kernel {list(kernel)} must have as many axes as the image {list(image)}")
    b.choice("auto_pad", auto_pad or "NOTSET", *AUTO_PADS)
    amounts = per_axis("pads", () if auto_pad == "VALID" else pads, 2 * rank, 0)
    steps = zip(per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1), strict=True)
    windows = []
    for axis, (length, size, (stride, dilation)) in enumerate(zip(image, kernel, steps, strict=True)):
        b.require(size - 1, "a length of the kernel must be positive, but is ", size)
        covered = span(size, dilation)
        before: Dim = amounts[axis]
        after: Dim = amounts[rank + axis]
        if auto_pad.startswith("SAME"):
            total = dims.maximum((dims.ceildiv(length, stride) - 1) * stride + covered - length, 0)
            before = leading_share(total, auto_pad)
            after = total - before
        # With auto_pad, the specification's formulas for the two modes give the same count.
        overhang = stride - 1 if ceil_mode and auto_pad in ("NOTSET", "") else 0
        padded = before + length + after
        always_fits = auto_pad.startswith("SAME") or dims.at_most(covered, before + 1 + after)
        taps: Dim = size
        excess: Dim = overhang
        reach = dims.minimum(size, dims.maximum(dims.ceildiv(padded, dilation), 1))
        if partial and overhang and (dims.is_static(reach) or dims.at_most(_MANY_TAPS, size)):
            taps = reach
        if partial and stride > 1 and not overhang and not always_fits:
            taps = reach
            excess = dims.minimum(dims.maximum(covered - padded, 0), stride - 1, length * stride)
        count = (padded + excess - covered) // stride + 1
        b.require(count, "a kernel that covers ", covered, " does not fit in a padded length of ", padded)
        if ceil_mode:
            count = dims.minimum(count, dims.ceildiv(before + length, stride))
        windows.append(Window(taps, stride, dilation, before, after, dims.maximum(count, 0), overhang))
    return windows


def unfold(b: Context, x: Value, windows: Sequence[Window], fill: float) -> Value:
    """`[batch, *image, channels]` as `[batch, count, size, count, size, ..., channels]`."""
    x = b.pad(x, (0, *(w.before for w in windows), 0), (0, *(w.after + w.overhang for w in windows), 0), fill)
    for i, w in enumerate(windows):
        x = b.emit(Windows(2 * i + 1, w.count, w.size, w.stride, w.dilation), x)
    return x
