"""The general loops: over all elements of a shape, and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gearline.codegen.builder import CHUNK_COST, Builder
from gearline.codegen.tensors import Shaped, Sink, Source
from gearline.codegen.values import Val
from gearline.cpu.kernels.rows import Combine, fold_lanes
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, F64, working
from gearline.ops.movement import numbers

_BLOCK = 256  # vectors of a long row that one chunk takes at least, unless each is much work
_SHORT = 3  # an axis no longer than this is not worth a vector
_FEW_TERMS = 9
_WORTH_UNROLLING = 1 << 14  # elements
_LONG_SUM = 4096  # float32 sums that may be longer are kept in float64


def nest(k: Builder, shape: Sequence[Dim]) -> Iterator[Shape]:
    """Nested serial loops over all indices of a shape."""
    if not shape:
        yield ()
        return
    for i in k.loop(shape[0]):
        for rest in nest(k, shape[1:]):
            yield i, *rest


def _run_of_axes(shape: Shape, axes: Sequence[int], tensors: Sequence[Shaped]) -> slice:
    """The last of `axes` and as many before it as one loop can cover."""
    first = axes[-1]
    for axis in reversed(axes[:-1]):
        if any(length != 1 for length in shape[axis + 1 : first]) or not all(t.merges(axis, first) for t in tensors):
            break
        first = axis
    return slice(first, axes[-1] + 1)


@dataclass(frozen=True)
class Strip:
    """Some indices of a shape. `groups(n)` loops over them, up to `n` neighbouring vectors at a time.

    Each comes with its place among the strip's elements, which is below `strip_room`.
    """

    groups: Callable[[int], Iterator[list[tuple[Dim, Shape]]]]

    def __iter__(self) -> Iterator[tuple[Dim, Shape]]:
        return (item for group in self.groups(1) for item in group)


def strips(k: Builder, shape: Shape, tensors: Sequence[Shaped], cost: Dim, most: int | None = None) -> Iterator[Strip]:
    """A parallel loop over a shape in strips of up to `most` vectors, each of about `cost` instructions."""
    most = most or min(max(4 * CHUNK_COST // max(dims.typical(cost), 1), 2), _BLOCK)
    axes, lanes = [axis for axis, length in enumerate(shape) if length != 1], k.target.lanes
    while axes:
        run = _run_of_axes(shape, axes, tensors)
        length = dims.product(shape[run])
        if not dims.at_most(length, _SHORT):
            break
        axes = [axis for axis in axes if axis < run.start]
    else:
        for point in k.grid(shape, cost):
            yield Strip(lambda _: iter([[(0, point)]]))
        return
    outer, inner, vectors = shape[: run.start], shape[run.stop :], dims.ceildiv(length, lanes)
    each = dims.product(inner)
    most = max(most // max(int(dims.bounds(each)[1]), 1), 1)
    blocks = 1 if dims.at_most(vectors, most) else dims.ceildiv(vectors, most)
    for *index, block in k.grid((*outer, blocks), dims.minimum(vectors, most) * each * cost):
        start = block * most * lanes
        if blocks == 1:
            count = length
        elif vectors * lanes == length:
            count = dims.minimum(vectors - block * most, most) * lanes
        else:
            count = dims.minimum(length - start, most * lanes)

        def groups(size: int) -> Iterator[list[tuple[Dim, Shape]]]:
            for group in k.vector_groups(start, start + count, size):
                for rest in nest(k, inner):
                    first = dims.dot(rest, dims.dense_strides(inner)) * most * lanes - start
                    yield [(first + i, (*index, *dims.unravel(i, shape[run]), *rest)) for i in group]

        yield Strip(groups)


def strip_room(k: Builder, shape: Shape, most: int) -> int:
    """A bound on the places that `strips` gives."""
    short = math.prod(int(dims.bounds(length)[1]) for length in shape if dims.at_most(length, _SHORT))
    return max(most, short) * k.target.lanes


def elements(k: Builder, shape: Shape, tensors: Sequence[Shaped], cost: Dim = 4, abreast: int = 1) -> Iterator[Shape]:
    """A parallel, vectorised loop over all indices of a shape. `cost` is about the instructions for one vector."""
    for strip in strips(k, shape, tensors, cost):
        for group in strip.groups(abreast):
            yield from (index for _, index in k.interleaved(group))


def copy(k: Builder, x: Source, y: Sink, cost: int) -> None:
    large = dims.typical(dims.product(y.shape)) >= _WORTH_UNROLLING
    for index in elements(k, y.shape, [x, y], cost, k.abreast if large else 1):
        y.store(index, x.load(index))


def reduce(
    k: Builder, x: Source, y: Sink, axes: Sequence[int], neutral: float, combine: Combine, *, sums: bool
) -> None:
    """`y`, in which `axes` have length 1, combines the elements of `x` along them."""
    reduced = tuple(length if axis in axes else 1 for axis, length in enumerate(x.shape))
    count, dtype = dims.product(reduced), working(x.dtype)
    wide = F64 if sums and dtype == F32 and not dims.at_most(count, _LONG_SUM) else dtype
    long_axes = [axis for axis, length in enumerate(x.shape) if length != 1]
    large = dims.typical(dims.product(x.shape)) >= 8 * _WORTH_UNROLLING

    def element(kept: Shape, along: Shape) -> Val:
        return x.load([i + j for i, j in zip(kept, along, strict=True)]).to(wide)

    if long_axes and long_axes[-1] in axes:  # the lanes lie along a reduced axis, and are combined at the end
        run = _run_of_axes(x.shape, [axis for axis in long_axes if axis in axes], [x])
        for index in k.grid(y.shape, count // 2 + 16):
            total = k.variable(k.spread(k.constant(neutral, wide)))
            for outer in nest(k, reduced[: run.start]):
                total.set(combine(total.get(), fold_lanes(
                    k, dims.product(reduced[run]), wide, neutral, combine,
                    lambda i: element(index, (*outer, *dims.unravel(i, reduced[run.start :]))),
                    abreast=4 if large else 1,
                )))  # fmt: skip
            y.store(index, k.across(total.get(), combine).to(dtype))
    else:
        unrolled = dims.is_static(*reduced) and dims.at_most(count, _FEW_TERMS)  # so that their tests leave the loop
        abreast = 1 if not large else 2 if unrolled and dims.at_most(5, count) else 4 if wide == dtype else 2
        for strip in strips(k, y.shape, [x, y], 4 * count + 4):
            for group in strip.groups(abreast):  # their sums overlap, and share what does not vary along the lanes
                lanes = k.target.lanes if k.varies(group[0][0]) else 1
                totals = {index: k.variable(k.constant(neutral, wide, lanes)) for _, index in group}
                for along in np.ndindex(numbers(reduced)) if unrolled else nest(k, reduced):
                    for index, total in totals.items():
                        total.set(combine(total.get(), element(index, along)))
                for index, total in totals.items():
                    y.store(index, total.get().to(dtype))
