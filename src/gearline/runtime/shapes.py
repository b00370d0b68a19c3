"""Checks shapes against what a program declares, and works out the registers that carry them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gearline.errors import InvalidInput
from gearline.program.abi import LONGEST_AXIS
from gearline.program.record import Slot

Shape = tuple[int, ...]
Ranges = Mapping[str, tuple[int, int]]
Extents = tuple[tuple[int, int], ...]  # registers, and the length for each

_REMEMBERED = 256


def check_shape(subject: str, declared: tuple[int | str, ...], shape: Shape, ranges: Ranges, **named: Any) -> None:
    """`named` are parameters for the error, such as the input's name."""

    def refusal(reason: str) -> InvalidInput:
        return InvalidInput(
            f"{subject} must have shape {_show(declared)}, but has {_show(shape)}: {reason}.",
            expected=declared,
            given=shape,
            **named,
        )

    if not declared and shape == (1,):  # programs often feed a scalar so
        return
    if len(shape) != len(declared):
        raise refusal(f"its rank is {len(shape)}, not {len(declared)}")
    for axis, (dim, length) in enumerate(zip(declared, shape, strict=True)):
        if isinstance(dim, str):
            least, greatest = ranges.get(dim, (0, LONGEST_AXIS))
            if not least <= length <= greatest:
                bound = f"at least {least}" if length < least else f"at most {greatest}"
                raise refusal(f"{dim} is {length}, and must be {bound}")
        elif length != dim:
            raise refusal(f"axis {axis} has length {length}, not {dim}")


def bind_extents(role: str, values: Iterable[tuple[Slot, Shape]], ranges: Ranges) -> dict[int, int]:
    """The length for each register of a named dim. Errors call a slot by `role` and its name."""
    lengths: dict[int, int] = {}
    first_use: dict[int, tuple[Slot, int]] = {}
    for slot, shape in values:
        declared = slot.shape or ()
        named: dict[str, Any] = {"input" if role == "Input" else "value": slot.name}
        check_shape(f"{role} {slot.name!r}", declared, shape, ranges, **named)
        for axis, (dim, register, length) in enumerate(zip(declared, slot.extents or (), shape, strict=False)):
            if isinstance(dim, int):
                continue
            other, other_axis = first_use.setdefault(register, (slot, axis))
            if lengths.setdefault(register, length) != length:
                apart = [f"{dim}_2" if i == axis else n for i, n in enumerate(declared)]
                advice = f" To let them differ, compile with shapes={{{slot.name!r}: {apart}}}." * (role == "Input")
                raise InvalidInput(
                    f"{role} {slot.name!r} has {dim} = {length} on axis {axis}, but {other.name!r} has "
                    f"{lengths[register]} on axis {other_axis}. The two must be equal.{advice}",
                    expected=declared,
                    given=shape,
                    **named,
                )
    return lengths


def extents_for(role: str, slots: Sequence[Slot], ranges: Ranges) -> Callable[[tuple[Shape, ...]], Extents]:
    """`bind_extents` for these slots' shapes, as a function that remembers its latest answers."""

    @functools.lru_cache(_REMEMBERED)
    def extents(shapes: tuple[Shape, ...]) -> Extents:
        return tuple(bind_extents(role, zip(slots, shapes, strict=True), ranges).items())

    return extents


def shape_reader(slot: Slot) -> Callable[[memoryview], Shape]:
    """A function that reads a tensor's present shape from a context."""
    match slot.extents or ():
        case ():
            return lambda words: ()
        case (only,):
            return lambda words: (words[only],)
        case registers:
            return operator.itemgetter(*registers)


def _show(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"
