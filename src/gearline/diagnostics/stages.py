"""Times the stages of a compile."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from gearline.compiler.progress import Watcher, watching


@contextmanager
def compile_times(also: Watcher | None = None) -> Iterator[dict[str, float]]:
    """Gives a dict that fills with the seconds of each stage and pass of the compiles inside the block.

    `also` hears of each stage too, since a compile has only one watcher.
    """
    seconds: dict[str, float] = {}
    current, since = "done", 0.0

    def note(stage: str, done: int, total: int) -> None:
        nonlocal current, since
        now = time.perf_counter()
        if current != "done":
            seconds[current] = seconds.get(current, 0.0) + now - since
        current, since = stage, now
        if also:
            also(stage, done, total)

    with watching(note):
        yield seconds
