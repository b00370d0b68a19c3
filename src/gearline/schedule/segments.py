"""Cuts a graph's schedule into segments.

A segment is a run of tasks whose sizes follow from the symbols bound so far, so it ends at a node that binds more.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from gearline.graph.core import Node
from gearline.ops.control import If, Loop
from gearline.ops.symbols import Require
from gearline.schedule.jobs import Call, Job, Schedule
from gearline.schedule.uses import Buffer, Use


@dataclass(frozen=True)
class Segment:
    guards: tuple[Node, ...]
    jobs: tuple[Job, ...]
    end: Call | None
    uses: tuple[Use, ...]  # of the jobs, and then of what comes after them
    local: frozenset[Buffer]
    lasting: tuple[Buffer, ...]  # first written here, and needed later
    commit: int  # how many jobs come before the first that overwrites an input, which cannot be undone


def segments(schedule: Schedule, given: Collection[Buffer]) -> list[Segment]:
    """Cuts a schedule, and sorts each segment's buffers by lifetime. The plan does not own those in `given`."""
    runs: list[list[Job | Call]] = [[]]
    for step in schedule.steps:
        runs[-1].append(step)
        if isinstance(step, Call) and not _is_guard(step):
            runs.append([])
    uses = [[step.use for step in run if not _is_guard(step)] for run in runs]
    uses[-1].append(Use(tuple(view.buffer for view in schedule.outputs if view)))
    last = {buffer: n for n, run in enumerate(uses) for use in run for buffer in (*use.reads, *use.writes)}
    inputs = {view.buffer for view in schedule.inputs if view}
    result, seen = [], {*given, *inputs}  # jobs may write to inputs
    for n, run in enumerate(runs):
        calls = [step for step in run if isinstance(step, Call)]
        end = calls.pop() if n + 1 < len(runs) else None
        # The segments of a subgraph use the shared region too, and its results may be views of its inputs.
        passed = end.use.reads if end and isinstance(end.node.op, If | Loop) else ()
        born = list(dict.fromkeys(buffer for use in uses[n] for buffer in use.writes if buffer not in seen))
        seen.update(born)
        lasting = tuple(buffer for buffer in born if last[buffer] > n or buffer in passed)
        jobs, guards = tuple(step for step in run if isinstance(step, Job)), tuple(call.node for call in calls)
        commit = next((i for i, job in enumerate(jobs) if _overwrites(job, inputs)), len(jobs))
        local = frozenset(born).difference(lasting)
        result.append(Segment(guards, jobs, end, tuple(uses[n]), local, lasting, commit))
    return result


def _is_guard(step: Job | Call) -> bool:
    return isinstance(step, Call) and isinstance(step.node.op, Require)


def _overwrites(job: Job, buffers: Collection[Buffer]) -> bool:
    return any(view.buffer in buffers and view.is_whole for _, view in job.results)
