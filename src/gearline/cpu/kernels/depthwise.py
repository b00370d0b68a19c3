"""Depthwise convolution, channels last. The lanes hold channels, and the weights stay in registers along a row."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Sink, Stored
from gearline.codegen.values import Val
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32
from gearline.ops.movement import numbers
from gearline.ops.products import Conv

_STRIP = 64  # pixels of a row in one piece of work


@dataclass(frozen=True)
class Window:
    """A depthwise convolution's weights, `[*kernel, 1, channels]`, and how it slides them over the image."""

    weights: Stored
    conv: Conv

    def span(self, axis: int, results: Dim) -> Dim:
        """How many pixels along an axis it reads for this many results."""
        return self.conv.span(axis, self.weights.shape[axis], results)

    def load(self, channel: Dim) -> list[list[Val]]:
        """Loads the weights of a vector of channels, as a list for each row of the kernel."""
        *outer, size = numbers(self.weights.shape[:-2])
        return [[self.weights.load((*row, t, 0, channel)) for t in range(size)] for row in np.ndindex(*outer)]


def window_sum(k: Builder, weights: Sequence[Sequence[Val]], pixel: Callable[[int, int], Val]) -> Val:
    """The sum of `pixel(row, column) * weights[row][column]`. Each row is a chain of its own, to hide latency."""
    totals = [k.spread(k.constant(0, F32))] * len(weights)
    for row, row_weights in enumerate(weights):
        for column, weight in enumerate(row_weights):
            totals[row] = k.fma(pixel(row, column), weight, totals[row])
    return functools.reduce(Val.__add__, totals)


def depthwise(k: Builder, x: Stored, window: Window, y: Sink) -> None:
    """Convolves `[batch, *image, channels]`. Taps outside the image read a vector of zeros."""
    *outer_kernel, size = numbers(window.weights.shape[:-2])
    strides, dilations, before = window.conv.strides, window.conv.dilations, window.conv.before
    (width, channels), out_width = x.shape[-2:], y.shape[-2]
    stride, dilation, left = strides[-1], dilations[-1], before[-1]
    outer_taps = list(np.ndindex(*outer_kernel))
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
            weights = window.load(c)

            def output(column: Dim, *, at_edge: bool) -> None:
                def pixel(row: int, tap: int) -> Val:
                    i = column * stride + tap * dilation - left
                    at = x.at((n, *sources[row], i, c - k.lane))
                    if at_edge:
                        there = k.all_of(present[row], k.within(i, width))
                        at = k.pointer(k.select(there, k.address(at), k.address(zeros)), F32)
                    return at[k.lane]

                y.store((n, *place, column, c), window_sum(k, weights, pixel))

            inner = k.index(k.select(k.all_of(*present), k.integer(high - low), 0), 0)
            for column in k.loop(low, low + inner):
                output(column, at_edge=False)
            for edge in k.loop(start, stop - inner):
                output(dims.select(edge - low, edge + inner, edge), at_edge=True)
