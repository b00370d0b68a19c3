"""Hands a run's time limit to the Python code that works for it, which may loop or start runs of its own."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gearline.errors import Timeout

_limit: ContextVar[tuple[float, float] | None] = ContextVar("limit", default=None)


@contextmanager
def limited(started: float, timeout: float | None) -> Iterator[None]:
    token = _limit.set(None if timeout is None else (started, timeout))
    try:
        yield
    finally:
        _limit.reset(token)


def time_left() -> float | None:
    """In seconds, or None without a limit. Raises `Timeout` if there is none left."""
    if (limit := _limit.get()) is None:
        return None
    started, timeout = limit
    if (left := timeout - (time.monotonic() - started)) <= 0:
        raise Timeout(f"The run was stopped at its time limit of {timeout} s.")
    return left
