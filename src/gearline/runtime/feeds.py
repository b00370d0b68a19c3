"""Turns what a caller feeds into values of the right types, or says why it cannot."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

import numpy as np

from gearline.casting import astype
from gearline.errors import InvalidInput
from gearline.program.record import Program, Slot
from gearline.runtime.arrays import DENSE, Array, DType, dense, dtype_named
from gearline.runtime.dlpack import from_dlpack
from gearline.runtime.shapes import Shape, check_shape
from gearline.validation import unknown_name

_ABSENT: Any = object()
_ONLY_STRINGS = frozenset({str})


class Inputs:
    """A program's inputs. Those that machine code reads are `tensors`; the others are `opaque`."""

    def __init__(self, program: Program) -> None:
        self._slots = {slot.name: slot for slot in program.inputs}
        self._ranges = program.ranges
        self.tensors = [slot for slot in program.inputs if slot.extents is not None]
        self.opaque = [slot for slot in program.inputs if slot.extents is None]
        # With which dtype a dense array needs no closer look. Booleans always do.
        self._as_they_are = [
            (slot.name, None if slot.dtype in (None, "bool") else dtype_named(slot.dtype or ""))
            for slot in self.tensors
        ]
        self._fitting: dict[str, Shape] = {}  # for each input of strings, the last shape that was found to fit
        self._defaults: dict[str, object] = {
            slot.name: None for slot in self.opaque if slot.onnx_type.startswith("optional")
        }
        for name in program.defaults:
            self._defaults[name] = default_value(program, name, self._slots[name].dtype or "")

    def arrays(self, feeds: Mapping[str, Any]) -> list[Array]:
        """A dense array for each of `tensors`. Their shapes are not checked yet."""
        if type(feeds) is not dict or len(feeds) != len(self._slots):
            check_names(feeds, self._slots, self._defaults)
        arrays = []
        for name, dtype in self._as_they_are:
            value = feeds.get(name, _ABSENT)
            if (
                type(value) is not np.ndarray
                or (value.dtype is not dtype and (dtype is None or value.dtype != dtype))  # unpickled ones are copies
                or value.flags.num & DENSE != DENSE
            ):
                value = as_tensor(self._slots[name], self._default(name, feeds) if value is _ABSENT else value)
            arrays.append(value)
        return arrays

    def objects(self, feeds: Mapping[str, Any], slots: Iterable[Slot] | None = None) -> dict[int, object]:
        """The value of each of `opaque`, or of those that are given, by its number."""
        objects: dict[int, object] = {}
        for slot in self.opaque if slots is None else slots:
            value = feeds.get(slot.name, _ABSENT)
            if type(value) is np.ndarray and value.shape == self._fitting.get(slot.name) and _holds_strings(value):
                objects[slot.address] = value.astype(object, "C")
            else:
                objects[slot.address] = self._object(
                    slot, self._default(slot.name, feeds) if value is _ABSENT else value
                )
        return objects

    def _default(self, name: str, feeds: Mapping[str, Any]) -> object:
        check_names(feeds, self._slots, self._defaults)
        return self._defaults[name]

    def _object(self, slot: Slot, value: object) -> object:
        if value is None and slot.onnx_type.startswith("optional"):
            return None
        if slot.onnx_type.startswith(("seq", "optional(seq")):
            if not isinstance(value, list | tuple):
                raise InvalidInput(
                    f"Input {slot.name!r} is a {slot.onnx_type}: pass a list, not {_kind(value)}.", input=slot.name
                )
            return list(value)
        if slot.dtype is None:
            return value
        array = _strings(slot, value) if slot.dtype == "object" else as_tensor(slot, value)
        if slot.shape is not None:
            check_shape(f"Input {slot.name!r}", slot.shape, array.shape, self._ranges, input=slot.name)
        if slot.shape == ():
            return array.reshape(())
        if slot.dtype == "object":
            self._fitting[slot.name] = array.shape
        return array


def check_names(
    feeds: object, inputs: Collection[str], optional: Container[str], variables: Container[str] = ()
) -> None:
    if not isinstance(feeds, Mapping):
        raise InvalidInput(
            f"Feeds map the names {list(inputs)} to arrays: pass a dict, not {_kind(feeds)}.", expected=list(inputs)
        )
    problems = [
        f"{name!r} is a variable, and is not fed: assign to variables[{name!r}]."
        if name in variables
        else unknown_name("input", name, inputs)
        for name in feeds
        if name not in inputs
    ]
    problems += [f"Input {name!r} is missing." for name in inputs if name not in feeds and name not in optional]
    if problems:
        raise InvalidInput(
            " ".join([*problems, f"The model's inputs are {list(inputs)}."]), expected=list(inputs), given=list(feeds)
        )


def default_value(program: Program, name: str, dtype: str) -> Array:
    """An input's default value, as a view of the weights."""
    default = program.defaults[name]
    return np.ndarray(default.shape, dtype_named(dtype), program.weights, default.offset)


def _kind(value: object) -> str:
    return "None" if value is None else type(value).__name__


def as_tensor(slot: Slot, value: Any) -> Array:
    """A dense array of the slot's type. Its shape is not checked."""
    dtype = dtype_named(slot.dtype or "")
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif isinstance(value, list | tuple | range | int | float | complex):
        array = _from_python(slot.name, value, dtype)
    else:
        array = from_other_library(slot.name, value)
    if array.dtype != dtype and (array.dtype.isnative or array.dtype.newbyteorder() != dtype):
        raise InvalidInput(
            f"Input {slot.name!r} must have dtype {dtype}, but has {array.dtype}. {_advice(array, dtype)}",
            input=slot.name,
            expected=dtype.name,
            given=str(array.dtype),
        )
    return dense(array, dtype)


def _advice(array: Array, dtype: DType) -> str:
    """How to mend a wrong dtype. It suggests no cast from floats to integers, which would lose the values."""
    if "float" not in array.dtype.name or "int" not in dtype.name:
        return f"Use .astype({dtype.name!r})."
    return "Pass whole numbers" + (": pixels as they are, from 0 to 255." if dtype == np.uint8 else ".")


def from_other_library(name: str, value: Any) -> Array:
    try:
        if hasattr(value, "__dlpack__"):
            return from_dlpack(value)
        if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidInput(f"Input {name!r} is a {_kind(value)} that NumPy cannot read: {error}", input=name) from error
    raise InvalidInput(
        f"Input {name!r} must be an array, a DLPack tensor, a list or a number, not {_kind(value)}.", input=name
    )


def _from_python(name: str, value: object, dtype: DType) -> Array:
    """An array of Python's numbers, in any dtype that keeps their values. Floats may be rounded."""
    try:
        given = np.asarray(value)
    except ValueError as error:
        raise InvalidInput(f"Input {name!r} is a list that does not form an array: {error}", input=name) from None
    exact = dtype.kind == "b" or "int" in dtype.name
    kinds = "biu" if exact else "biufc" if dtype.kind == "c" else "biuf"
    if given.size and given.dtype != dtype and given.dtype.kind not in kinds:
        raise InvalidInput(
            f"Input {name!r} must have dtype {dtype}, which cannot hold the {given.dtype} values given.",
            input=name,
            expected=dtype.name,
        )
    with np.errstate(all="ignore"):
        array = astype(given, dtype)
        lost = (array.astype(np.int64) if dtype.kind == "V" else array) != given if exact else _overflowed(given, array)
    if lost.any():
        raise InvalidInput(
            f"Input {name!r} must have dtype {dtype}, which cannot hold the value {given[lost].flat[0]}.",
            input=name,
            expected=dtype.name,
        )
    return array


def _overflowed(given: Array, rounded: Array) -> Array:
    return np.asarray(np.isfinite(given) & ~np.isfinite(rounded))


def _holds_strings(array: Array) -> bool:
    """Whether each element becomes a plain `str` as it is."""
    kind = array.dtype.kind
    return kind == "U" or (kind == "O" and _ONLY_STRINGS.issuperset(map(type, array.ravel().tolist())))


def _strings(slot: Slot, value: object) -> Array:
    """An array of strings. None and NaN become text, since converters write keys for "None" and "nan"."""
    array = np.array(value, dtype=object, order="C")
    if _holds_strings(array):
        return array
    items = array.reshape(-1)
    has_objects = isinstance(value, np.ndarray) and value.dtype == object
    for index, item in enumerate(items):
        is_gap = item is None or (isinstance(item, float) and item != item)
        if not (isinstance(item, str | bytes) or has_objects or (is_gap and array.ndim)):
            raise InvalidInput(f"Input {slot.name!r} must hold strings, but holds {_kind(item)}.", input=slot.name)
        try:
            # A subclass of `str` counts by its characters, as it does as the key of a dict.
            text = str.__str__(item) if isinstance(item, str) else item
            items[index] = text.decode() if isinstance(text, bytes) else str(text)
        except UnicodeDecodeError:
            raise InvalidInput(
                f"Input {slot.name!r} must hold strings, and {item!r} is not UTF-8.", input=slot.name
            ) from None
    return array
