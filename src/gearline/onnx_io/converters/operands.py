"""Checks and small steps that the converters of neural operators share. No operator is registered here."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import is_float
from gearline.onnx_io.converters.casts import widened
from gearline.onnx_io.registry import Context
from gearline.ops.movement import replaced


def check_rank(name: str, x: Value, *ranks: int) -> None:
    if x.rank not in ranks:
        raise ShapeError(f"{name} must have {' or '.join(map(str, ranks))} axes, but is {x.type}")


def check_min_rank(name: str, x: Value, rank: int) -> None:
    if x.rank < rank:
        raise ShapeError(f"{name} must have at least {rank} axes, but is {x.type}")


def check_positive(**attributes: int) -> None:
    for name, value in attributes.items():
        if value < 1:
            raise ShapeError(f"{name} must be positive, but is {value}")


def shaped(b: Context, name: str, x: Value, shape: Sequence[Dim]) -> Value:
    """`Context.fit`, with errors that name the input."""
    check_rank(name, x, len(shape))
    return b.fit(x, shape, f"a length of {name} and the one it needs, in {list(shape)},")


def quotient(b: Context, whole: Dim, parts: Dim, what: str) -> Dim:
    """`whole / parts`, guarded to leave no remainder."""
    each = dims.floordiv(whole, parts)
    b.require(dims.equality(each * parts, whole), f"{what} must be a multiple of ", parts, ", but is ", whole)
    return each


def one_length(b: Context, name: str, x: Value, least: int = 0) -> Dim:
    """The one element of an integer input."""
    (length,) = b.lengths(b.scalar(x))
    b.require(length - least, f"{name} must be at least {least}, but is ", length)
    return dims.maximum(length, least)


def rows_at(b: Context, table: Value, rows: Value, what: str) -> Value:
    """Looks rows up by numbers that, unlike Gather's, do not count from the end."""
    return b.gather(table, b.checked(rows, b.map("less_equal", 0, rows), f"{what} ", None, " is negative"), 0)


def wide_floats(b: Context, x: Value) -> Value:
    """`widened`, for an operator that takes only floats."""
    if not is_float(x.dtype):
        raise ShapeError(f"the input must be floats, but is {x.type}")
    return widened(b, x)


def part(b: Context, x: Value, axis: int, position: Dim) -> Value:
    """The elements at one position along an axis, which is dropped. The caller knows that the position exists."""
    return b.squeeze(b.slice(x, axis, position, 1), axis)


def stack(b: Context, parts: Sequence[Value], axis: int) -> Value:
    return b.concat([b.unsqueeze(x, axis) for x in parts], axis)


def split_axis(b: Context, x: Value, axis: int, *lengths: Dim) -> Value:
    axis = b.axis(axis, x.rank)
    return b.reshape(x, replaced(x.shape, axis, *lengths))


def merge_axes(b: Context, x: Value, axis: int, count: int = 2) -> Value:
    axis = b.axis(axis, x.rank)
    return b.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis : axis + count]), *x.shape[axis + count :]))


def pad_axis(b: Context, x: Value, axis: int, before: Dim, after: Dim, fill: float = 0) -> Value:
    chosen = [int(other == b.axis(axis, x.rank)) for other in range(x.rank)]
    return b.pad(x, [before * n for n in chosen], [after * n for n in chosen], fill)


def resized_axis(b: Context, x: Value, axis: int, length: Dim, fill: float = 0) -> Value:
    """`x` cut or filled up to this length, which is not negative."""
    if dims.at_most(length, x.shape[axis]):
        return b.slice(x, axis, 0, length)
    return pad_axis(b, x, axis, 0, length - x.shape[axis], fill)


def repeat(b: Context, x: Value, axis: int, times: Dim) -> Value:
    """`numpy.repeat`."""
    if times == 1:
        return x
    axis = b.axis(axis, x.rank)
    spread = b.expand(b.unsqueeze(x, axis + 1), (*x.shape[: axis + 1], times, *x.shape[axis + 1 :]))
    return merge_axes(b, spread, axis)


def swap_last(b: Context, x: Value) -> Value:
    return b.move_axis(x, -1, -2)
