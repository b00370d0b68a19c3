"""Lays out the weight pool: a ring buffer through which weights pass, so that a mapped file need not stay resident.

Each job that reads weights gets a slot of the ring, which prefetch tasks fill ahead of it. `overlap.py` puts those
tasks among the jobs, and `runtime/weight_pool.py` says which pages they may then let go.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gearline.graph import dims
from gearline.schedule.uses import Buffer


@dataclass(frozen=True)
class Slot:
    place: range
    overwrites: tuple[int, ...]  # earlier slots, whose consumers must have ended before this one is filled


def ring(sizes: Sequence[int], capacity: int) -> list[Slot]:
    """Places slots of these sizes end to end, wrapping to 0. They are filled in order, so each is overwritten once."""
    slots: list[Slot] = []
    intact: list[int] = []
    for size in sizes:
        assert size <= capacity
        start = slots[-1].place.stop if slots and slots[-1].place.stop + size <= capacity else 0
        lost = {n for n in intact if slots[n].place.start < start + size and start < slots[n].place.stop}
        intact = [*(n for n in intact if n not in lost), len(slots)]
        slots.append(Slot(range(start, start + size), tuple(sorted(lost))))
    return slots


@dataclass(frozen=True)
class Fetch:
    """Copies neighbouring constants from the weights into the pool."""

    source: int
    target: int
    buffer: Buffer


def fetched_bytes(fetches: Sequence[Fetch]) -> int:
    """How much of the weights these copy. They overlap where jobs share a constant."""
    total = end = 0
    for start, size in sorted((fetch.source, dims.static(fetch.buffer.size)) for fetch in fetches):
        total, end = total + max(start + size - max(start, end), 0), max(end, start + size)
    return total


def slot_contents(offsets: Mapping[Buffer, int], start: int) -> tuple[dict[Buffer, int], list[Fetch]]:
    """Where in the pool each of a job's constants goes, and the fewest copies that bring them there."""
    pooled: dict[Buffer, int] = {}
    fetches: list[Fetch] = []
    for buffer in sorted(offsets, key=offsets.__getitem__):
        size = dims.static(buffer.padded)
        if fetches and fetches[-1].source + fetches[-1].buffer.size == offsets[buffer]:
            fetches[-1] = replace(fetches[-1], buffer=Buffer(fetches[-1].buffer.size + size))
        else:
            fetches.append(Fetch(offsets[buffer], start, Buffer(size)))
        pooled[buffer], start = start, start + size
    return pooled, fetches
