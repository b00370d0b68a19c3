"""When a run must stop: at its time limit, or once nobody waits for its result."""

from __future__ import annotations

import threading
from contextvars import ContextVar

from gearline.errors import InvalidOption, Timeout

# In a thread that runs for someone else: set when they have gone away. The run looks at it after each time slice.
abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidOption(f"timeout must be a number of seconds that is not negative, or None, not {timeout!r}.")


def timed_out(timeout: float) -> Timeout:
    return Timeout(f"The run was stopped at its time limit of {timeout} s.")


def stop_if_abandoned() -> None:
    if (event := abandoned.get()) is not None and event.is_set():
        from concurrent.futures import CancelledError  # slow to import, and loaded by now

        raise CancelledError("The run was stopped, since nobody waits for its result.")
