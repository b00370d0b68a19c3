"""Tells the Python code that works for a run when to stop: at the run's time limit, or when its caller has left."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextvars import ContextVar

from gearline.errors import Timeout

# When the run began, by `time.perf_counter`, and its limit in seconds.
limit: ContextVar[tuple[float, float] | None] = ContextVar("limit", default=None)
# Set in a thread that runs for someone else: says whether they have stopped waiting. A run asks after each time slice.
abandoned: ContextVar[Callable[[], bool] | None] = ContextVar("abandoned", default=None)


def stop_if_abandoned() -> None:
    if (is_abandoned := abandoned.get()) is not None and is_abandoned():
        from concurrent.futures import CancelledError  # slow to import, and loaded by now

        raise CancelledError("The run was stopped, since nobody waits for its result.")


def timed_out(timeout: float) -> Timeout:
    return Timeout(f"The run was stopped at its time limit of {timeout} s.", timeout=timeout)


def time_left() -> float | None:
    """The seconds left of the current `limit`, or None without one. Raises `Timeout` if there are none left."""
    return None if (current := limit.get()) is None else seconds_left(*current)


def seconds_left(started: float, timeout: float) -> float:
    if (left := timeout - (time.perf_counter() - started)) <= 0:
        raise timed_out(timeout)
    return left
