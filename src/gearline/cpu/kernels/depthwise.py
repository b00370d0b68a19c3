"""Depthwise convolution, channels last.

The lanes hold channels. A few neighbours in a row of the result are summed side by side, so each pixel is loaded once
for each row of the kernel.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gearline.codegen.builder import CACHE_LINE, Builder
from gearline.codegen.tensors import Sink, Stored
from gearline.codegen.values import Val
from gearline.cpu.kernels.loops import nest
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import F32, I64, U64
from gearline.ops.elementwise import FUNCTIONS
from gearline.ops.movement import numbers
from gearline.ops.pools import Pool
from gearline.ops.products import Conv

_STRIP = 16  # runs of a row in one piece of work
_HELD_TAPS = 7  # weights in registers at once

Pixels = Callable[[int], Val]  # of one row of the image, by their distance from the first window's start
Step = Callable[[Val, Val], Val]  # takes a pixel into a total


@dataclass(frozen=True)
class Window:
    """What a depthwise convolution or a pool computes, and how it slides over the image."""

    conv: Conv
    kernel: tuple[int, ...]
    fill: float  # the padding, and the total of no terms
    step: Callable[[Shape, Dim], Step]  # for a tap and a channel

    @classmethod
    def weighted(cls, k: Builder, weights: Stored, conv: Conv) -> Window:
        """For weights `[*kernel, 1, channels]`."""

        def step(tap: Shape, channel: Dim) -> Step:
            weight = weights.load((*tap, 0, channel))
            return lambda total, pixel: k.fma(pixel, weight, total)

        return cls(conv, numbers(weights.shape[:-2]), 0, step)

    @classmethod
    def pooling(cls, pool: Pool) -> Window:
        return cls(pool.conv, pool.kernel, pool.fill, lambda tap, channel: FUNCTIONS[pool.function].kernel)

    def span(self, axis: int, results: Dim) -> Dim:
        """How many pixels along an axis it reads for this many results."""
        return self.conv.span(axis, self.kernel[axis], results)

    def sums(self, k: Builder, run: int, channel: Dim, rows: Iterator[tuple[Shape, Pixels]]) -> Callable[[Dim], Val]:
        """Sums `run` neighbours over some rows of the kernel. It gives a function that reads one by its number."""
        size, lanes = self.kernel[-1], k.target.lanes
        totals = [k.variable(k.constant(self.fill, F32, lanes)) for _ in range(run)]
        for row, pixels in rows:
            sums = [total.get() for total in totals]
            for first in range(0, size, _HELD_TAPS):
                taps = range(first, min(first + _HELD_TAPS, size))
                steps = {tap: self.step((*row, tap), channel) for tap in taps}
                readers = defaultdict(list)
                for j, tap in itertools.product(range(run), taps):
                    readers[j * self.conv.strides[-1] + tap * self.conv.dilations[-1]].append((j, tap))
                for distance in sorted(readers):
                    pixel = pixels(distance)
                    for j, tap in readers[distance]:
                        sums[j] = steps[tap](sums[j], pixel)
            for total, value in zip(totals, sums, strict=True):
                total.set(value)
        results = k.local(F32, run * lanes)
        with k.unmasked():
            for j, total in enumerate(totals):
                results[j * lanes + k.lane] = total.get()

        def result(j: Dim) -> Val:
            with k.unmasked():
                return results[j * lanes + k.lane]

        return result


def run_length(width: Dim) -> int:
    """How many results to sum side by side: enough to keep the processor busy, with few beyond the row's end."""
    if not isinstance(width, int):
        return 8
    return max(width, 1) if width <= 8 else min(8, 7, 6, key=lambda run: (run + 1) * -(-width // run))


def depthwise(k: Builder, x: Stored, window: Window, y: Sink, *, skips_padding: bool) -> None:
    """Convolves `[batch, *image, channels]` through a table of addresses, in which padding is a pixel of zeros."""
    conv, kernel, (width, channels), out_width = window.conv, window.kernel[:-1], x.shape[-2:], y.shape[-2]
    run, lanes, last = run_length(out_width), k.target.lanes, len(kernel)
    runs = dims.ceildiv(out_width, run)
    strips, rows = dims.ceildiv(runs, _STRIP), dims.static(dims.product(kernel))
    room, reach = window.span(last, _STRIP * run), window.span(last, 1)
    table, kept, zeros = k.scratch(I64, rows * room), k.scratch(I64, rows), k.scratch(F32, channels)
    for c in k.vectors(channels):
        zeros[c] = 0
    cost = dims.minimum(runs, _STRIP) * run * dims.ceildiv(channels, lanes) * (rows * window.kernel[last] + 4)
    for n, *place, strip in k.grid((*y.shape[:-2], strips), cost):
        first, stop = k.part(runs, strips, strip)
        count = k.variable(k.constant(0, I64))
        for tap in nest(k, kernel):
            axes = zip(place, tap, conv.strides, conv.dilations, conv.before, strict=False)
            source = [i * stride + t * dilation - before for i, t, stride, dilation, before in axes]
            present = k.all_of(*map(k.within, source, x.shape[1:]))
            for _ in k.where(present) if skips_padding else [None]:
                slot, start = k.index(count.get(), 0), k.address(x.at((n, *source, 0, 0)))
                kept[slot] = k.integer(dims.dot(tap, dims.dense_strides(kernel)))
                for i in k.loop(window.span(last, (stop - first) * run)):
                    column = first * run * conv.strides[-1] + i - conv.before[-1]
                    address = start + k.integer(column * x.strides[-2] * F32.itemsize)
                    inside = k.integer(column).view(U64) < k.select(present, k.integer(width), 0).view(U64)
                    table[slot * room + i] = k.select(inside, address, k.address(zeros))
                count += 1
        slots = k.index(count.get(), 0)
        for number in k.loop(first, stop):
            for c in k.vectors(channels):

                def present_rows() -> Iterator[tuple[Shape, Pixels]]:
                    for slot in k.loop(slots):
                        addresses = table + (slot * room + (number - first) * run * conv.strides[-1])
                        # The processor does not foresee reads that go across pixels, so the next run is fetched.
                        step = run * conv.strides[-1]
                        ahead = k.pointer(addresses[step - conv.strides[-1]], F32) + (c - k.lane) * step
                        for line in range(0, min(step, 2 * run) * lanes, CACHE_LINE // F32.itemsize):
                            k.prefetch(ahead + (line + reach * x.strides[-2]))
                        row = dims.unravel(k.index(kept[slot], 0, below=rows), kernel) if kernel else ()
                        yield row, lambda i: k.pointer(addresses[i], F32)[c]

                result = window.sums(k, run, c, present_rows())
                for j in k.loop(run if out_width % run == 0 else dims.minimum(out_width - number * run, run)):
                    y.store((n, *place, number * run + j, c), result(j))
