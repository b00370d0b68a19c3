"""Checks of the options that users pass, and the wording for names that a model does not have."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable

from gearline.errors import InvalidOption


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least


def checked_count(name: str, value: object, least: int = 1) -> int:
    if not is_count(value, least):
        wanted = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise InvalidOption(f"{name} must be {wanted}, not {value!r}.", option=name, given=value)
    return int(value)  # type: ignore[call-overload, no-any-return]


def optional_count(name: str, value: object, least: int = 1) -> int | None:
    return None if value is None else checked_count(name, value, least)


def checked_real(name: str, value: object, *, positive: bool = False, below: float = math.inf) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if 0 <= number < below and (number > 0 or not positive):
            return number
    limits = ("above 0" if positive else "at least 0") + (f" and below {below}" if below < math.inf else "")
    raise InvalidOption(f"{name} must be a number that is {limits}, not {value!r}.", option=name, given=value)


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if value not in (True, False):
            raise InvalidOption(f"{name} must be True or False, not {value!r}.", option=name, given=value)


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidOption(
            f"timeout must be a number of seconds that is not negative, or None, not {timeout!r}.",
            option="timeout",
            given=timeout,
        )


def nearest(name: object, known: Iterable[str], similarity: float = 0) -> list[str]:
    """Up to five of the known names, the most similar first."""
    import difflib  # slow to import, and only errors need it

    return difflib.get_close_matches(str(name), list(known), 5, similarity)


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown name, which offers a known one if any is close."""
    return f": did you mean {near[0]!r}?" if (near := nearest(name, known, 0.6)) else "."


def unknown_name(role: str, name: object, known: Iterable[str]) -> str:
    """A sentence that says that the model has no input, output, dim or variable of this name."""
    return f"The model has no {role} {name!r}{suggestion(name, known)}"


def unknown_in_option(option: str, name: str, known: Iterable[str]) -> InvalidOption:
    near = nearest(name, known)
    return InvalidOption(
        f"{option} names {name!r}, which this model does not have. The nearest are: {near}.",
        option=option,
        given=name,
        nearest=near,
    )
