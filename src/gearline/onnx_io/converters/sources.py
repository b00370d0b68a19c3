"""Operators that make tensors from attributes and lengths."""

from __future__ import annotations

from typing import Any

import numpy as np

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, F64, I64, Array, is_float, is_storable
from gearline.onnx_io.converters.casts import convert, widened
from gearline.onnx_io.registry import Context, NotNative, converts
from gearline.ops.symbols import contents

_CONSTANT_TYPES = {"value_float": F32, "value_floats": F32, "value_int": I64, "value_ints": I64}


@converts("Constant")
def constant(b: Context, **attributes: Any) -> Value:
    if len(attributes) != 1:
        raise ShapeError(f"there must be exactly one attribute, but there are {sorted(attributes)}")
    ((name, value),) = attributes.items()
    b.choice("the attribute", name, "value", "sparse_value", *_CONSTANT_TYPES, "value_string", "value_strings")
    if not is_storable((data := np.asarray(value, _CONSTANT_TYPES.get(name))).dtype) or "string" in name:
        raise NotNative("kernels have no strings or complex numbers")
    return b.constant(data)


@converts("Shape")
def shape(b: Context, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.sizes(x.shape[start:end])


@converts("Size")
def size(b: Context, x: Value) -> Value:
    return b.sizes(x.size)


@converts("ConstantOfShape")
def constant_of_shape(b: Context, shape: Value, *, value: Array | None = None) -> Value:
    if value is not None and value.size != 1:
        raise ShapeError(f"value must have one element, but has {value.size}")
    fill = b.constant(np.float32(0) if value is None else value.reshape(()))
    return b.expand(fill, [b.length(length) for length in b.lengths(shape)])


@converts("EyeLike")
def eye_like(b: Context, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if x.rank != 2:
        raise ShapeError(f"the input must be a matrix, but is {x.type}")
    diagonal = b.equal(b.sub(b.iota(x.shape[1], 1, 2), b.iota(x.shape[0], 0, 2)), k)
    return convert(b, diagonal, x.dtype if dtype is None else b.dtype(dtype))


@converts("OneHot")
def one_hot(b: Context, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (given,) = b.lengths(b.cast(b.scalar(depth), I64))
    classes, rank = b.length(given, "the depth"), indices.rank + 1
    position = b.unsqueeze(b.cast(indices, I64), axis)
    if b.opset >= 11:
        position = b.where(b.less(position, 0), b.add(position, classes), position)
    off, on = map(b.scalar, b.split(b.reshape(values, [2]), 0, [1, 1]))
    return b.where(b.equal(position, b.iota(classes, axis, rank)), on, off)


@converts("Range")
def range_(b: Context, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    if not start.dtype == limit.dtype == delta.dtype:
        raise ShapeError(f"the inputs must have one type, but are {start.type}, {limit.type} and {delta.type}")
    dtype, given = start.dtype, [b.scalar(x) for x in (start, limit, delta)]
    if is_float(dtype):
        count = _float_count(b, *(b.cast(x, F64) for x in given))
        start, _, delta = (b.cast(x, F64) if b.dtype(stash_type) == F64 else widened(b, x) for x in given)
    else:
        start, limit, delta = (b.cast(x, I64) for x in given)
        count = _integer_count(b, limit if contents(start) == 0 else b.sub(limit, start), delta)
    steps = b.cast(b.iota(count), start.dtype)
    steps = steps if contents(delta) == 1 else b.mul(steps, delta)
    return b.cast(steps if contents(start) == 0 else b.add(steps, start), dtype)


def _integer_count(b: Context, span: Value, delta: Value) -> Dim:
    step = 0 if delta.data is None else int(delta.data)
    # A span that depends on data may be too long for a symbol, unless the count is too.
    if abs(step) == 1 or (step != 0 and contents(span) is not None):
        (length,) = b.dims(span)
        return dims.maximum(dims.ceildiv(length if step > 0 else -length, abs(step)), 0)
    whole = b.div(b.add(span, b.sub(delta, b.map("sign", delta))), delta)
    return _count(b, b.map("max", whole, 0), b.equal(delta, 0))


def _float_count(b: Context, start: Value, limit: Value, delta: Value) -> Dim:
    count = b.map("ceil", b.div(b.sub(limit, start), delta))
    return _count(b, b.clip(count, 0, dims.LONGEST), b.map("or", b.equal(delta, 0), b.map("isnan", count)))


def _count(b: Context, count: Value, undefined: Value) -> Dim:
    (length,) = b.dims(b.cast(b.where(undefined, -1, count), I64), low=-1)
    b.require(length, "delta must not be 0, and the number of steps must not be NaN")
    return dims.maximum(length, 0)
