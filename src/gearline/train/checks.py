"""Checks of the numbers that users pass."""

from __future__ import annotations

import math
import numbers

from gearline.errors import InvalidOption


def real(name: str, value: object, *, positive: bool = False, below: float = math.inf) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if 0 <= number < below and (number > 0 or not positive):
            return number
    limits = ("above 0" if positive else "at least 0") + (f" and below {below}" if below < math.inf else "")
    raise InvalidOption(f"{name} must be a number that is {limits}, not {value!r}.")


def whole(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidOption(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)
