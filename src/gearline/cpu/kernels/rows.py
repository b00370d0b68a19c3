"""Softmax, normalisation, their gradients and quantisation. Each reads a row once, and keeps it in scratch memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from gearline.codegen import maths
from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Source
from gearline.codegen.values import Pointer, Val
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, I16, I32, DType, lowest, working
from gearline.ops.indices import checked_index
from gearline.ops.quantise import SMALLEST_SCALE

Combine = Callable[[Val, Val], Val]
Term = Callable[[Dim], Val]  # the element at a varying index

_CHAINS = 4  # sums that run side by side, so that none waits for its last addition
_LONG_ROW = 64


def fold_lanes(
    k: Builder, length: Dim, dtype: DType, neutral: float, combine: Combine, term: Term, chains: int = _CHAINS,
    abreast: int = 1,
) -> Val:  # fmt: skip
    """Combines `term(i)` for all `i` in `range(length)`, each lane for itself.

    `abreast` terms are computed side by side, which changes no bit.
    """
    start = k.spread(k.constant(neutral, dtype))
    totals = [k.variable(start) for _ in range(chains)]
    for group in k.vector_groups(0, length, abreast):
        terms, held = [k.or_else(k.spread(term(i)), neutral) for i in k.interleaved(group)], [t.get() for t in totals]
        for value in terms:  # the chains take turns by swapping registers, so `term` need not be unrolled
            held = [*held[1:], combine(held[0], value)]
        for total, value in zip(totals, held, strict=True):
            total.set(value)
    results = [total.get() for total in totals]
    while half := len(results) // 2:  # opposite chains, so that neutral terms at the end change no bit
        results = [*map(combine, results[:half], results[half:])]
    return results[0]


def fold_row(k: Builder, length: Dim, dtype: DType, neutral: float, combine: Combine, term: Term) -> Val:
    """Combines `term(i)` for all `i` in `range(length)` into a scalar."""
    return k.across(fold_lanes(k, length, dtype, neutral, combine, term), combine)


def _sum(k: Builder, length: Dim, dtype: DType, term: Term) -> Val:
    return fold_row(k, length, dtype, 0, Val.__add__, term)


def _rows(k: Builder, x: Source, cost: int) -> Iterator[tuple[Shape, Pointer, Term]]:
    """Each row's index, its place in scratch memory, and a function that reads an element and puts it there."""
    length = x.shape[-1]
    row = k.scratch(working(x.dtype), dims.round_up(length, k.target.lanes))
    for index in k.grid(x.shape[:-1], cost * length // k.target.lanes + 40):

        def fetch(i: Dim, index: Shape = index) -> Val:
            value = x.load((*index, i))
            with k.unmasked():
                row[i] = value
            return value

        yield index, row, fetch


def _abreast(length: Dim) -> int:
    return 4 if dims.typical(length) >= _LONG_ROW else 1


def exponentials(k: Builder, row: Pointer, length: Dim, peak: Val, lift: int = 0) -> Val:
    """Replaces each element `e` of a padded row by `exp(e - peak) * 2**lift`, and gives their sum in each lane."""

    def term(i: Dim) -> Val:
        with k.unmasked():
            row[i] = value = maths.exp_nonpositive(row[i] - peak, lift)
        return value

    return fold_lanes(k, length, row.dtype, 0, Val.__add__, term, chains=1, abreast=_abreast(length))


def beyond_peak(k: Builder, row: Pointer, length: Dim, peak: Val) -> Val:
    """`sum(exp(row - peak)) - 1`. The peak's own 1 is kept out of the sum, in which it would drown small terms."""

    ties = k.variable(k.constant(0, row.dtype, k.target.lanes))
    total = k.variable(ties.get())
    for group in k.vector_groups(0, length, _abreast(length)):
        gaps = [row[i] - peak for i in group]
        powers = [k.select(gap.eq(0), 0, maths.exp_nonpositive(gap, maths.LIFT)) for gap in k.interleaved(gaps)]
        for gap, power in zip(gaps, powers, strict=True):
            total += k.or_else(power, 0)
            ties += k.or_else(k.select(gap.eq(0), k.constant(1, row.dtype), 0), 0)
    lesser, peaks = (k.across(each.get(), Val.__add__) for each in (total, ties))
    return lesser * 2.0**-maths.LIFT + (peaks - 1)


def softmax(k: Builder, x: Source, y: Sink, *, log: bool) -> None:
    length = x.shape[-1]
    for index, row, fetch in _rows(k, x, 24):
        peak = fold_row(k, length, row.dtype, -math.inf, k.larger, fetch)  # a NaN shows in the sum
        if log:
            shift = maths.log1p(beyond_peak(k, row, length, peak))
        else:
            scale = 1 / k.across(exponentials(k, row, length, peak, maths.LIFT), Val.__add__)
        for i in k.vectors(length):
            y.store((*index, i), row[i] - peak - shift if log else row[i] * scale)


def cross_entropy(k: Builder, x: Source, labels: Source, y: Sink) -> None:
    length = x.shape[-1]
    for index, row, fetch in _rows(k, x, 24):
        label = checked_index(k, labels.load((*index, 0)), len(index), length)
        peak = fold_row(k, length, row.dtype, -math.inf, k.larger, fetch)
        y.store((*index, 0), peak - row[label] + maths.log1p(beyond_peak(k, row, length, peak)))


def normalise(k: Builder, x: Source, y: Sink, epsilon: float, *, centred: bool) -> None:
    """Layer or RMS normalisation. The variance is taken around the mean, so a large mean costs no accuracy."""
    length = x.shape[-1]
    for index, row, fetch in _rows(k, x, 12):
        count = k.integer(length).to(row.dtype)

        def deviation(i: Dim) -> Val:
            return row[i] - mean if centred else row[i]

        if centred:
            mean = _sum(k, length, row.dtype, fetch) / count
        source = deviation if centred else fetch
        squares = _sum(k, length, row.dtype, lambda i: (d := source(i)) * d)
        scale = 1 / k.intrinsic("sqrt", squares / count + epsilon)
        for i in k.vectors(length):
            y.store((*index, i), deviation(i) * scale)


def quantise(k: Builder, x: Source, codes: Sink, scales: Sink, zeros: Sink) -> None:
    """See `ops.quantise.QuantiseRows`."""
    length = x.shape[-1]
    for index, row, fetch in _rows(k, x, 12):
        high = fold_row(k, length, F32, 0, maths.maximum, fetch)
        low = fold_row(k, length, F32, 0, k.smaller, row.__getitem__)
        scale = (high - low) / 255
        inverse = k.select(scale > SMALLEST_SCALE, 1 / scale, 0)
        first = k.intrinsic("rint", low * inverse)
        zero = k.constant(0, F32) if codes.dtype == I16 else lowest(codes.dtype) - first
        scales.store((*index, 0), scale)
        zeros.store((*index, 0), zero.to(I32).to(codes.dtype))
        shift = zero + maths.ROUNDER
        for i in k.vectors(length):
            rounded = k.smaller(k.larger(k.fma(row[i], inverse, shift), shift + first), shift + first + 255)
            codes.store((*index, i), rounded.view(I32).to(codes.dtype))


def _row_pairs(k: Builder, x: Source, dy: Source, cost: int) -> Iterator[tuple[Shape, Pointer, Pointer]]:
    """Loops over the rows of two sources. Gives each row's index, and copies of it from both."""
    length = x.shape[-1]
    left, right = (k.scratch(working(x.dtype), dims.round_up(length, k.target.lanes)) for _ in range(2))
    for index in k.grid(x.shape[:-1], cost * length // k.target.lanes + 40):
        for i in k.vectors(length):
            values = x.load((*index, i)), dy.load((*index, i))
            with k.unmasked():
                left[i], right[i] = values
        yield index, left, right


def softmax_gradient(k: Builder, y: Source, dy: Source, dx: Sink, *, log: bool) -> None:
    length = y.shape[-1]
    for index, p, g in _row_pairs(k, y, dy, 28 if log else 10):
        total = _sum(k, length, p.dtype, lambda i: g[i] if log else g[i] * p[i])
        for i in k.vectors(length):
            dx.store((*index, i), g[i] - maths.exp(p[i]) * total if log else p[i] * (g[i] - total))


def norm_gradient(k: Builder, x: Source, dy: Source, dx: Sink, epsilon: float, *, centred: bool) -> None:
    """See `ops.reduce.NormGradient`. Taking the statistics again in the cache costs less than storing them."""
    length = x.shape[-1]
    for index, row, g in _row_pairs(k, x, dy, 20):

        def mean(term: Term) -> Val:
            return _sum(k, length, row.dtype, term) / k.integer(length).to(row.dtype)

        middle, drift = (mean(each.__getitem__) if centred else k.constant(0, row.dtype) for each in (row, g))
        inverse = 1 / (mean(lambda i: (d := row[i] - middle) * d) + epsilon)
        slope, scale = mean(lambda i: (row[i] - middle) * g[i]) * inverse, k.intrinsic("sqrt", inverse)
        for i in k.vectors(length):
            dx.store((*index, i), (g[i] - drift - (row[i] - middle) * slope) * scale)
