"""Gives stages their meaning: of the items that a pipeline has in flight, each stage holds one at a time, in order.

Each item is an ordinary run, on an instance and a thread of its own. A plan stops between its stages, and the run
waits there until all earlier items have moved on. So no value is ever handed from one instance to another.
"""

from __future__ import annotations

import itertools
import threading

_current = threading.local()


class Pipeline:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._stages: dict[int, int] = {}  # the stage that each item in flight holds or waits for, oldest first

    def admit(self) -> Ticket:
        """The next item's place in the queue. Later items wait for it, so it must be run or left."""
        with self._changed:
            number = next(self._numbers)
            self._stages[number] = 0
        return Ticket(self, number)

    def advance(self, number: int, stage: int) -> None:
        def is_free() -> bool:
            return all(held > stage for other, held in self._stages.items() if other < number)

        with self._changed:
            if number in self._stages:
                self._stages[number] = max(self._stages[number], stage)
                self._changed.notify_all()
                self._changed.wait_for(is_free)

    def remove(self, number: int) -> None:
        with self._changed:
            self._stages.pop(number, None)
            self._changed.notify_all()


class Ticket:
    """An item's way through a pipeline. Run the item inside `with ticket:`, which first waits for stage 0."""

    def __init__(self, pipeline: Pipeline, number: int) -> None:
        self._pipeline, self._number = pipeline, number

    def enter(self, stage: int) -> None:
        self._pipeline.advance(self._number, stage)

    def leave(self) -> None:
        """Lets later items pass. It may be called more than once, and for an item that never started."""
        self._pipeline.remove(self._number)

    def __enter__(self) -> None:
        try:
            self.enter(0)
        except BaseException:
            self.leave()
            raise
        _current.ticket = self

    def __exit__(self, *_: object) -> None:
        _current.ticket = None
        self.leave()


def reached(stage: int) -> None:
    """Answers `Status.STAGE`. A run that is no item of a pipeline goes straight on."""
    if ticket := getattr(_current, "ticket", None):
        ticket.enter(stage)
