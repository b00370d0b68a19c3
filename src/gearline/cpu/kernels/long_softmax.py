"""A softmax of long rows in two tasks, so that threads share each row. The first treats each *piece* of a row alone."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gearline.codegen import maths
from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Source, Stored
from gearline.codegen.values import Val
from gearline.cpu.kernels.rows import beyond_peak, exponentials, fold_row
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape

PEAK, TOTAL = 0, 1  # a piece's statistics. For a logarithm, the total lacks the peak's own 1


def _pieces(k: Builder, shape: Shape, piece: int, cost: int) -> Iterator[tuple[Shape, Dim, Dim, Dim]]:
    """A parallel loop that gives a row, and the number, start and length of one of its pieces."""
    *rows, length = shape
    for *row, number in k.grid((*rows, dims.ceildiv(length, piece)), cost * piece // k.target.lanes):
        yield tuple(row), number, number * piece, dims.minimum(length - number * piece, piece)


def softmax_pieces(k: Builder, x: Source, terms: Stored, statistics: Stored, piece: int, *, log: bool) -> None:
    """The terms are the exponentials relative to their piece's peak, or for a logarithm the elements themselves."""
    lowest = float(np.finfo(terms.dtype).min)  # a finite peak, so that a piece of -inf makes no NaN
    for row, number, start, length in _pieces(k, x.shape, piece, 24):
        own = terms.at((*row, start))

        def fetch(i: Dim) -> Val:
            own[i] = value = x.load((*row, start + i))
            return value

        peak = fold_row(k, length, terms.dtype, lowest, k.larger, fetch)
        if log:
            total = beyond_peak(k, own, length, peak)
        else:
            total = k.across(exponentials(k, own, length, peak, maths.LIFT), Val.__add__)
        statistics.store((*row, PEAK, number), peak)
        statistics.store((*row, TOTAL, number), total)


def join_softmax(k: Builder, terms: Stored, statistics: Stored, y: Sink, piece: int, *, log: bool) -> None:
    count, dtype = statistics.shape[-1], terms.dtype
    for row, number, start, length in _pieces(k, y.shape, piece, 8):
        peaks, totals = (statistics.at((*row, field, 0)) for field in (PEAK, TOTAL))
        top = fold_row(k, count, dtype, -np.inf, k.larger, peaks.__getitem__)

        def factor(n: Dim) -> Val:
            return maths.exp_nonpositive(peaks[n] - top, maths.LIFT)

        def share(n: Dim) -> Val:
            if log:
                return k.select(peaks[n].eq(top), totals[n], factor(n) * (totals[n] + 1) * 2.0**-maths.LIFT)
            return factor(n) * totals[n]

        total = fold_row(k, count, dtype, 0, Val.__add__, share)
        if log:
            ties = fold_row(k, count, dtype, 0, Val.__add__, lambda n: peaks[n].eq(top).to(dtype))
            shift = maths.log1p(total + (ties - 1))
        else:
            own, scale = factor(number), 1 / total  # their product might underflow
        for i in k.vectors(length):
            term = terms.load((*row, start + i))
            y.store((*row, start + i), term - top - shift if log else term * own * scale)
