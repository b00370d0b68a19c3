"""Runs a plan one task at a time, and shows observers the values that each task reads and writes.

The code, the memory plan and the chunks are those of any other run. Only streams differ: they take turns.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gearline.errors import Timeout
from gearline.program.abi import WORD, Context, Status, Trace
from gearline.program.debug_info import DebugInfo, Formula, Held, Work
from gearline.program.record import Program
from gearline.runtime.arrays import Array, dtype_named
from gearline.runtime.executor import Executor
from gearline.runtime.limits import check_timeout
from gearline.system import memory

_NONE = -1
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "floordiv": lambda a, b: a // (b or 1),  # a divisor of 0 is one that no step has bound yet
    "min": min,
    "max": max,
    "select": lambda test, a, b: a if test >= 0 else b,
    "broadcast": lambda *lengths: next((length for length in lengths if length != 1), 1),
}


@dataclass(frozen=True)
class Step:
    """A task or a host call. Host calls are numbered on from the tasks, and last come the ends of runs."""

    number: int
    nodes: tuple[str, ...]
    work: Work


def steps_of(program: Program, debug_info: DebugInfo) -> list[Step]:
    nodes = [
        *(task.nodes for task in program.tasks),
        *(call.nodes for call in program.host_calls),
        *[()] * len(debug_info.ends),
    ]
    works = [*debug_info.tasks, *debug_info.host_calls, *debug_info.ends]
    return [Step(number, *pair) for number, pair in enumerate(zip(nodes, works, strict=True))]


@dataclass(frozen=True)
class Sight:
    """A step's values, by their numbers. They are windows on the run's memory: copy what is to be kept."""

    step: Step
    reads: dict[int, Array]  # as they were before the step
    writes: dict[int, Array]
    lengths: Sequence[int]  # the value of each dim

    def tensor(self, array: Array, held: Held) -> Array | None:
        """In the model's own layout. None if the lengths do not fit, which a later guard is about to find."""
        for kind, *operands in held.moves:
            if kind == "transpose":
                array = array.transpose(operands[0])
                continue
            if kind == "decode":
                array = np.asarray((array.astype(np.float32) - operands[1]) * operands[0])
                continue
            *place, shape = ([self.lengths[dim] for dim in operand] for operand in operands)
            if kind == "slice":
                onwards: Any = *(slice(start, None, step or 1) for start, step in zip(*place, strict=True)), ...
                kept: Any = *map(slice, shape), ...
                array = array[onwards][kept]
            if array.size != math.prod(shape) or min(shape, default=0) < 0:
                return None
            array = array.reshape(shape)
        return array


class Observer:
    """Follows one run."""

    def wants(self, step: Step) -> bool:
        return True

    def ran(self, sight: Sight) -> None:
        """An error raised here ends the run."""

    def failed(self, error: Exception, sight: Sight | None) -> None:
        """`sight` is of the step at fault, if a step was."""


class Stepper:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.debug_info = DebugInfo.unpack(executor.program.contents)
        self.steps = steps_of(executor.program, self.debug_info)
        self._has_streams = any(task.stream for task in executor.program.tasks)

    def run(
        self,
        observers: Sequence[Observer],
        feeds: Mapping[str, Any],
        out: Mapping[str, Array] | None,
        timeout: float | None,
        workspace: object = None,
    ) -> dict[str, Any]:
        check_timeout(timeout)
        with self._executor.borrowed() as instance:
            words, resume, pool = instance.words, instance.resume, instance.words[Context.POOL]
            walk = _Walk(self, observers, words, resume)
            try:
                instance.resume, words[Context.TRACE] = walk.resume, memory.buffer_address(walk.trace)
                if self._has_streams:  # a thread on another stream could pause the run again and again
                    words[Context.POOL] = 0
                return instance.run(feeds, out, timeout, workspace)
            except Exception as error:
                for observer in observers:
                    observer.failed(error, None if isinstance(error, Timeout) else walk.suspect)
                raise
            finally:
                instance.resume, words[Context.TRACE], words[Context.POOL] = resume, 0, pool


class _Walk:
    """One run. `resume` stands in for the image's `run`, and returns to the run loop as often as that would or more."""

    def __init__(
        self, stepper: Stepper, observers: Sequence[Observer], words: memoryview, run: Callable[[ctypes.c_void_p], int]
    ) -> None:
        self._debug_info, self._steps, self._observers = stepper.debug_info, stepper.steps, observers
        self._words, self._run = words, run
        self.trace = memoryview(bytearray(Trace.EVENTS * WORD)).cast("q")  # with room for no events: only counted
        self.trace[Trace.PERMIT] = _NONE
        self.suspect: Sight | None = None  # the step to blame if the run fails now
        self._waiting: Step | None = None
        self._host_call: Sight | None = None
        self._registers = [dim[1] for dim in self._debug_info.dims if isinstance(dim, list) and dim[0] == "register"]
        self._lengths = functools.lru_cache(1)(self._evaluate)

    def resume(self, context: ctypes.c_void_p) -> int:
        words, trace = self._words, self.trace
        if call := self._host_call:
            self._host_call = self.suspect = None
            self._report(call)
        task, self._waiting = self._waiting, None
        before = self._look(task) if task else None
        trace[Trace.PERMIT] = task.number + 1 if task else _NONE
        trace[Trace.COUNT] = trace[Trace.FAILED] = trace[Trace.WAITING] = 0
        usual, words[Context.SLICE] = words[Context.SLICE], -1
        try:
            status = self._run(context)
        finally:
            words[Context.SLICE] = usual
        if trace[Trace.WAITING]:
            self._waiting = self._steps[trace[Trace.WAITING] - 1]
        if trace[Trace.FAILED]:  # other streams may do earlier tasks before the run says so
            self.suspect = before and self._copied(before)
        elif before and trace[Trace.COUNT]:
            self._report(before)
        if status == Status.HOST_CALL:
            call = self._look(self._steps[len(self._debug_info.tasks) + words[Context.DETAIL]])
            self._host_call = self.suspect = call and self._copied(call)
        elif status == Status.DONE:
            stops = self._debug_info.stops
            if end := self._look(self._steps[stops.index(words[Context.POSITION]) - len(stops)]):
                self._report(end)
        return status

    def _look(self, step: Step) -> Sight | None:
        """At a step that is about to run."""
        if not any(observer.wants(step) for observer in self._observers):
            return None
        lengths, values = self._current_lengths(), self._debug_info.values
        reads = {number: self._window(number, lengths) for number in step.work.reads}
        if step.number < len(self._debug_info.tasks):
            targets = [self._window(number, lengths) for number in step.work.writes]
            for number, array in reads.items():
                if values[number].buffer >= 0 and any(np.may_share_memory(array, target) for target in targets):
                    reads[number] = array.copy()
        return Sight(step, reads, {}, lengths)

    def _copied(self, sight: Sight) -> Sight:
        values = self._debug_info.values
        reads = {number: x if values[number].buffer < 0 else x.copy() for number, x in sight.reads.items()}
        return Sight(sight.step, reads, {}, sight.lengths)

    def _report(self, before: Sight) -> None:
        step, lengths = before.step, self._current_lengths()
        sight = Sight(step, before.reads, {n: self._window(n, lengths) for n in step.work.writes}, lengths)
        earlier, self.suspect = self.suspect, sight
        for observer in self._observers:
            if observer.wants(step):
                observer.ran(sight)
        self.suspect = earlier

    def _current_lengths(self) -> list[int]:
        return self._lengths(tuple(self._words[register] for register in self._registers))

    def _evaluate(self, _symbols: tuple[int, ...]) -> list[int]:
        lengths: list[int] = []

        def value(formula: Formula) -> int:
            if isinstance(formula, int):
                return formula
            kind, *operands = formula
            if kind == "register":
                return int(self._words[operands[0]])
            if kind == "sum":
                return sum(factor * math.prod(lengths[dim] for dim in dims) for factor, *dims in operands)
            return _FUNCTIONS[kind](*(lengths[dim] for dim in operands))

        for formula in self._debug_info.dims:
            lengths.append(value(formula))
        return lengths

    def _window(self, number: int, lengths: Sequence[int]) -> Array:
        value = self._debug_info.values[number]
        dtype, shape = dtype_named(value.dtype), [max(lengths[dim], 0) for dim in value.shape]
        if 0 in shape:
            return np.empty(shape, dtype)
        strides = [lengths[dim] * dtype.itemsize for dim in value.strides]
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        below, above = -sum(n for n in reaches if n < 0), sum(n for n in reaches if n > 0) + dtype.itemsize
        first = self._words[value.base] + self._words[value.offset] + lengths[value.start] * dtype.itemsize
        span = memoryview((ctypes.c_char * (below + above)).from_address(first - below)).toreadonly()
        return np.ndarray(shape, dtype, span, below, strides)
