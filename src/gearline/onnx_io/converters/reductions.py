"""Reductions, softmax and normalisation."""

from __future__ import annotations

from gearline.graph import dims
from gearline.graph.core import Value
from gearline.onnx_io.registry import Context, Ints, converts
from gearline.ops.reduce import Norm, Softmax


@converts("ReduceMean")
def reduce(b: Context, x: Value, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    return b.mean(x, b.ints(axes) or ([] if noop_with_empty_axes else range(x.rank)), keep=bool(keepdims))


def _as_rows(b: Context, x: Value, axis: int) -> Value:
    """With the axes from `axis` on made into one."""
    return b.reshape(x, [*x.shape[:axis], dims.product(x.shape[axis:])])


@converts("Softmax", "LogSoftmax")
def softmax(b: Context, x: Value, *, axis: int | None = None) -> Value:
    op = Softmax(log=b.op_type == "LogSoftmax")
    if b.opset < 13:
        return b.reshape(b.emit(op, _as_rows(b, x, b.axis(1 if axis is None else axis, x.rank))), x.shape)
    axis = -1 if axis is None else axis
    return b.move_axis(b.emit(op, b.move_axis(x, axis, -1)), -1, axis)


@converts("LayerNormalization")
def layer_norm(
    b: Context,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    y = b.mul(b.reshape(b.emit(Norm(epsilon), _as_rows(b, x, b.axis(axis, x.rank))), x.shape), scale)
    return y if bias is None else b.add(y, bias)
