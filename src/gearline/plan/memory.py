"""The static memory plan: which buffers share bytes.

Sizes are symbolic, so the plan is an order and not a list of offsets. Buffers are packed once, at typical sizes, and
each remembers those that lie directly beneath it while it lives. At any other sizes, a buffer starts where the highest
of those ends, which can never overlap.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.program.abi import ALIGNMENT

Number = TypeVar("Number")


@dataclass(eq=False)
class Buffer:
    """Memory for one or more values."""

    size: Dim  # in bytes

    @functools.cached_property
    def padded(self) -> Dim:
        return dims.round_up(self.size, ALIGNMENT)


@dataclass(frozen=True)
class Use:
    """What one step touches. Its only write may take the place of a buffer in `replaces`, if that is dead after it."""

    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...] = ()
    replaces: tuple[Buffer, ...] = ()


@dataclass(frozen=True)
class Layout:
    beneath: dict[Buffer, tuple[Buffer, ...]]  # from the bottom up
    heirs: dict[Buffer, Buffer]  # buffers that take over the place of another

    def offsets(
        self,
        size: Callable[[Dim], Number],
        add: Callable[[Number, Number], Number],
        largest: Callable[[Iterable[Number]], Number],
    ) -> tuple[dict[Buffer, Number], Number]:
        """Each buffer's offset and the bytes they need together, in any arithmetic: numbers, or a plan's registers."""
        starts: dict[Buffer, Number] = {}
        ends: dict[Buffer, Number] = {}
        for buffer, beneath in self.beneath.items():
            starts[buffer] = largest(ends[other] for other in beneath)
            ends[buffer] = add(starts[buffer], size(buffer.padded))
        return starts | {heir: starts[first] for heir, first in self.heirs.items()}, largest(ends.values())


def lay_out(uses: Sequence[Use], buffers: Collection[Buffer]) -> Layout:
    """Plans `buffers`, which must be dead before the first use and after the last."""
    lives: dict[Buffer, range] = {}
    for time, use in enumerate(uses):
        for buffer in (*use.reads, *use.writes):
            if buffer in buffers:
                lives[buffer] = range(lives[buffer].start if buffer in lives else time, time + 1)

    heirs: dict[Buffer, Buffer] = {}
    for time, use in enumerate(uses):
        for old in use.replaces:
            new, first = use.writes[0], heirs.get(old, old)
            if first in lives and new in lives and lives[first].stop - 1 == time == lives[new].start:
                heirs[new], lives[first] = first, range(lives[first].start, lives.pop(new).stop)

    typical = functools.cache(dims.typical)
    places: dict[Buffer, int] = {}
    taken: list[set[tuple[int, int]]] = [set() for _ in uses]
    born: list[set[tuple[int, int]]] = [set() for _ in uses]
    for buffer in sorted(lives, key=lambda buffer: -typical(buffer.padded)):
        size, start = max(typical(buffer.padded), 1), 0
        # Whatever lives at the same time is there at this buffer's birth, or is born during its life.
        for low, high in sorted(taken[lives[buffer].start].union(*(born[time] for time in lives[buffer]))):
            if start + size <= low:
                break
            start = max(start, high)
        places[buffer] = start
        born[lives[buffer].start].add((start, start + size))
        for time in lives[buffer]:
            taken[time].add((start, start + size))

    top: dict[int, Buffer] = {}
    beneath = {}
    for buffer in sorted(places, key=places.__getitem__):
        beneath[buffer] = tuple(dict.fromkeys(top[time] for time in lives[buffer] if time in top))
        top.update(dict.fromkeys(lives[buffer], buffer))
    return Layout(beneath, heirs)
