"""Image preprocessing as one operator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Source
from gearline.codegen.values import Val
from gearline.errors import InvalidInput
from gearline.graph import dims
from gearline.graph.core import Type, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, F32, I32, Array, DType
from gearline.images import TO_THE_EDGE
from gearline.ops.base import Access, Anchor
from gearline.ops.movement import numbers

DTYPES: dict[str, DType] = {
    "swap": BOOL, "alpha_first": BOOL, "crop": I32, "matrix": I32, "bias": I32,
    "mean": F32, "std": F32, "pad": I32, "pad_value": F32,
}  # fmt: skip


Values: TypeAlias = Mapping[str, Sequence[Val]]  # one image's settings, by the names of `Image`'s fields


def source_size(format_: str, shape: Sequence[Dim]) -> tuple[Dim, Dim]:
    return shape[1] // 3 * 2 if format_ == "NV12" else shape[1], shape[2]


@dataclass(frozen=True)
class Form:
    """What decides the code. Conversion of colour does too: it is done if there is a matrix among the values."""

    format: str
    filter: Literal["none", "bilinear", "antialias"]
    channels: int
    channels_last: bool
    scale: float


@dataclass(frozen=True)
class Preprocess(Anchor):
    """Makes float32 images of `size` from uint8 ones, by the rules of `gearline.Image`.

    The settings in `fixed` become part of the code. Those named in `given` are the inputs after the pixels, each with
    one row for all images or one for each.
    """

    takes_epilogue = False

    form: Form
    size: tuple[Dim, ...]
    fixed: tuple[tuple[str, tuple[float, ...]], ...]
    given: tuple[str, ...]

    def infer(self, x: Value, *settings: Value) -> Sequence[Type]:
        channels = self.form.channels
        return [
            Type(F32, (x.shape[0], *((*self.size, channels) if self.form.channels_last else (channels, *self.size))))
        ]

    def access(self, position: int) -> Access:
        return Access.OFTEN if position else Access.DENSE

    def flops(self, *inputs: Any) -> Dim:
        return 8 * dims.product((inputs[0].shape[0], *self.size, self.form.channels))

    def settings(self, k: Builder, given: Sequence[Source]) -> Callable[[Dim], Values]:
        """A function that gives an image's settings in a kernel, from the inputs after the pixels."""

        def values_of(image: Dim) -> Values:
            values = {name: [k.constant(number, DTYPES[name]) for number in fixed] for name, fixed in self.fixed}
            for name, rows in zip(self.given, given, strict=True):
                row = dims.minimum(image, rows.shape[0] - 1)
                values[name] = [rows.load((row, *index)) for index in np.ndindex(numbers(rows.shape[1:]))]
            return values

        return values_of

    def evaluate(self, x: Array, *settings: Array) -> Sequence[Array]:
        result = np.empty((len(x), *map(dims.static, self.size), self.form.channels), F32)
        for n, (pixels, padded) in enumerate(zip(x, result, strict=True)):
            values = {name: np.array(numbers, DTYPES[name]) for name, numbers in self.fixed}
            values |= {name: rows[n % len(rows)].ravel() for name, rows in zip(self.given, settings, strict=True)}
            levels, (top, bottom, left, right) = self._levels(pixels, values), values["pad"].tolist()
            padded[...] = values["pad_value"]
            inner = padded[top : max(len(padded) - bottom, 0), left : max(padded.shape[1] - right, 0)]
            if (
                values["pad"].min() < 0
                or not inner.size
                or (self.form.filter == "none" and inner.shape != levels.shape)
            ):
                raise InvalidInput(f"crop and pad do not give the model's size, {list(self.size)}")
            down, across = map(self._weights, levels.shape[:2], inner.shape)
            levels = across @ np.tensordot(down, levels, 1)
            levels = np.floor(levels + 0.5) if self.form.filter == "antialias" else levels
            inner[...] = (levels * self.form.scale - values["mean"]) / values["std"]
        return [result if self.form.channels_last else result.transpose(0, 3, 1, 2)]

    def _levels(self, pixels: Array, values: dict[str, Array]) -> Array:
        """The crop, swapped and converted."""
        format_, p = self.form.format, pixels.astype(I32)
        if format_ == "NV12":
            luma, chroma = np.split(p, [len(p) // 3 * 2])
            p = np.dstack([luma, chroma.reshape(len(chroma), -1, 2).repeat(2, 0).repeat(2, 1)])
        elif format_ == "GREY":
            p = np.dstack([p, *[np.full_like(p, 128) if "matrix" in values else p] * 2])
        elif format_ == "XRGB":
            p = p[..., 1:] if values["alpha_first"][0] else p[..., :3]
        yuv = format_ in ("NV12", "GREY")
        p = p[..., [0, 2, 1] if yuv else [2, 1, 0]] if values["swap"][0] else p
        for axis, whole in enumerate(p.shape[:2]):
            start, length = values["crop"][axis::2].tolist()
            stop = whole if length == TO_THE_EDGE else start + length
            if not 0 <= start < stop <= whole:
                raise InvalidInput(f"crop is {values['crop'].tolist()}, which is outside the image")
            p = p.take(range(start, stop), axis)
        if "matrix" in values:
            before, after = (values["bias"], 0) if yuv else (0, values["bias"])
            p = (((p - before) @ values["matrix"].reshape(3, 3).T + 128) // 256 + after).clip(0, 255)
        return p[..., : self.form.channels]

    def _weights(self, old: int, new: int) -> Array:
        radius = max(old / new, 1) if self.form.filter == "antialias" else 1
        distances = np.subtract.outer((np.arange(new) + 0.5) * (old / new), np.arange(old) + 0.5)
        weights = np.maximum(1 - abs(distances) / radius, 0)
        return np.asarray(weights / weights.sum(1, keepdims=True))
