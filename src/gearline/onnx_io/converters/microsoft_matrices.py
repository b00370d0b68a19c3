"""The operators of com.microsoft that work on matrices: distances, inverses, and paths through costs."""

from __future__ import annotations

import math
from typing import Literal

from gearline.graph import dims
from gearline.graph.core import Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F64, I8, I32, I64
from gearline.onnx_io.converters.operands import (
    check_min_rank,
    check_rank,
    pad_axis,
    part,
    shaped,
    swap_last,
    wide_floats,
)
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.converters.selection import first_extreme
from gearline.onnx_io.registry import Context, converts
from gearline.onnx_io.subgraphs import Round, loop
from gearline.ops.movement import reversed_along


@converts("CDist", domain=MICROSOFT)
def distances(b: Context, x: Value, y: Value, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean") -> Value:
    """Sums the squared differences. `|x|^2 - 2 x y + |y|^2` would lose the distance between close points."""
    check_rank("A", x, 2)
    check_rank("B", y, 2)
    others = b.cast(shaped(b, "B", y, (y.shape[0], x.shape[1])), wide_floats(b, x).dtype)
    differences = b.sub(b.unsqueeze(wide_floats(b, x), 2), swap_last(b, others))
    squares = b.reduce("add", b.mul(differences, differences), [1], keep=False)
    return b.cast(b.map("sqrt", squares) if metric == "euclidean" else squares, x.dtype)


@converts("Inverse", domain=MICROSOFT)
def inverse(b: Context, x: Value) -> Value:
    """Gauss-Jordan elimination with partial pivoting, of all matrices at once, in float64."""
    check_min_rank("the input", x, 2)
    count, size = dims.product(x.shape[:-2]), b.same(x.shape[-2], x.shape[-1], "the rows and the columns")
    shape = (*x.shape[:-2], size, size)
    matrices = b.reshape(b.cast(wide_floats(b, b.fit(x, shape)), F64), (count, size, size))
    identity = b.expand(b.cast(b.equal(b.iota(size, 0, 2), b.iota(size)), F64), matrices.shape)

    def eliminate(b: Context, step: Dim, carried: list[Value]) -> Round:
        (a,), row = carried, b.iota(size, 1, 3)
        magnitude = b.where(b.less(row, step), -1, b.map("abs", b.slice(a, 2, step, 1)))
        chosen = first_extreme(b, magnitude, 1, largest=True)
        pivot_row = b.pick(a, b.iota(count, 0, 2), part(b, chosen, 2, 0))
        unit_row = b.div(pivot_row, b.slice(pivot_row, 2, step, 1))
        a = b.where(b.equal(row, chosen), b.slice(a, 1, step, 1), a)
        return Round([b.where(b.equal(row, step), unit_row, b.sub(a, b.mul(b.slice(a, 2, step, 1), unit_row)))])

    (solved,), _ = loop(b, size, [b.concat([matrices, identity], 2)], eliminate)
    return b.cast(b.reshape(b.slice(solved, 2, size, size), shape), x.dtype)


_DIAGONAL, _UP, _LEFT = range(3)


def _best_moves(b: Context, costs: Value) -> Value:
    """For each cell (i, j) the move back along its cheapest path, at [i + j, i].

    A cell depends on the two antidiagonals before its own, so each round computes a whole one. Ties go left.
    """
    rows, columns = costs.shape

    def advance(b: Context, index: Dim, carried: list[Value]) -> Round:
        older, last = carried  # their element i + 1 is the total of row i
        diagonal, up, left = b.slice(older, 0, 0, rows), b.slice(last, 0, 0, rows), b.slice(last, 0, 1, rows)
        go_diagonal = b.map("and", b.less(diagonal, up), b.less(diagonal, left))
        go_up = b.map("and", b.less(up, diagonal), b.less(up, left))
        column = b.sub(index, b.iota(rows))
        within = b.clip(column, 0, columns - 1)
        total = b.add(b.where(go_diagonal, diagonal, b.where(go_up, up, left)), b.pick(costs, b.iota(rows), within))
        total = pad_axis(b, b.where(b.equal(column, within), total, math.inf), 0, 1, 0, math.inf)
        return Round([last, total], [b.cast(b.where(go_diagonal, _DIAGONAL, b.where(go_up, _UP, _LEFT)), I8)])

    nowhere = b.full([rows + 1], math.inf, costs.dtype)
    return loop(b, rows + columns - 1, [b.where(b.equal(b.iota(rows + 1), 0), 0, nowhere), nowhere], advance)[1][0]


@converts("DynamicTimeWarping", domain=MICROSOFT)
def dynamic_time_warping(b: Context, x: Value) -> Value:
    """The rows and the columns of the cheapest path from the first cell to the last."""
    check_rank("the input", x, 2, 3)
    costs = wide_floats(b, b.squeeze(x, 0) if x.rank == 3 else x)
    rows, columns = costs.shape
    b.require(dims.minimum(rows, columns) - 1, "the matrix of costs must not be empty")
    moves = _best_moves(b, costs)

    def retrace(b: Context, _: Dim, carried: list[Value]) -> Round:
        (cell,) = carried
        row = part(b, cell, 0, 0)
        move = b.cast(b.pick(moves, b.add(row, part(b, cell, 0, 1)), row), I64)
        earlier = b.sub(cell, b.where(b.equal(move, b.constant([_LEFT, _UP], I64)), 0, 1))
        (least,) = b.dims(b.reduce("min", earlier, [0]))
        return Round([earlier], [cell], least)

    _, (path,) = loop(b, rows + columns - 1, [b.sizes([rows - 1, columns - 1])], retrace)
    return b.cast(swap_last(b, reversed_along(b, path, 0)), I32)
