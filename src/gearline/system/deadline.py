"""Hands a run's time limit to the Python code that works for it, which may loop or start runs of its own."""

from __future__ import annotations

import time
from contextvars import ContextVar

from gearline.errors import Timeout

# When the run began, by `time.monotonic`, and its limit in seconds.
limit: ContextVar[tuple[float, float] | None] = ContextVar("limit", default=None)


def timed_out(timeout: float) -> Timeout:
    return Timeout(f"The run was stopped at its time limit of {timeout} s.")


def time_left() -> float | None:
    """In seconds, or None without a limit. Raises `Timeout` if there is none left."""
    if (current := limit.get()) is None:
        return None
    started, timeout = current
    if (left := timeout - (time.monotonic() - started)) <= 0:
        raise timed_out(timeout)
    return left
