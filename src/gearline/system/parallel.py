"""Shares out work that does not hold the GIL, such as copying and summing memory, among short-lived threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from gearline.system.budget import affordable_threads
from gearline.system.cpus import unpinned

Item = TypeVar("Item")

_MOST_THREADS = 8  # more would only wait for memory
_ITEMS_FOR_A_THREAD = 2


def for_each(items: Sequence[Item], work: Callable[[Item], object], threads: int) -> None:
    """Calls `work` once for each item, roughly in order, on this thread and up to `threads - 1` others."""
    waiting = list(reversed(items))
    failures: list[BaseException] = []

    def take() -> None:
        try:
            while not failures:
                try:
                    item = waiting.pop()
                except IndexError:
                    return
                work(item)
        except BaseException as error:
            failures.append(error)

    helpers = []
    with unpinned(), suppress(RuntimeError):  # the system may refuse a thread, and the caller can finish alone
        for _ in range(affordable_threads(min(threads, _MOST_THREADS, len(items) // _ITEMS_FOR_A_THREAD) - 1)):
            (helper := threading.Thread(target=take, name="gearline-helper")).start()
            helpers.append(helper)
    take()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
