"""The operators of com.microsoft that move or pick elements. Most came before ONNX's own, and differ little."""

from __future__ import annotations

from typing import Literal

from gearline.graph import dims
from gearline.graph.core import Value
from gearline.onnx_io.converters import indexing, selection, slices, sources
from gearline.onnx_io.converters.operands import check_positive, check_rank
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.registry import Context, converts
from gearline.ops.movement import Windows


@converts("SampleOp", domain=MICROSOFT)
def echo(b: Context, x: Value) -> Value:
    return x


@converts("ExpandDims", domain=MICROSOFT)
def expand_dims(b: Context, x: Value, axis: Value) -> Value:
    return b.unsqueeze(x, *b.ints(b.scalar(axis)))


@converts("GatherND", domain=MICROSOFT)
def gather_nd(b: Context, x: Value, indices: Value) -> Value:
    return indexing.gather_nd(b, x, indices)


@converts("Pad", domain=MICROSOFT)
def pad(
    b: Context,
    x: Value,
    pads: Value,
    value: Value | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    return slices.pad(b, x, b.reshape(pads, [2 * x.rank]), value, mode=mode)


@converts("Range", domain=MICROSOFT)
def range_(b: Context, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return sources.range_(b, start, limit, b.constant(1, start.dtype) if delta is None else delta)


@converts("Trilu", domain=MICROSOFT)
def triangle(b: Context, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return slices.triangle(b, x, k, upper=upper)


@converts("Unique", domain=MICROSOFT)
def unique(b: Context, x: Value) -> list[Value]:
    check_rank("the input", x, 1)
    items, _, groups, counts = selection.unique(b, x, sorted=0)
    return [items, groups, counts]


@converts("UnfoldTensor", domain=MICROSOFT)
def unfold_tensor(b: Context, x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    check_positive(size=size, step=step)
    axis = b.axis(dim, x.rank)
    spare = b.length(x.shape[axis] - size, "the length less the size")
    return b.move_axis(b.emit(Windows(axis, dims.floordiv(spare, step) + 1, size, step), x), axis + 1, -1)
