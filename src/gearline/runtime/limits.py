"""The limits that callers set on runs: counts, time, and that somebody still waits for the result."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from contextvars import ContextVar

from gearline.errors import InvalidOption

# In a thread that runs for someone else: says whether they have gone away. A run asks after each time slice.
abandoned: ContextVar[Callable[[], bool] | None] = ContextVar("abandoned", default=None)


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidOption(f"timeout must be a number of seconds that is not negative, or None, not {timeout!r}.")


def checked_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        wanted = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise InvalidOption(f"{name} must be {wanted}, not {value!r}.")
    return int(value)


def checked_threads(threads: object) -> int | None:
    return None if threads is None else checked_count("threads", threads)


def stop_if_abandoned() -> None:
    if (is_abandoned := abandoned.get()) is not None and is_abandoned():
        from concurrent.futures import CancelledError  # slow to import, and loaded by now

        raise CancelledError("The run was stopped, since nobody waits for its result.")
