"""A profile that knows the phases of a training step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gearline.observe.profile import Profile
from gearline.ops.differentiate import BACKWARD
from gearline.train.buckets import ALL_REDUCE
from gearline.train.step import UPDATE

_PHASES = {"": "forward", BACKWARD: "backward", ALL_REDUCE: "all-reduce", UPDATE: "update"}


def _phase(nodes: Sequence[str]) -> str:
    """A task's phase: that of its first node, which is its heaviest."""
    return next(phase for end, phase in reversed(_PHASES.items()) if "".join(nodes[:1]).endswith(end))


class StepProfile(Profile):
    """A profile in which each run is one loop of training steps."""

    @property
    def phases(self) -> dict[str, float]:
        """The seconds of a run in each phase. Of an all-reduce, only what the backward pass does not hide counts."""
        seconds = dict.fromkeys(_PHASES.values(), 0.0)
        for row in self.rows:
            seconds[_phase(row.nodes)] += row.seconds
        return seconds

    def summary(self) -> str:
        parts = ", ".join(f"{phase} {seconds * 1e3:.3f} ms" for phase, seconds in self.phases.items())
        return super().summary() + (f" By phase: {parts}." if self.runs else "")

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"phases": self.phases}

    def _trace_events(self) -> list[dict[str, Any]]:
        events = super()._trace_events()
        for details in (event.get("args", {}) for event in events):
            if "nodes" in details:
                details["phase"] = _phase(details["nodes"])
        return events
