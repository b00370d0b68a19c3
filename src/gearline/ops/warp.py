"""Linear interpolation in planes, as one operator. With few channels, tables of taps would cost more than the image."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Index, Source
from gearline.codegen.values import Val
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I64, Array
from gearline.ops.base import Backward, Differentiable, Indexed
from gearline.ops.build import GraphBuilder
from gearline.ops.differentiate import gradients, independent
from gearline.ops.interpolation import interpolate


@dataclass(frozen=True)
class Warp(Indexed, Differentiable):
    """`interpolate` of `[batch, channels, *image]`, at `[batch, *points]` with a tensor for each axis."""

    zeros: bool  # outside the image. Otherwise its border goes on.

    @property
    def cost(self) -> int:
        return 200

    def infer(self, x: Value, *positions: Value) -> Sequence[Type]:
        return [Type(x.dtype, (*x.shape[:2], *positions[0].shape[1:]))]

    def rereads(self, position: int, result: Type, *inputs: Value) -> bool:
        return True

    def evaluate(self, x: Array, *positions: Array) -> Sequence[Array]:
        axes, which = [], np.arange(len(x)).reshape(-1, *[1] * (positions[0].ndim - 1))
        for given, length in zip(positions, x.shape[2:], strict=True):
            position, taps = given.clip(-3, length + 2), []
            for pixel in np.floor(position), np.floor(position) + 1:
                read = pixel if self.zeros else pixel.clip(0, length - 1)
                place = np.where((read > -1) & (read < length), read, length).astype(int)
                taps.append((place, 1 - abs(pixel - position)))
            axes.append(taps)
        images = np.moveaxis(np.pad(x, [(0, 0), (0, 0), *[(0, 1)] * len(axes)]), 1, -1)
        corners = (zip(*corner, strict=True) for corner in itertools.product(*axes))
        with np.errstate(invalid="ignore"):
            terms = [images[which, *pixels] * np.prod(weights, 0)[..., None] for pixels, weights in corners]
            return [np.moveaxis(functools.reduce(np.add, terms), -1, 1)]

    def element(self, k: Builder, result: Type, index: Index, x: Source, *positions: Source) -> Val:
        axes = []
        for source, length in zip(positions, x.shape[2:], strict=True):
            given, end, taps = source.load((index[0], *index[2:])), k.integer(length).to(x.dtype), []
            position = k.select(given < -3, -3, k.select(given > end + 2, end + 2, given))
            for pixel in (first := k.intrinsic("floor", position)), first + 1:
                read = pixel if self.zeros else k.smaller(k.larger(pixel, 0), end - 1)
                inside = (read > -1) & (read < end)
                place = k.index(k.select(inside, read, 0).to(I64), 0, below=length)
                taps.append((place, inside, 1 - k.intrinsic("fabs", pixel - position)))
            axes.append(taps)

        def term(corner: Sequence[tuple[Dim, Val, Val]]) -> Val:
            pixels, tests, weights = zip(*corner, strict=True)
            tap = k.select(k.all_of(*tests), x.load((*index[:2], *pixels)), 0)
            weight: Val = functools.reduce(Val.__mul__, weights)
            return tap * weight

        def total() -> Val:
            return functools.reduce(Val.__add__, map(term, itertools.product(*axes)))

        return k.choose(k.less(0, dims.product(x.shape)), total, lambda: k.constant(0, x.dtype))

    def gradient(self, b: GraphBuilder, at: Backward, position: int) -> Value:
        x, *positions = inputs = [independent(b, x) if i == position else x for i, x in enumerate(at.inputs)]
        images, which = b.move_axis(x, 1, -1), b.iota(x.shape[0], 0, positions[0].rank)
        y = interpolate(b, images, which, positions, "linear", "zeros" if self.zeros else "border")
        return gradients(b, [(y, b.move_axis(at.dy, 1, -1))], [inputs[position]])[0]
