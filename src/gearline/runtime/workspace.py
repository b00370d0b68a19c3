"""Lets a run use a buffer of the caller's as its work memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from gearline.errors import Busy, InvalidInput
from gearline.program.abi import ALIGNMENT
from gearline.program.record import Region
from gearline.runtime.arrays import Array, address_of
from gearline.system.fork import after_fork

# What `malloc` gives. Kernels need no more than their elements' own alignment, but are faster at `ALIGNMENT`.
_LEAST_ALIGNMENT = 16

_lent: dict[int, Array] = {}  # the workspaces of all runs in flight, by id
after_fork(_lent.clear)


class Workspace:
    """Answers the memory requests that come before a run's first task, end to end from the caller's buffer.

    Those follow from the inputs' shapes. Later ones depend on values, and are left to the instance's own memory.
    """

    def __init__(self, memory: Array, requests: tuple[Region, ...], words: memoryview) -> None:
        self._memory, self._requests, self._words = memory, requests, words
        self._start = -address_of(memory) % ALIGNMENT
        self._end = 0  # counted from the start
        self._sizes: dict[int, int] = {}  # by address register
        self._is_planned = False

    def provide(self, region: Region) -> bool:
        """Answers a request for memory, if it is one for the workspace. No task runs before `fits` has agreed."""
        words, size = self._words, self._words[region.size]
        if not self._is_planned and not region.keep and size >= 0:
            offset = self._end + -self._end % ALIGNMENT
            self._end, self._sizes[region.address] = offset + size, size
            words[region.address] = address_of(self._memory) + self._start + min(offset, self._memory.size)
        elif not 0 <= size <= self._sizes.get(region.address, -1):
            if self._sizes.pop(region.address, None) is not None:
                self._take_back(region.address)
            return False
        words[region.capacity] = self._sizes[region.address]
        return True

    def fits(self) -> bool:
        """Whether the run may go on to its first task. If not, it must start again, with the padding given up."""
        if self._end > self._memory.size:
            raise InvalidInput(
                f"These inputs need a workspace of {self._end:,} bytes, but it has {self._memory.size:,}. "
                "`gearline.workspace_bytes` and `model.info.arena_bytes` give the size."
            )
        self._is_planned = not self._end or self._start + self._end <= self._memory.size
        if not self._is_planned:
            self._start = self._end = 0
            self._sizes.clear()
            self._take_back()
        return self._is_planned

    def _take_back(self, address: int | None = None) -> None:
        for request in self._requests:
            if address in (None, request.address):
                self._words[request.capacity] = 0

    @classmethod
    @contextmanager
    def lent(
        cls, buffer: object, others: Mapping[str, Array], requests: tuple[Region, ...], words: memoryview
    ) -> Iterator[Workspace]:
        """Checks a buffer against `others`, the run's inputs and `out`, and uses it until the block ends."""
        memory = _as_bytes(buffer)
        for subject, array in others.items():
            if np.may_share_memory(memory, array):
                raise InvalidInput(f"The workspace overlaps {subject}. Give it memory of its own.")
        workspace = cls(memory, requests, words)
        try:
            _lent[id(workspace)] = memory  # first, so that of two runs that race at least one sees the other
            if any(other is not memory and np.may_share_memory(memory, other) for other in _lent.copy().values()):
                raise Busy("Another run is using this workspace. Wait for it, or give each caller its own.")
            workspace._take_back()
            yield workspace
        finally:
            workspace._take_back()
            _lent.pop(id(workspace), None)


def _as_bytes(buffer: Any) -> Array:
    try:
        if isinstance(buffer, np.ndarray) and buffer.dtype.hasobject:
            raise TypeError("it holds Python objects")
        memory = np.frombuffer(buffer, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise InvalidInput(
            f"The workspace must be a contiguous buffer, such as np.empty(size, np.uint8), and this "
            f"{type(buffer).__name__} is not: {error}."
        ) from None
    if not memory.flags.writeable:
        raise InvalidInput("The workspace must be writable, and this one is read-only.")
    if memory.size and address_of(memory) % _LEAST_ALIGNMENT:
        raise InvalidInput(f"The workspace must start at a multiple of {_LEAST_ALIGNMENT} bytes, as np.empty makes it.")
    return memory
