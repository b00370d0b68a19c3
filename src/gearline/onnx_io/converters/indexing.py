"""Reads and writes at indices that come from data."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import BOOL, F64, I64, U64, is_float, is_integer
from gearline.onnx_io.converters.casts import widened
from gearline.onnx_io.registry import Context, NeedsValue, converts
from gearline.ops.movement import replaced
from gearline.ops.reduce import Combiner
from gearline.ops.scatter import Scatter

_COMBINERS: dict[str, Combiner] = {"add": "add", "mul": "mul", "max": "max", "min": "min"}
_BOOL_COMBINERS: dict[str, Combiner] = {**_COMBINERS, "add": "max", "mul": "min"}


def along_axis(b: Context, x: Value, indices: Value, axis: int) -> list[Value]:
    """An index tensor for each axis of `x`: `indices` for this one, and their own position for the others."""
    if indices.rank != x.rank:
        raise ShapeError(f"the data and the indices must have one rank, but are {x.type} and {indices.type}")
    return [indices if a == axis else b.iota(n, a, x.rank) for a, n in enumerate(indices.shape)]


def require_nonnegative(b: Context, indices: Value, what: str) -> None:
    """For indices that do not count from the end, as those of the core operators do."""
    (least,) = b.dims(b.reduce("min", indices, range(indices.rank)))
    b.require(least, f"{what} must not be negative, but is ", least)


def components(b: Context, tuples: Value, most: int) -> list[Value]:
    """The slices along the last axis, of which there may be at most `most`."""
    if not tuples.rank:
        raise ShapeError("the indices must have at least one axis, but are a scalar")
    if not isinstance(count := tuples.shape[-1], int):
        raise NeedsValue(tuples)
    if count > most:
        raise ShapeError(f"an index has {count} components, but there are only {most} axes to index")
    return [b.squeeze(part, -1) for part in (b.slice(tuples, -1, i, 1) for i in range(count))]


@converts("Gather")
def gather(b: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.gather(x, indices, axis)


@converts("GatherElements")
def gather_elements(b: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.pick(x, *along_axis(b, x, indices, b.axis(axis, x.rank)))


@converts("GatherND")
def gather_nd(b: Context, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise ShapeError(f"batch_dims must be below the ranks of {x.type} and {indices.type}, but is {batch_dims}")
    indices = b.fit(indices, (*x.shape[:batch_dims], *indices.shape[batch_dims:]), "the batch lengths")
    if not (parts := components(b, indices, x.rank - batch_dims)):
        raise ShapeError(f"an index must have at least one component, but the indices are {indices.type}")
    return b.pick(x, *(b.iota(x.shape[axis], axis, indices.rank - 1) for axis in range(batch_dims)), *parts)


def _scatter(b: Context, x: Value, updates: Value, indices: Sequence[Value], reduction: str, batch: int = 0) -> Value:
    b.choice("reduction", reduction, "none", *_COMBINERS, "mean")
    if updates.dtype != x.dtype:
        raise ShapeError(f"the data and the updates must have one type, but are {x.type} and {updates.type}")
    if reduction == "none":
        return b.emit(Scatter(None, batch), x, updates, *indices)
    if reduction == "mean":
        return b.cast(_scatter_mean(b, x, updates, indices, batch), x.dtype)
    op = Scatter((_BOOL_COMBINERS if x.dtype == BOOL else _COMBINERS)[reduction], batch)
    return b.cast(b.emit(op, widened(b, x), widened(b, updates), *indices), x.dtype)


def _scatter_mean(b: Context, x: Value, updates: Value, indices: Sequence[Value], batch: int) -> Value:
    """No sum on the way overflows, but for float64. Integers are rounded down."""
    if not is_float(x.dtype) and not is_integer(x.dtype):
        raise ShapeError(f"a mean is not defined for {x.dtype.name}")
    wide = F64 if is_float(x.dtype) else U64 if x.dtype == U64 else I64
    terms = b.cast(x, wide), b.cast(updates, wide)

    def total(parts: Sequence[Value]) -> Value:
        return b.emit(Scatter("add", batch), *parts, *indices)

    count = total([b.full(term.shape, 1, wide) for term in terms])
    if wide == F64:
        return b.div(total(terms), count)
    # Long division, with digits of 32 bits.
    high = total([b.map("shift_right", term, 32) for term in terms])
    low = total([b.map("and", term, (1 << 32) - 1) for term in terms])
    carry = b.map("mod", high, count)
    upper = b.map("shift_left", b.div(b.sub(high, carry), count), 32)
    return b.add(upper, b.div(b.add(b.map("shift_left", carry, 32), low), count))


@converts("Scatter", "ScatterElements")
def scatter_elements(
    b: Context, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = b.axis(axis, x.rank)
    updates = b.fit(updates, indices.shape, "the lengths of the updates and the indices")
    places = along_axis(b, x, indices, axis)
    batch = next(a for a in range(axis + 1) if a == axis or indices.shape[a] != x.shape[a])
    return _scatter(b, x, updates, places[batch:], reduction, batch)


@converts("ScatterND")
def scatter_nd(b: Context, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    parts = components(b, indices, x.rank)
    updates = b.fit(
        updates, (*indices.shape[:-1], *x.shape[len(parts) :]), "the lengths of the updates and their place"
    )
    return _scatter(b, x, updates, parts, reduction)


@converts("TensorScatter")
def tensor_scatter(
    b: Context, cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    b.choice("mode", mode, "linear", "circular")
    if (axis := b.axis(axis, cache.rank)) == 0 or update.rank != cache.rank:
        raise ShapeError(f"axis {axis} must not be the first, and {cache.type} and {update.type} must have one rank")
    room, count = cache.shape[axis], update.shape[axis]
    b.require(room - count, "an update of length ", count, " does not fit a cache of length ", room)
    update = b.fit(update, replaced(cache.shape, axis, count), "the lengths of the cache and the update")
    position = b.iota(count, axis, axis + 1)
    if starts is not None:
        first = b.fit(b.cast(starts, I64), cache.shape[:1], "the number of write indices and the batch size")
        position = b.add(b.reshape(first, (*first.shape, *[1] * axis)), position)
    if mode == "circular":
        position = b.map("mod", position, room)
    elif starts is not None:
        require_nonnegative(b, starts, "a write index")
    return _scatter(b, cache, update, [position], "none", axis)
