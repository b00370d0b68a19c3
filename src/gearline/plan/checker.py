"""Checks a memory plan by playing it through. It shares no reasoning with the planner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gearline.errors import InternalError
from gearline.plan.memory import Buffer, Use


def check_memory(uses: Sequence[Use], places: Mapping[Buffer, range]) -> None:
    """Raises if a step would read bytes that another buffer has overwritten. `places` gives each buffer's bytes."""

    def overlap(a: Buffer, b: Buffer) -> bool:
        return a is not b and max(places[a].start, places[b].start) < min(places[a].stop, places[b].stop)

    intact: set[Buffer] = set()
    written: set[Buffer] = set()
    for step, use in enumerate(uses):
        reads, writes = ([buffer for buffer in side if buffer in places] for side in (use.reads, use.writes))
        # A buffer that is written in parts must keep its earlier parts.
        if not intact.issuperset([*reads, *written.intersection(writes)]):
            raise InternalError(f"step {step} needs a buffer that was never written, or has been overwritten")
        for new in writes:
            for other in (*reads, *writes):
                if overlap(new, other) and not (other in use.replaces and places[new] == places[other]):
                    raise InternalError(f"step {step} writes over a buffer that it uses")
            intact = {old for old in intact if not overlap(new, old)} | {new}
        written.update(writes)
