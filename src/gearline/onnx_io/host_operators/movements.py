"""Operators that only move strings, where `onnx.reference` lacks them or computes with the elements."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from gearline.graph.dtypes import I64, Array
from gearline.onnx_io.host_operators.table import MICROSOFT, Prepared, prepares


@prepares("ExpandDims", MICROSOFT)
def expand_dims(x: onnx.TypeProto, axis: onnx.TypeProto) -> Prepared:
    return Prepared(lambda data, new: np.expand_dims(data, new.item()))


@prepares("GatherND", MICROSOFT)
def gather_nd(x: onnx.TypeProto, indices: onnx.TypeProto) -> Prepared:
    return Prepared(lambda data, places: data[(*np.moveaxis(places, -1, 0), ...)])


@prepares("UnfoldTensor", MICROSOFT)
def unfold_tensor(x: onnx.TypeProto, *, size: int, dim: int = -1, step: int = 1) -> Prepared:
    def run(data: Array) -> Any:
        if step < 1:
            raise ValueError(f"step must be positive, but is {step}")
        windows = np.lib.stride_tricks.sliding_window_view(data, size, dim)
        return windows.take(range(0, windows.shape[dim % data.ndim], step), dim % data.ndim)

    return Prepared(run)


@prepares("DynamicSlice")
def dynamic_slice(*types: onnx.TypeProto) -> Prepared:
    def run(data: Array, starts: Array, ends: Array, axes: Array | None = None) -> Any:
        index: Any = [slice(None)] * data.ndim
        for axis, start, end in zip(range(len(starts)) if axes is None else axes, starts, ends, strict=True):
            index[axis] = slice(start, end)
        return data[tuple(index)]

    return Prepared(run)


@prepares("OneHot")
def one_hot(*types: onnx.TypeProto, axis: int = -1) -> Prepared:
    def run(indices: Array, depth: Array, values: Array) -> Any:
        places, count = indices.astype(I64), int(depth.item())
        hot = np.where(places < 0, places + count, places)[..., None] == np.arange(count)
        return np.moveaxis(values[hot.astype(I64)], -1, axis)

    return Prepared(run)
