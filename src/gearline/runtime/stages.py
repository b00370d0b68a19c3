"""Pipelining: of the items that are in flight, each stage of a model holds one at a time, in order.

Each item is an ordinary run, on an instance and a thread of its own. A plan stops between its stages, and the run
waits there until all earlier items have moved on. So no value is ever handed from one instance to another.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_current = threading.local()  # `advance` moves this thread's item on


class Pipeline:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._stages: dict[int, int] = {}  # the stage that each item in flight holds or waits for, oldest first

    def admit(self) -> int:
        """Numbers the next item. Later items wait for it, so it must be run or removed."""
        with self._changed:
            number = next(self._numbers)
            self._stages[number] = 0
        return number

    def advance(self, number: int, stage: int) -> None:
        def is_free() -> bool:
            return all(held > stage for other, held in self._stages.items() if other < number)

        with self._changed:
            if number in self._stages:
                self._stages[number] = max(self._stages[number], stage)
                self._changed.notify_all()
                self._changed.wait_for(is_free)

    def remove(self, number: int) -> None:
        """Lets later items pass. It may be called more than once, and for an item that never started."""
        with self._changed:
            self._stages.pop(number, None)
            self._changed.notify_all()

    def run(self, number: int, work: Callable[[], T]) -> T:
        """Does an item's work, which waits before each stage, the first included."""
        try:
            self.advance(number, 0)
            _current.advance = functools.partial(self.advance, number)
            return work()
        finally:
            _current.advance = None
            self.remove(number)


def reached(stage: int) -> None:
    """Answers `Status.STAGE`. A run that is no item of a pipeline goes straight on."""
    if advance := getattr(_current, "advance", None):
        advance(stage)
