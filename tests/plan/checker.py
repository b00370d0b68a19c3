"""Checks a memory plan by playing it through. It shares no reasoning with the planner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gearline.errors import InternalError
from gearline.plan.streams import Order
from gearline.schedule.uses import Buffer, Use


def check_memory(uses: Sequence[Use], places: Mapping[Buffer, range]) -> None:
    """Raises if a step would read bytes that another buffer has overwritten. `places` gives each buffer's bytes."""
    intact: set[Buffer] = set()
    written: set[Buffer] = set()
    for step, use in enumerate(uses):
        reads, writes = ([buffer for buffer in side if buffer in places] for side in (use.reads, use.writes))
        # A buffer that is written in parts must keep its earlier parts.
        if not intact.issuperset([*reads, *written.intersection(writes)]):
            raise InternalError(f"step {step} needs a buffer that was never written, or has been overwritten")
        for new in writes:
            for other in (*reads, *writes):
                if _overlap(new, other, places) and not (other in use.replaces and places[new] == places[other]):
                    raise InternalError(f"step {step} writes over a buffer that it uses")
            intact = {old for old in intact if not _overlap(new, old, places)} | {new}
        written.update(writes)


def check_streams(uses: Sequence[Use], order: Order, places: Mapping[Buffer, range]) -> None:
    """Raises if the streams could deadlock, or do anything but what the steps do one after another.

    Uses beyond those that `order` covers come after the last join. Buffers without a place have bytes of their own.
    """
    check_memory(uses, places)
    past: list[set[int]] = []
    for step in range(len(uses)):
        joins = [*order.joins, *range(len(order.streams), len(uses))]
        direct = set(range(max((join for join in joins if join <= step), default=0)))
        if step < len(order.streams):
            if any(other >= step for other in order.waits[step]):
                raise InternalError(f"step {step} waits for one that may be waiting for it")
            direct.update(order.waits[step], (n for n in range(step) if order.streams[n] == order.streams[step]))
        past.append(direct.union(*(past[other] for other in direct)))
        for other in set(range(step)) - past[step]:
            if _collide(uses[step], uses[other], places) or _collide(uses[other], uses[step], places):
                raise InternalError(f"steps {other} and {step} touch the same bytes, and no event orders them")


def _collide(writer: Use, other: Use, places: Mapping[Buffer, range]) -> bool:
    shared = other.reads if writer.in_part and other.in_part else (*other.reads, *other.writes)
    return any(
        a in shared
        or any(a in places and b in places and _overlap(a, b, places) for b in (*other.reads, *other.writes))
        for a in writer.writes
    )


def _overlap(a: Buffer, b: Buffer, places: Mapping[Buffer, range]) -> bool:
    return a is not b and max(places[a].start, places[b].start) < min(places[a].stop, places[b].stop)
