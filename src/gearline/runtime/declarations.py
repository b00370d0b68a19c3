"""The type, layout and first value of a variable, and how programs that declare it differently can share it.

A state holds a variable in one *form*: an element type and a layout. That is the form of all its programs if they
agree, and otherwise the widest of their float types and the usual order of axes, so it loses nothing of any.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gearline.casting import astype
from gearline.errors import InvalidOption
from gearline.program.record import Program
from gearline.program.variables import Layout, Variable, usual_order
from gearline.runtime.arrays import Array, copy_of, dtype_named
from gearline.runtime.feeds import default_value

Relayout = Callable[..., Array]  # `gearline.layouts.convert`, which lies above the runtime
Shape = tuple[int | str, ...]

_FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True, eq=False)
class Declared:
    """A variable as one program has it, or as a state holds it for several."""

    name: str
    dtype: str
    shape: Shape
    growing: frozenset[int]
    initial: Array | None  # None for zeros. It keeps the type that its program gave it
    layout: Layout | None = None

    @property
    def arrangement(self) -> tuple[str, ...]:
        """A value that is equal for variables whose elements lie in the same order."""
        return (self.layout.name, self.layout.plain) if self.layout else ()

    @property
    def form(self) -> tuple[str, ...]:
        return self.dtype, *self.arrangement

    def first_value(self) -> Array:
        """The initial value, or zeros. The caller must copy it before writing."""
        dtype = dtype_named(self.dtype)
        if self.initial is not None:
            return astype(self.initial, dtype)
        return np.broadcast_to(np.zeros((), dtype), [0 if isinstance(n, str) else n for n in self.shape])

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + (f" ({self.layout.name})" if self.layout else "")


def declarations(program: Program) -> list[Declared]:
    """A program's variables. Initial values are copied, so that no state keeps a closed model's weights alive."""

    def declared(x: Variable) -> Declared:
        initial = default_value(program, x.name, x.dtype).copy() if x.name in program.defaults else None
        return Declared(x.name, x.dtype, x.shape, frozenset(x.growing), initial, x.layout)

    return list(map(declared, program.state.variables))


def common_type(a: str, b: str) -> str | None:
    """The narrowest type that holds all values of both, if they are equal or both floats."""
    if a == b:
        return a
    return None if a not in _FLOATS or b not in _FLOATS else "float64" if "float64" in (a, b) else "float32"


def joined(held: Declared, other: Declared, relayout: Relayout) -> Declared:
    """How a state holds a variable once another program shares it. That is `held` itself if nothing changes."""
    a, b = (held, other) if held.arrangement == other.arrangement else (_usual(x, relayout) for x in (held, other))
    dtype, shape = common_type(a.dtype, b.dtype), _common_shape(a.shape, b.shape)
    unpadded = _common_shape(a.layout.shape, b.layout.shape) if a.layout and b.layout else ()
    if dtype is None or shape is None or unpadded is None:
        raise InvalidOption(
            f"Variable {held.name!r} is {held} in the state, but {other} in this model. Models that share a variable "
            "must agree on its shape and type, but for the width of floats and the layouts that input_layouts names.",
            variable=held.name,
            expected=str(held),
            given=str(other),
        )
    layout = a.layout and replace(a.layout, shape=unpadded)
    growing = frozenset(axis for axis in a.growing | b.growing if isinstance(shape[axis], str))
    is_better = b.initial is not None and (a.initial is None or b.initial.itemsize > a.initial.itemsize)
    if not is_better and (dtype, shape, growing, layout) == (held.dtype, held.shape, held.growing, held.layout):
        return held
    return Declared(held.name, dtype, shape, growing, b.initial if is_better else a.initial, layout)


def converted(value: Array, source: Declared, target: Declared, relayout: Relayout) -> Array:
    """A value in another form. It may be the array itself."""
    if source.arrangement != target.arrangement:
        value = _in_usual_order(value, source, relayout)
        if layout := target.layout:
            value = relayout(relayout(value, usual_order(layout.plain), layout.plain), layout.plain, layout.name)
    with np.errstate(over="ignore", invalid="ignore"):
        return astype(value, dtype_named(target.dtype))


def with_precision_of(new: Array, old: Array, dtype: str) -> Array:
    """A copy of `new`, which a program of type `dtype` made, with the elements of `old` that it has left as they were.

    That program saw `old` rounded. So where `new` equals the rounded element, the unrounded one stays.
    """
    result = copy_of(new)
    if new.dtype.name != dtype:
        common: Any = (*map(slice, map(min, new.shape, old.shape)), ...)
        bits, both = np.dtype(f"u{new.itemsize}"), result[common]
        with np.errstate(over="ignore", invalid="ignore"):
            seen = astype(astype(old[common], dtype_named(dtype)), new.dtype)
        np.copyto(both, old[common], where=seen.view(bits) == both.view(bits))
    return result


def _common_shape(a: Shape, b: Shape) -> Shape | None:
    axes = list(zip(a, b, strict=False))
    if len(a) != len(b) or any(isinstance(m, int) and isinstance(n, int) and m != n for m, n in axes):
        return None
    return tuple(n if isinstance(n, int) else m for m, n in axes)


def _usual(x: Declared, relayout: Relayout) -> Declared:
    """The same variable in the usual order of axes."""
    if (layout := x.layout) is None:
        return x
    shape, order = layout.shape, usual_order(layout.plain)
    if order != layout.plain:
        shape = tuple(shape[layout.plain.index(axis)] for axis in order)
    names = {x.shape[axis] for axis in x.growing}
    growing = frozenset(axis for axis, length in enumerate(shape) if length in names)
    initial = None if x.initial is None else _in_usual_order(x.initial, x, relayout)
    return Declared(x.name, x.dtype, shape, growing, initial)


def _in_usual_order(value: Array, x: Declared, relayout: Relayout) -> Array:
    if (layout := x.layout) is None:
        return value
    lengths = dict(zip(x.shape, value.shape, strict=True))
    shape = [lengths[length] if isinstance(length, str) else length for length in layout.shape]
    return relayout(relayout(value, layout.name, layout.plain, shape=shape), layout.plain, usual_order(layout.plain))
