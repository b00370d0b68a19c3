"""Collects the timestamps that the task loop writes in a traced run."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.program.abi import WORD, Context, Trace
from gearline.program.record import Program
from gearline.runtime.arrays import Array
from gearline.runtime.instance import Instance
from gearline.system import memory

MOST_EVENTS = 1 << 19  # in one run; only the pages in use are ever touched


@dataclass(frozen=True)
class RunTrace:
    """The events of one run. Times are ns of CLOCK_MONOTONIC, and host calls are numbered on from the tasks."""

    start: int
    end: int
    events: Array  # a row for each: task, slot, start, end
    work: Array  # a row for each task: the flops and the bytes of its last call
    dropped: int  # events for which there was no room


class Tracer:
    """A `RunHook` that appends a trace of each run to `runs`."""

    def __init__(self, program: Program, runs: list[RunTrace]) -> None:
        self._tasks, self._runs = program.tasks, runs
        self._registers = np.array([(task.flops, task.traffic) for task in self._tasks], np.int64).reshape(-1, 2)
        self._spare: list[memoryview] = []

    def __call__(self, instance: Instance, feeds: object, run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        trace = self._empty_trace()
        host_calls: list[tuple[int, int, int]] = []
        try:
            instance.words[Context.TRACE], instance.host_log = memory.buffer_address(trace), host_calls
            start = time.perf_counter_ns()
            results = run()
            end = time.perf_counter_ns()
        finally:
            instance.words[Context.TRACE], instance.host_log = 0, None
        work = np.asarray(instance.words)[self._registers]

        kept = min(trace[Trace.COUNT], trace[Trace.CAPACITY])
        native = np.asarray(trace)[Trace.EVENTS :].reshape(-1, Trace.EVENT_WORDS)[:kept]
        host = np.array([(len(self._tasks) + site, 0, *times) for site, *times in host_calls], np.int64)
        events = np.concatenate([native, host.reshape(-1, Trace.EVENT_WORDS)])
        events = events[events[:, 2].argsort(kind="stable")]
        self._runs.append(RunTrace(start, end, events, work, trace[Trace.COUNT] - kept))
        self._spare.append(trace)
        return results

    def _empty_trace(self) -> memoryview:
        try:
            trace = self._spare.pop()
        except IndexError:
            trace = memory.allocate((Trace.EVENTS + MOST_EVENTS * Trace.EVENT_WORDS) * WORD).cast("q")
        trace[Trace.COUNT], trace[Trace.CAPACITY] = 0, MOST_EVENTS
        return trace
