"""The last phase of a run: jobs that cannot fail, which put new values in the place of inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gearline.graph.core import Value
from gearline.ops.base import Movement
from gearline.ops.elementwise import Map
from gearline.ops.multi_output import MultiOutput
from gearline.schedule.uses import Buffer
from gearline.schedule.views import View

if TYPE_CHECKING:
    from gearline.schedule.jobs import Job


def cannot_fail(job: Job) -> bool:
    return all(isinstance(node.op, Map | Movement | MultiOutput) for node in job.nodes)


def in_place(jobs: Sequence[Job], wanted: Mapping[Buffer, Buffer], kept: Collection[Buffer]) -> dict[Buffer, Buffer]:
    """Those of `wanted`, new buffer to old, that can be one and the same memory.

    `jobs` end the run, and none can fail. Buffers in `kept` are needed as they are, before the jobs or after them.
    """
    last_read = {buffer: time for time, job in enumerate(jobs) for buffer in job.use.reads}
    chosen = {}
    for time, job in enumerate(jobs):
        for _, target in job.results:
            if (old := wanted.get(new := target.buffer)) and target.is_whole and new not in kept and old not in kept:
                read = last_read.get(old, -1)
                if read < time or (read == time and old in job.aligned):
                    chosen[new] = old
    return chosen


def redirected(job: Job, buffers: Mapping[Buffer, Buffer]) -> Job:
    def moved(value: Value, view: View) -> tuple[Value, View]:
        return value, replace(view, buffer=buffers.get(view.buffer, view.buffer))

    operands = dict(moved(*item) for item in job.operands.items())
    return replace(job, operands=operands, results=tuple(moved(*item) for item in job.results))
