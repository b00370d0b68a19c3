"""The gradients of softmax and normalisation. Each reads its sources once, and keeps their rows in scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gearline.codegen import maths
from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Source
from gearline.codegen.values import Pointer, Val
from gearline.cpu.kernels.rows import fold_row
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import DType, working


def _rows(k: Builder, x: Source, dy: Source, cost: int) -> Iterator[tuple[Shape, Pointer, Pointer]]:
    """Each row's index, and copies of it from both sources."""
    length = x.shape[-1]
    left, right = (k.scratch(working(x.dtype), dims.round_up(length, k.target.lanes)) for _ in range(2))
    for index in k.grid(x.shape[:-1], cost * length // k.target.lanes + 40):
        for i in k.vectors(length):
            values = x.load((*index, i)), dy.load((*index, i))
            with k.unmasked():
                left[i], right[i] = values
        yield index, left, right


def _sum(k: Builder, length: Dim, dtype: DType, term: Callable[[Dim], Val]) -> Val:
    return fold_row(k, length, dtype, 0, Val.__add__, term)


def softmax_gradient(k: Builder, y: Source, dy: Source, dx: Sink, *, log: bool) -> None:
    length = y.shape[-1]
    for index, p, g in _rows(k, y, dy, 28 if log else 10):
        total = _sum(k, length, p.dtype, lambda i: g[i] if log else g[i] * p[i])
        for i in k.vectors(length):
            dx.store((*index, i), g[i] - maths.exp(p[i]) * total if log else p[i] * (g[i] - total))


def norm_gradient(k: Builder, x: Source, dy: Source, dx: Sink, epsilon: float, *, centred: bool) -> None:
    """The statistics are taken again, which costs less in the cache than keeping them would in memory."""
    length = x.shape[-1]
    for index, row, g in _rows(k, x, dy, 20):

        def mean(term: Callable[[Dim], Val]) -> Val:
            return _sum(k, length, row.dtype, term) / k.integer(length).to(row.dtype)

        middle, drift = (mean(each.__getitem__) if centred else k.constant(0, row.dtype) for each in (row, g))
        inverse = 1 / (mean(lambda i: (d := row[i] - middle) * d) + epsilon)
        slope, scale = mean(lambda i: (row[i] - middle) * g[i]) * inverse, k.intrinsic("sqrt", inverse)
        for i in k.vectors(length):
            dx.store((*index, i), (g[i] - drift - (row[i] - middle) * slope) * scale)
