"""Depthwise convolution, channels last. The lanes hold channels, and a row's weights stay in registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Stored
from gearline.codegen.values import Pointer, Val
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32

_STRIP = 64  # pixels of a row in one piece of work


def depthwise(
    k: Builder, x: Stored, w: Stored, y: Sink, strides: Sequence[int], dilations: Sequence[int], before: Sequence[Dim]
) -> None:
    """`x` is `[batch, *image, channels]`, and `w` is `[*kernel, 1, channels]`."""
    *outer_kernel, size = map(dims.static, w.shape[:-2])
    (width, channels), out_width = x.shape[-2:], y.shape[-2]
    stride, dilation, left = strides[-1], dilations[-1], before[-1]
    outer_taps = list(itertools.product(*map(range, outer_kernel)))
    strips = dims.ceildiv(out_width, _STRIP)
    zeros = k.local(F32, k.target.lanes)
    zeros[k.lane] = 0
    cost = dims.minimum(out_width, _STRIP) * dims.ceildiv(channels, k.target.lanes) * (len(outer_taps) * size + 4)
    for n, *place, strip in k.grid((*y.shape[:-2], strips), cost):
        start, stop = k.part(out_width, strips, strip)
        # Between these two, whole windows lie inside the row.
        low = dims.minimum(dims.maximum(dims.ceildiv(left, stride), start), stop)
        high = dims.minimum(dims.maximum((width + left - (size - 1) * dilation - 1) // stride + 1, low), stop)
        sources = [
            [i * s + t * d - a for i, t, s, d, a in zip(place, tap, strides, dilations, before, strict=False)]
            for tap in outer_taps
        ]
        present = [k.all_of(*map(k.within, source, x.shape[1:])) for source in sources]
        for c in k.vectors(channels):
            weights = [[w.load((*tap, t, 0, c)) for t in range(size)] for tap in outer_taps]

            def output(column: Dim, *, at_edge: bool) -> None:
                totals = []
                for source, there, row_weights in zip(sources, present, weights, strict=True):
                    total = k.spread(k.constant(0, F32))
                    for t, weight in enumerate(row_weights):
                        i = column * stride + t * dilation - left
                        at = x.at((n, *source, i, c - k.lane))
                        total = k.fma(
                            (_or_zeros(k, k.all_of(there, k.within(i, width)), at, zeros) if at_edge else at)[k.lane],
                            weight,
                            total,
                        )
                    totals.append(total)
                y.store((n, *place, column, c), functools.reduce(Val.__add__, totals))

            inner = k.index(k.select(k.all_of(*present), k.integer(high - low), 0), 0)
            for column in k.loop(low, low + inner):
                output(column, at_edge=False)
            for edge in k.loop(start, stop - inner):
                output(dims.select(edge - low, edge + inner, edge), at_edge=True)


def _or_zeros(k: Builder, there: Val, at: Pointer, zeros: Pointer) -> Pointer:
    return k.pointer(k.select(there, k.address(at), k.address(zeros)), F32)
