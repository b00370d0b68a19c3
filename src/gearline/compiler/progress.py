"""Lets a caller watch the stages of the compiles that it starts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gearline.system.terminal import progress

Watcher = Callable[[str, int, int], None]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Calls `watcher(stage, done, total)` when a stage begins and as it goes on. The last stage is "done"."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextmanager
def shown(activity: str) -> Iterator[None]:
    """Shows the stages as a bar on a terminal, unless the caller watches them itself."""
    if _watcher.get():
        yield
        return
    with progress(activity) as watcher, watching(watcher):
        yield


def report(stage: str, done: int = 0, total: int = 1) -> None:
    if watcher := _watcher.get():
        watcher(stage, done, total)
