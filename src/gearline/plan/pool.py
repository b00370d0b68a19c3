"""Lays out the weight pool: a ring buffer that holds each task's weights shortly before and while it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Slot:
    place: range
    overwrites: tuple[int, ...]  # earlier slots, whose consumers must have ended before this one is filled


def ring(sizes: Sequence[int], capacity: int) -> list[Slot]:
    """Places slots end to end, wrapping to 0. They are filled in order, so each is overwritten only once."""
    slots: list[Slot] = []
    intact: list[int] = []
    for size in sizes:
        assert size <= capacity
        start = slots[-1].place.stop if slots and slots[-1].place.stop + size <= capacity else 0
        lost = {n for n in intact if slots[n].place.start < start + size and start < slots[n].place.stop}
        intact = [*(n for n in intact if n not in lost), len(slots)]
        slots.append(Slot(range(start, start + size), tuple(sorted(lost))))
    return slots
