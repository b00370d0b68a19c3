"""Memory layouts as descriptions, and the one routine that converts them, on arrays and in graphs alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from gearline.errors import InvalidInput, InvalidOption
from gearline.graph import dims
from gearline.graph.dims import Dim, Shape
from gearline.graph.dtypes import Array

Tensor = TypeVar("Tensor")

ANY_RANK = "ND"
_FRACTAL = 16


@dataclass(frozen=True)
class _Blocked:
    """A layout that pads some axes with zeros and splits them: "C" becomes "C1" blocks of "C0" elements."""

    plain: str  # the axes that it is made from; `ANY_RANK` has H and W last, and keeps the axes before them
    result: str  # its own axes, where "*" merges
    sixteens: str = ""  # the axes whose blocks hold 16 elements, and not C0
    diagonal: bool = False  # whether the last axis lies on the diagonal of a square
    channels: int = 0  # if not 0, C is padded to this length, and must not be longer
    then: _Blocked | None = None  # a second step, which is made from the result of this one


_BLOCKED = {
    "NC1HWC0": _Blocked("NCHW", "N C1 H W C0"),
    "NDC1HWC0": _Blocked("NCDHW", "N D C1 H W C0"),
    "FRACTAL_Z": _Blocked("NCHW", "C1*H*W N1 N0 C0", sixteens="N"),
    "FRACTAL_Z_3D": _Blocked("DHWCN", "D*C1*H*W N1 N0 C0", sixteens="N"),
    "FRACTAL_Z_3D_TRANSPOSE": _Blocked("DHWNC", "D*N1*H*W C1 C0 N0", sixteens="C"),
    "FRACTAL_Z_C04": _Blocked("NCHW", "N H*W*C", channels=4, then=_Blocked(ANY_RANK, "W1 H1 H0 W0")),
    "FRACTAL_NZ": _Blocked(ANY_RANK, "W1 H1 H0 W0", sixteens="H"),
    "FRACTAL_ZZ": _Blocked(ANY_RANK, "H1 W1 H0 W0"),
    "C1HWNCoC0": _Blocked("HWCN", "C1 H W N C0", diagonal=True),
}


class Moves(Protocol[Tensor]):
    """The four operations of which a conversion is made. A graph builder has them."""

    def pad(self, x: Tensor, before: Sequence[Dim], after: Sequence[Dim]) -> Tensor: ...
    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor: ...
    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor: ...
    def slice(self, x: Tensor, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Tensor: ...


class ArrayMoves:
    """`Moves` on NumPy arrays."""

    def pad(self, x: Array, before: Sequence[Dim], after: Sequence[Dim]) -> Array:
        amounts = [(dims.static(a), dims.static(b)) for a, b in zip(before, after, strict=True)]
        return np.pad(x, amounts) if any(map(any, amounts)) else x

    def reshape(self, x: Array, shape: Sequence[Dim]) -> Array:
        return x.reshape([dims.static(length) for length in shape])

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        return x.transpose(order)

    def slice(self, x: Array, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Array:
        return x[
            (*[slice(None)] * axis, slice(dims.static(start), dims.static(start + count * step), dims.static(step)))
        ]


def is_plain(name: object) -> bool:
    """Whether a layout is only an order of axes. Raises for what is not a layout."""
    if isinstance(name, str):
        if name in _BLOCKED:
            return False
        if name == ANY_RANK or sorted(name) in (sorted("NCHW"), sorted("NCDHW")):
            return True
    raise InvalidOption(
        f"{name!r} is not a layout. Choose an order of the axes NCHW or NCDHW, or {', '.join([ANY_RANK, *_BLOCKED])}."
    )


def plain_form(name: str) -> str:
    """The axes that a layout is made from."""
    return name if is_plain(name) else _BLOCKED[name].plain


@dataclass(frozen=True)
class Conversion(Generic[Tensor]):
    """The steps from a plain layout to any other: pad, split, transpose, merge."""

    shape: Shape
    padded: Shape
    split: Shape
    order: tuple[int, ...]
    merged: Shape
    diagonal: bool
    then: Conversion[Tensor] | None

    @classmethod
    def between(cls, plain: str, other: str, shape: Shape, itemsize: int) -> Conversion[Any]:
        """Works out the steps for a tensor that has `shape` in the layout `plain`."""
        layout = _Blocked(other, " ".join(other)) if is_plain(other) else _BLOCKED[other]
        return cls._of(plain, other, layout, shape, itemsize)

    @classmethod
    def _of(cls, plain: str, other: str, layout: _Blocked, shape: Shape, itemsize: int) -> Conversion[Any]:
        if plain != ANY_RANK and len(shape) != len(plain):
            raise InvalidInput(f"A tensor in {plain} has {len(plain)} axes, but this one has the shape {list(shape)}.")
        lengths, axes, result = shape, list(plain), [axis.split("*") for axis in layout.result.split()]
        if other == ANY_RANK:
            axes = [f"#{axis}" for axis in range(len(shape))]
            result = [[axis] for axis in axes]
        elif layout.plain == ANY_RANK:
            lengths = (1,) * (2 - len(shape)) + shape
            batch = [f"#{axis}" for axis in range(len(lengths) - 2)]
            axes, result = [*batch, "H", "W"], [[axis] for axis in batch] + result
        elif sorted(plain) != sorted(layout.plain):
            raise InvalidOption(f"{other} is made from the axes {layout.plain}, which {plain} does not have.")

        order = [part for parts in result for part in parts]
        split: dict[str, Dim] = {}
        padded = list(lengths)
        for position, (axis, length) in enumerate(zip(axes, lengths, strict=True)):
            if axis == "C" and layout.channels:
                if not dims.at_most(length, layout.channels):
                    message = f"{other} holds at most {layout.channels} channels, but this tensor has {length}."
                    raise InvalidInput(message, limit=layout.channels)
                split[axis] = padded[position] = layout.channels
            elif axis in order:
                split[axis] = length
            else:
                block = 2 * _FRACTAL if itemsize == 1 and axis not in layout.sixteens else _FRACTAL
                split |= {f"{axis}1": dims.ceildiv(length, block), f"{axis}0": block}
                padded[position] = dims.round_up(length, block)
        merged = tuple(dims.product(split[part] for part in parts) for parts in result)
        picks = tuple(map(list(split).index, order))
        then = cls._of(ANY_RANK, other, layout.then, merged, itemsize) if layout.then else None
        return cls(shape, tuple(padded), tuple(split.values()), picks, merged, layout.diagonal, then)

    @property
    def result(self) -> Shape:
        if self.then:
            return self.then.result
        return (*self.merged, self.merged[-1]) if self.diagonal else self.merged

    @property
    def _unpadded(self) -> Shape:
        return (1,) * (len(self.padded) - len(self.shape)) + self.shape

    def forward(self, m: Moves[Tensor], x: Tensor) -> Tensor:
        after = [whole - length for whole, length in zip(self.padded, self._unpadded, strict=True)]
        x = m.pad(m.reshape(x, self._unpadded), [0] * len(after), after)
        x = m.reshape(m.transpose(m.reshape(x, self.split), self.order), self.merged)
        if not self.diagonal:
            return self.then.forward(m, x) if self.then else x
        # Elements with n zeros between them lie on the diagonal of an n x n square.
        *outer, n = self.merged
        rank = len(outer) + 2
        x = m.pad(m.reshape(x, (*outer, n, 1)), [0] * rank, [*[0] * (rank - 1), n])
        return m.reshape(m.slice(m.reshape(x, (*outer, n * (n + 1))), len(outer), 0, n * n), self.result)

    def backward(self, m: Moves[Tensor], x: Tensor) -> Tensor:
        if self.then:
            x = self.then.backward(m, x)
        if self.diagonal:
            *outer, n = self.merged
            x = m.slice(m.reshape(x, (*outer, n * n)), len(outer), 0, n, n + 1)
        x = m.reshape(x, [self.split[axis] for axis in self.order])
        x = m.reshape(m.transpose(x, [self.order.index(axis) for axis in range(len(self.order))]), self.padded)
        for axis, length in enumerate(self._unpadded):
            x = m.slice(x, axis, 0, length)
        return m.reshape(x, self.shape)
