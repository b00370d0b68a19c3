"""Indices that come from data. Each is checked, and a negative one counts from the end."""

from __future__ import annotations

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.values import Val
from gearline.errors import InvalidInput
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I64, U64, Array, is_integer


def require_integers(*indices: Value) -> None:
    for x in indices:
        if not is_integer(x.dtype):
            raise ShapeError(f"indices must be integers, but are {x.dtype.name}")


def checked_index(k: Builder, value: Val, axis: int, length: Dim) -> Dim:
    """Checks an index in a kernel, and gives the position along the axis, which is safe in all active lanes."""
    given, limit = value.to(I64), k.integer(length)
    position = k.select(given < 0, given + limit, given)
    inside = position.to(U64) < limit.to(U64)
    k.check(inside, given, "index ", None, f" is out of range for axis {axis}, which has length ", length)
    return k.index(position, 0, below=length)


def checked_indices(indices: Array, axis: int, length: int) -> Array:
    """`checked_index` for arrays."""
    given = indices.astype(I64)
    if (wrong := given[(given < -length) | (given >= length)]).size:
        raise InvalidInput(
            f"index {wrong[0]} is out of range for axis {axis}, which has length {length}", values=[wrong[0], length]
        )
    return np.where(given < 0, given + length, given)
