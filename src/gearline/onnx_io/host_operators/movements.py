"""Operators that only move strings, where `onnx.reference` lacks them, differs from ONNX Runtime, or is slow."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx

from gearline.graph.dtypes import I64, Array
from gearline.onnx_io.host_operators.table import MICROSOFT, Prepared, prepares


@prepares("Concat")
def concat(*types: onnx.TypeProto, axis: int) -> Prepared:
    """A part with nothing along the axis may have any other lengths."""
    return Prepared(lambda *parts: np.concatenate([x for x in parts if x.shape[axis]] or parts[:1], axis))


@prepares("Reshape")
def reshape(x: onnx.TypeProto, shape: onnx.TypeProto, *, allowzero: int = 0) -> Prepared:
    def run(data: Array, lengths: Array) -> Any:
        wanted = lengths.tolist()
        if wanted and min(wanted) < -1:
            raise ValueError(f"the shape {wanted} has a length below -1")
        if 0 in wanted and not allowzero:
            wanted = [n or data.shape[axis] for axis, n in enumerate(wanted)]
        return data.reshape(wanted)

    return Prepared(run)


@prepares("Flatten")
def flatten(x: onnx.TypeProto, *, axis: int = 1) -> Prepared:
    def run(data: Array) -> Any:
        if abs(axis) > data.ndim:
            raise ValueError(f"axis {axis} is out of range for rank {data.ndim}")
        return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))

    return Prepared(run)


@prepares("Gather")
def gather(x: onnx.TypeProto, indices: onnx.TypeProto, *, axis: int = 0) -> Prepared:
    return Prepared(lambda data, places: np.asarray(data.take(places, axis), data.dtype))


@prepares("ExpandDims", MICROSOFT)
def expand_dims(x: onnx.TypeProto, axis: onnx.TypeProto) -> Prepared:
    return Prepared(lambda data, new: np.expand_dims(data, new.item()))


@prepares("GatherND", MICROSOFT)
def gather_nd(x: onnx.TypeProto, indices: onnx.TypeProto) -> Prepared:
    return Prepared(lambda data, places: data[(*np.moveaxis(places, -1, 0), ...)])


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
