"""Puts image preprocessing in front of one of a model's inputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gearline.errors import InvalidOption
from gearline.graph import dims
from gearline.graph.core import Opaque, ShapeError, Type, Value
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import U8, Array, highest, is_float, lowest
from gearline.images import LONGEST_SIDE, PIXEL_BYTES, TO_THE_EDGE, Image
from gearline.onnx_io import colours
from gearline.onnx_io.boundary import InputTypes
from gearline.ops.build import GraphBuilder
from gearline.ops.preprocess import DTYPES, Form, Preprocess, source_size

_SIDES = ("height", "width")
_WHOLE = (0, 0, TO_THE_EDGE, TO_THE_EDGE)


@dataclass(frozen=True)
class Wording:
    """What messages call the settings, for the height and for the width."""

    size: tuple[str, str] = ("the height in size", "the width in size")
    crop: tuple[str, str] = ("top + height in crop", "left + width in crop")
    crop_length: tuple[str, str] = ("the height in crop", "the width in crop")
    resize: tuple[str, str] = ("the height in resize", "the width in resize")
    pad: tuple[str, str] = ("top + bottom in pad", "left + right in pad")
    max_bytes: str = "max_bytes"


def model_form(name: str, type_: Type | Opaque, layout: str | None) -> tuple[str, int | None, Shape]:
    """The layout of a model's image input, its channels unless they are open, and its height and width."""
    if isinstance(type_, Type) and len(type_.shape) == 4 and (is_float(type_.dtype) or type_.dtype.name[-4:] == "int8"):
        _, first, middle, last = type_.shape
        options = {"NCHW": (first, (middle, last)), "NHWC": (last, (first, middle))}
        options = {layout: options[layout]} if layout else options
        for found, (channels, size) in options.items():
            if channels in (1, 3):
                return found, dims.static(channels), size
        for found, (channels, size) in options.items():
            if not dims.is_static(channels):
                return found, None, size
    raise InvalidOption(
        f"preprocess needs an input of floats or bytes in {layout or 'NCHW or NHWC'} with 1 or 3 channels, but "
        f"{name!r} is {type_}. If only its shape is missing, give it with the option shapes.",
        option="preprocess",
    )


class ImageInput:
    """`inputs` are what a run feeds in place of the model's own input: the pixels, and then the per-run settings."""

    def __init__(self, name: str, type_: Type | Opaque, image: Image, wording: Wording, types: InputTypes) -> None:
        self._layout, channels, self._size = model_form(name, type_, image.layout)
        assert isinstance(type_, Type)
        self._name, self._dtype, self._image, self._wording = name, type_.dtype, image, wording
        self._channels = channels or (1 if "GREY" in (image.format, image.to) else 3)
        self._values = self._settings()
        batch = type_.shape[0]
        self.inputs = [Value(Type(U8, (batch, *self._pixel_shape(types))), name)]
        self.defaults: dict[str, Array] = {}
        for field in image.per_run:
            key, default = f"{name}.{field}", self._values[field][None]
            # One row serves all images, which is also how a default fits any batch.
            fewest, most = dims.bounds(batch)
            rows = types.dim(key, 0, -1, (min(int(fewest), 1), max(int(most), 1)))
            self.inputs.append(Value(Type(default.dtype, (rows, *default.shape[1:])), key))
            self.defaults[key] = default

    @property
    def settings(self) -> Image:
        """With what the model decided filled in."""
        size = self._image.size
        if size is None and dims.is_static(*self._size):
            size = dims.static(self._size[0]), dims.static(self._size[1])
        return replace(self._image, size=size, layout=self._layout)

    def _refusal(self, reason: str) -> InvalidOption:
        return InvalidOption(f"preprocess for {self._name!r}: {reason}.", option="preprocess")

    def _settings(self) -> dict[str, Array]:
        image, values = self._image, dict[str, object]()
        if converted := colours.conversion(image, self._channels):
            values["matrix"], values["bias"] = converted
        elif {"matrix", "bias"} & set(image.per_run):
            values["matrix"], values["bias"] = colours.IDENTITY, image.bias or (0, 0, 0)
        for field in ("mean", "std"):
            if (count := np.size(getattr(image, field))) not in (1, self._channels):
                raise self._refusal(f"{field} has {count} numbers, but the model has {self._channels} channel")
            values[field] = np.broadcast_to(getattr(image, field), self._channels)
        values |= {field: getattr(image, field) for field in ("swap", "alpha_first", "pad", "pad_value")}
        with np.errstate(over="ignore"):
            return {
                key: np.array(value, DTYPES[key]) for key, value in (values | {"crop": image.crop or _WHOLE}).items()
            }

    def _pixel_shape(self, types: InputTypes) -> Shape:
        format_, given = self._image.format, self._image.size
        size = self._size if given is None else [types.dim(self._name, 1 + axis, n) for axis, n in enumerate(given)]
        if format_ != "NV12":
            return *size, PIXEL_BYTES[format_]
        for length, words in zip(size, self._wording.size, strict=True):
            if isinstance(length, int) and length % 2:
                raise self._refusal(f"{words} must be even for NV12, but is {length}")
        height, width = size
        if isinstance(height, int):
            return height * 3 // 2, width
        low, high = map(int, dims.bounds(height))
        rows = (low + 1) // 2 * 3, min(high // 2 * 3, dims.LONGEST)  # of the even heights in that range
        return types.dim(self._name, 1, f"{height}*3/2", rows), width

    def enter(self, b: GraphBuilder, *, convolutional: bool) -> Value:
        """The model's own input. It is written with the channels last if convolutions will want it so."""
        image, (x, *settings) = self._image, self.inputs
        b.origin = (f"preprocess {self._name}",)
        try:
            self._guard_source(b)
            cropped, size = zip(*(self._guard_axis(b, axis) for axis in range(2)), strict=True)
            for rows in settings:
                count, batch = rows.shape[0], x.shape[0]
                fits = dims.maximum(dims.equality(count, 1), dims.equality(count, batch))
                b.require(fits, f"{rows.name} must have 1 row or ", batch, ", one for each image, but has ", count)
        except ShapeError as error:
            raise self._refusal(str(error)) from None
        resizes = image.resize is not False and (cropped != size or bool({"crop", "pad"} & set(image.per_run)))
        last = convolutional or self._layout == "NHWC"
        form = Form(
            image.format, "none" if not resizes else "antialias" if image.antialias else "bilinear",
            self._channels, last, image.scale,
        )  # fmt: skip
        fixed = tuple((key, tuple(value.ravel().tolist())) for key, value in self._values.items())
        fixed = tuple(item for item in fixed if item[0] not in image.per_run)
        y = b.emit(Preprocess(form, size, fixed, tuple(image.per_run)), x, *settings)
        if not is_float(self._dtype):
            y = b.clip(b.map("round", y), lowest(self._dtype), highest(self._dtype))
        y = b.cast(y, self._dtype)
        return b.transpose(y, (0, 3, 1, 2)) if last and self._layout == "NCHW" else y

    def _guard_source(self, b: GraphBuilder) -> None:
        shape, words = self.inputs[0].shape, self._wording
        if self._image.format == "NV12":
            rows, width = shape[1:]
            b.require(-(rows % 3), f"{words.size[0]} must be even for NV12, but ", rows, " rows are not 3/2 of that")
            b.require(-(width % 2), f"{words.size[1]} must be even for NV12, but is ", width)
        for length, word in zip(source_size(self._image.format, shape), words.size, strict=True):
            test = dims.minimum(length - 1, LONGEST_SIDE - length)
            b.require(test, f"{word} must be from 1 to {LONGEST_SIDE}, but is ", length)
        if most := self._image.max_bytes:
            count = dims.product(shape[1:])
            b.require(most - count, "an image has ", count, f" bytes, but {words.max_bytes} is {most}")

    def _guard_axis(self, b: GraphBuilder, axis: int) -> tuple[Dim, Dim]:
        """The length with padding that the result would have without a resize, and the one that it has."""
        image, words, side, wanted = self._image, self._wording, _SIDES[axis], self._size[axis]
        whole, padding = source_size(image.format, self.inputs[0].shape)[axis], sum(image.pad[2 * axis : 2 * axis + 2])
        start, given = (image.crop or _WHOLE)[axis::2]
        length = whole - start if given == TO_THE_EDGE else given
        if not dims.is_static(whole) and "crop" in image.per_run:
            length = dims.maximum(length, 1)  # only a default, so the kernel judges it if a run uses it
        else:
            stop = start + max(given, 1)
            b.require(whole - stop, f"{words.crop[axis]} is {stop}, which is outside the image's {side} of ", whole)

        inner: Dim
        cause = (words.crop_length if image.crop else words.size)[axis]
        if isinstance(image.resize, tuple):
            inner, cause = image.resize[axis], words.resize[axis]
        elif isinstance(wanted, int) and (image.resize or {"crop", "pad"} & set(image.per_run)):
            inner = wanted - padding
            b.require(inner - 1, f"{words.pad[axis]} is {padding}, which leaves nothing of the {side} {wanted}")
        else:
            inner = length
        result, (low, high) = inner + padding, dims.bounds(wanted)
        high = min(high, LONGEST_SIDE)
        b.require(
            dims.minimum(result - int(low), int(high) - result),
            f"{cause} is ", inner, f" and {words.pad[axis]} is {padding}, which makes the {side} ", result,
            f", but the model's is {low if low == high else f'from {low} to {high}'}",
        )  # fmt: skip
        return length + padding, wanted if isinstance(wanted, int) else result
