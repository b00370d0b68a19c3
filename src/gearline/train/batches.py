"""Checks batches, stacks those of one loop, and fetches the next ones while a loop runs."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from gearline.graph.dtypes import Array
from gearline.program.record import Program
from gearline.runtime.feeds import Inputs
from gearline.runtime.shapes import bind_extents

Stack = dict[str, Array]  # for each input, a row for each step

_LARGEST_STACK = 64 << 20  # bytes, beyond which a loop ends early
_PATIENCE = 1.0  # seconds to wait for an iterator that is no longer wanted


class Batches:
    """Checks and stacks the inputs that users feed. The program takes each with one more axis, for the steps."""

    def __init__(self, program: Program, own: Collection[str]) -> None:
        self.slots = tuple(
            replace(x, shape=(x.shape or ())[1:], extents=(x.extents or ())[1:])
            for x in program.inputs
            if x.name not in own
        )
        self._inputs, self._ranges = Inputs(replace(program, inputs=self.slots)), program.ranges
        self._accepted: list[tuple[int, ...]] | None = None

    def checked(self, feeds: Mapping[str, Any]) -> list[Array]:
        arrays = self._inputs.arrays(feeds)
        if (shapes := [x.shape for x in arrays]) != self._accepted:
            bind_extents("Input", zip(self.slots, shapes, strict=True), self._ranges)
            self._accepted = shapes
        return arrays

    def single(self, feeds: Mapping[str, Any]) -> Stack:
        return {slot.name: x[None] for slot, x in zip(self.slots, self.checked(feeds), strict=True)}

    def stacks(self, batches: Iterator[Any], done: int, room: Callable[[int], int]) -> Iterator[tuple[Stack, int]]:
        """Copies batches of equal shapes into stacks, and gives each with its length.

        `room` says how many steps a loop may have that follows so many. An error comes after the batches before it.
        """
        rows: list[Array] = []
        count = capacity = 0

        def taken() -> Iterator[tuple[Stack, int]]:
            nonlocal count, done
            length, count, done = count, 0, done + count
            if length:
                yield {slot.name: x[:length] for slot, x in zip(self.slots, rows, strict=True)}, length

        try:
            for feeds in batches:
                arrays = self.checked(feeds)
                if [x.shape for x in arrays] != [x.shape[1:] for x in rows]:
                    yield from taken()
                if not count:
                    capacity = min(room(done), _LARGEST_STACK // (1 + sum(x.nbytes for x in arrays)) + 1)
                    rows = [np.empty((capacity, *x.shape), x.dtype) for x in arrays]
                for stack, x in zip(rows, arrays, strict=True):
                    stack[count] = x
                count += 1
                if count == capacity:
                    yield from taken()
        except Exception:
            yield from taken()
            raise
        yield from taken()


@contextmanager
def prefetched(items: Iterator[Any]) -> Iterator[Iterator[Any]]:
    """Gives the same items, while a thread makes each next one ahead of its use."""
    wishes, results = queue.SimpleQueue[bool](), queue.SimpleQueue[tuple[Any, BaseException | None]]()

    def fetch() -> None:
        while wishes.get():
            try:
                results.put((next(items), None))
            except BaseException as error:
                results.put((None, error))
                return

    def fetched() -> Iterator[Any]:
        while True:
            item, error = results.get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            wishes.put(True)
            yield item

    # A daemon, since the user's iterator may be waiting for something that never comes.
    thread = threading.Thread(target=fetch, name="gearline-batches", daemon=True)
    wishes.put(True)
    thread.start()
    try:
        yield fetched()
    finally:
        wishes.put(False)
        thread.join(_PATIENCE)
