"""Reads and writes at indices that come from data."""

from __future__ import annotations

from gearline.graph.core import Value
from gearline.onnx_io.registry import Context, converts


@converts("Gather")
def gather(b: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.gather(x, indices, axis)


@converts("GatherElements")
def gather_elements(b: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = b.axis(axis, x.rank)
    return b.pick(x, *(indices if a == axis else b.iota(n, a, x.rank) for a, n in enumerate(indices.shape)))


@converts("GatherND")
def gather_nd(b: Context, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batch = [b.iota(indices.shape[axis], axis, indices.rank - 1) for axis in range(batch_dims)]
    assert isinstance(indices.shape[-1], int)
    return b.pick(x, *batch, *(b.squeeze(b.slice(indices, -1, i, 1), -1) for i in range(indices.shape[-1])))
