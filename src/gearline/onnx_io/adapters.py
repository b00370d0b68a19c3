"""What lies between the caller's arrays and the model's own inputs and outputs: types, layouts and images."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from gearline.casting import astype
from gearline.errors import InvalidInput, InvalidOption
from gearline.graph import dims, dtypes
from gearline.graph.core import Opaque, Type, Value
from gearline.graph.dims import Symbol
from gearline.graph.dtypes import Array, DType
from gearline.graph.layouts import ANY_RANK, ArrayMoves, Conversion, is_plain, plain_form
from gearline.images import AippFile, Image
from gearline.onnx_io.boundary import InputTypes
from gearline.onnx_io.converters.casts import convert
from gearline.onnx_io.image_input import ImageInput, Wording
from gearline.ops.build import GraphBuilder
from gearline.validation import unknown_in_option

_SHORT_NAMES = ("f16", "bf16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "bool")
_TYPES: dict[str, DType] = {name: getattr(dtypes, name.upper()) for name in _SHORT_NAMES}

Layouts = tuple[str, str | None]  # the caller's, and the model's own unless it is the usual one


@dataclass(frozen=True)
class Side:
    """The types and layouts of the inputs, or of the outputs."""

    role: str
    types: Mapping[str, DType] = field(default_factory=dict)
    layouts: Mapping[str, Layouts] = field(default_factory=dict)

    @classmethod
    def of(cls, role: str, types: object, layouts: object) -> Self:
        """From the options as users give them."""
        return cls(role, _each(f"{role}_types", types, _dtype), _each(f"{role}_layouts", layouts, _layouts))

    def __contains__(self, name: str) -> bool:
        return name in self.types or name in self.layouts

    def check_names(self, known: Collection[str]) -> None:
        for kind, names in (("types", self.types), ("layouts", self.layouts)):
            for name in names:
                if name not in known:
                    raise unknown_in_option(f"{self.role}_{kind}", name, known)

    def layouts_of(self, name: str) -> tuple[str, str]:
        """The caller's layout, and the model's own."""
        outer, own = self.layouts.get(name, (ANY_RANK, None))
        return outer, own or next(x for x in (ANY_RANK, "NCHW", "NCDHW") if len(x) == len(plain_form(outer)))

    def outside(self, name: str, type_: Type | Opaque) -> tuple[DType, Conversion[Any]]:
        """The caller's type, and the way from the model's layout to the caller's."""
        if isinstance(type_, Opaque):
            raise InvalidOption(
                f"{self.role}_{'types' if name in self.types else 'layouts'} names {name!r}, whose type is {type_}, "
                "but needs a tensor of numbers whose rank is known at compile time. Try the options shapes and freeze.",
                value=name,
            )
        dtype, (outer, own) = self.types.get(name, type_.dtype), self.layouts_of(name)
        try:
            return dtype, Conversion.between(own, outer, type_.shape, dtype.itemsize)
        except (InvalidInput, InvalidOption) as error:
            raise InvalidOption(
                f"{self.role}_layouts[{name!r}]: {error}", option=f"{self.role}_layouts", value=name
            ) from None


@dataclass(frozen=True)
class Boundary:
    """The options that change what a run feeds and gets."""

    inputs: Side = Side("input")
    outputs: Side = Side("output")
    preprocess: Mapping[str, Image] | AippFile = field(default_factory=dict)


class _ConvertedInput:
    """An input that is fed in another type or layout."""

    def __init__(self, x: Value, side: Side, default: Array | None) -> None:
        dtype, self._conversion = side.outside(x.name, x.type)
        self._dtype, shape = x.dtype, self._conversion.result
        is_lost = not dims.symbols_of(*x.shape) <= dims.symbols_of(*shape)  # padded to a fixed length
        if is_lost or not all(isinstance(n, int) or isinstance(dims.as_atom(n), Symbol) for n in shape):
            raise InvalidOption(
                f"input_layouts[{x.name!r}] pads or merges a length of {x.type} that varies, so a run could not tell "
                "what it is. Fix it with the option dims or shapes.",
                option="input_layouts",
                value=x.name,
            )
        self.inputs = [Value(Type(dtype, shape), x.name)]
        self.defaults: dict[str, Array] = {}
        if default is not None:
            conversion = side.outside(x.name, Type(default.dtype, default.shape))[1]
            self.defaults[x.name] = np.array(astype(conversion.forward(ArrayMoves(), default), dtype), order="C")

    def enter(self, b: GraphBuilder, *, convolutional: bool) -> Value:
        (x,) = self.inputs
        b.origin = (f"input {x.name}",)
        return convert(b, self._conversion.backward(b, x), self._dtype)


class Adapters:
    """Applies a `Boundary` to one model, whose own inputs are `inputs`."""

    def __init__(
        self, boundary: Boundary, inputs: Mapping[str, Value], defaults: Mapping[str, Array], types: InputTypes
    ) -> None:
        self._outputs = boundary.outputs
        images, wording = boundary.preprocess, Wording()
        if isinstance(images, AippFile):
            from gearline.onnx_io.aipp import WORDING, read_aipp  # protobuf's text parser is slow to import

            images, wording = read_aipp(images, {name: x.type for name, x in inputs.items()}), WORDING
        boundary.inputs.check_names(inputs)
        self._adapters: dict[str, ImageInput | _ConvertedInput] = {
            name: _ConvertedInput(x, boundary.inputs, defaults.get(name))
            for name, x in inputs.items()
            if name in boundary.inputs
        }
        # For each input that is fed in another layout: that one, the model's own, and the shape in the latter.
        self.layouts = {
            name: (*boundary.inputs.layouts_of(name), inputs[name].shape) for name in boundary.inputs.layouts
        }
        for name, image in images.items():
            if name not in inputs:
                raise unknown_in_option("preprocess", name, inputs)
            if name in self._adapters:
                raise InvalidOption(
                    f"preprocess decides how {name!r} is fed, so input_types and input_layouts cannot.",
                    option="preprocess",
                )
            adapter = self._adapters[name] = ImageInput(name, inputs[name].type, image, wording, types)
            if taken := adapter.defaults.keys() & inputs.keys():
                raise InvalidOption(
                    f"per_run would add the input {min(taken)!r}, which the model has already.", option="preprocess"
                )

    def fed(self, inputs: Collection[Value], defaults: Mapping[str, Array]) -> tuple[list[Value], dict[str, Array]]:
        """What a run feeds in place of these inputs, and the defaults of that."""
        adapters = [self._adapters[x.name] for x in inputs if x.name in self._adapters]
        values = [self._adapters[x.name].inputs[0] if x.name in self._adapters else x for x in inputs]
        values += [x for adapter in adapters for x in adapter.inputs[1:]]  # last, so that the others keep their places
        kept = {name: data for name, data in defaults.items() if name not in self._adapters}
        return values, kept | {name: data for adapter in adapters for name, data in adapter.defaults.items()}

    def enter(self, b: GraphBuilder, *, convolutional: bool) -> dict[str, Value]:
        """Makes the model's own inputs from those of the builder's graph."""
        names = [x.name for x in b.graph.inputs if x.name in self._adapters]
        values = {name: self._adapters[name].enter(b, convolutional=convolutional) for name in names}
        for name, x in values.items():
            x.name = name
        return values

    def leave(self, b: GraphBuilder, name: str, x: Value) -> Value:
        """An output as the caller gets it."""
        if name not in self._outputs:
            return x
        dtype, conversion = self._outputs.outside(name, x.type)
        b.origin = (f"output {name}",)
        result: Value = conversion.forward(b, convert(b, x, dtype))
        return result

    def images(self, inputs: Collection[Value]) -> dict[str, Image]:
        adapters = ((x.name, self._adapters.get(x.name)) for x in inputs)
        return {name: adapter.settings for name, adapter in adapters if isinstance(adapter, ImageInput)}


def _each(option: str, mapping: object, clean: Any) -> dict[str, Any]:
    if not isinstance(mapping, Mapping | None):
        raise InvalidOption(
            f"{option} must be a dict with names as keys, not {mapping!r}.", option=option, given=mapping
        )
    cleaned = {}
    for name, value in (mapping or {}).items():
        try:
            cleaned[str(name)] = clean(value)
        except InvalidOption as error:
            raise InvalidOption(f"{option}[{name!r}]: {error}", option=option, given=value) from None
    return cleaned


def _dtype(given: Any) -> DType:
    """NumPy's own short codes are not taken: its "i8" has 64 bits."""
    for name, dtype in _TYPES.items():
        if given in (name, dtype.name) if isinstance(given, str) else given is dtype.type or given is dtype:
            return dtype
    raise InvalidOption(f"{given!r} is not a type. Choose a NumPy dtype or one of {', '.join(_TYPES)}.")


def _layouts(given: Any) -> Layouts:
    outer, own = given if isinstance(given, list | tuple) and len(given) == 2 else (given, None)
    is_plain(outer)
    if own is not None and not is_plain(own):
        raise InvalidOption(f"The model's own layout must be an order of axes, not {own}.")
    return outer, own
