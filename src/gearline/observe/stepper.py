"""Runs a plan one task at a time, and shows observers the values that each task reads and writes.

The code, the memory plan and the chunks are those of any other run. Only streams differ: they take turns.
"""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gearline.errors import Error, Timeout
from gearline.observe.switch import Watched, switching
from gearline.program.abi import WORD, Context, Status, Trace
from gearline.program.debug_info import DebugInfo, Formula, Held, Work
from gearline.program.record import Program
from gearline.runtime.arrays import Array, dtype_named
from gearline.runtime.context import NoRoom
from gearline.runtime.instance import Instance
from gearline.system import memory
from gearline.system.fork import after_fork

P = TypeVar("P", bound="Probe")
T = TypeVar("T")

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
    """The values that a step reads and writes, by number. They are views of the run's memory: copy to keep."""

    step: Step
    reads: dict[int, Array]  # as they were before the step
    writes: dict[int, Array]
    lengths: Sequence[int]  # the value of each dim
    window: Callable[[int, Sequence[int]], Array]  # onto any value, by its number

    def tensor(self, array: Array, held: Held) -> Array | None:
        """The model's tensor `held`, cut from a value. None if lengths do not fit, which a later guard will find.

        Positions that the run has skipped as padding are masked, and hold zeros.
        """
        for kind, *operands in held.moves:
            if kind == "transpose":
                array = array.transpose(operands[0])
                continue
            if kind == "repad":
                tokens, packed = self.window(operands[0], self.lengths), array[0]
                array = np.ma.masked_array(np.zeros((*tokens.shape, *packed.shape[1:]), packed.dtype), True)
                array[tokens >= 0] = packed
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
    """Is told of the steps of one run."""

    def wants(self, step: Step) -> bool:
        return True

    def ran(self, sight: Sight) -> None:
        """Called after each step that it wants. An error raised here ends the run."""

    def failed(self, error: Exception, feeds: Mapping[str, Any], sight: Sight | None) -> None:
        """Called if the run fails. `sight` is of the step at fault, if a step was."""


class Probe(Observer):
    """Observes all runs of a model inside a `with` block. Its constructor takes a `Stepper` first."""

    @classmethod
    @contextmanager
    def observing(cls: type[P], watched: Watched, *arguments: object) -> Iterator[P]:
        """Makes a probe, and shows it the runs that start inside the block. Several may be on at once.

        The end of the block waits for those runs, unless Ctrl-C has ended it.
        """
        with switching:
            stepper = watched.hook or Stepper(watched.program)
            if not isinstance(stepper, Stepper):
                raise Error("The model is being profiled. End that `with` block first.")
            stepper.probes.append(probe := cls(stepper, *arguments))  # type: ignore[call-arg]
            watched.hook = stepper
        interrupted = False
        try:
            yield probe
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            with switching:
                stepper.probes.remove(probe)
                if not stepper.probes:
                    watched.hook = None
            try:
                if not interrupted:
                    stepper.wait_for(probe)
            finally:
                probe.finish()

    def observer(self, *, again: bool) -> Observer | None:
        """The observer for a run that starts, or that starts `again` in this thread because a cache had to grow."""
        return self

    def retract(self) -> None:
        """Called when this thread's run stops because a cache must grow. It may start again after the block's end."""

    def finish(self) -> None:
        """Called when the `with` block ends."""


class Stepper:
    """A `RunHook` that makes runs go one task at a time, under the observers of its `probes`."""

    def __init__(self, program: Program) -> None:
        self.debug_info = DebugInfo.unpack(program.contents)
        self.steps = steps_of(program, self.debug_info)
        self.probes: list[Probe] = []
        self._has_streams = any(task.stream for task in program.tasks)
        self._thread = threading.local()
        self._restart()
        after_fork(self._restart)

    def _restart(self) -> None:
        self._changed = threading.Condition()
        self._in_flight: dict[int, list[Probe]] = {}  # by thread, the probes that observe its run

    def wait_for(self, probe: Probe) -> None:
        """Waits until no other thread's run is observed by a probe that has left `probes`."""
        own = threading.get_ident()
        with self._changed:
            self._changed.wait_for(
                lambda: all(thread == own or probe not in x for thread, x in self._in_flight.items())
            )

    def __call__(self, instance: Instance, feeds: Mapping[str, Any], run: Callable[[], T]) -> T:
        again, self._thread.again = getattr(self._thread, "again", False), False
        thread = threading.get_ident()
        try:
            with self._changed:
                observers = {probe: each for probe in self.probes.copy() if (each := probe.observer(again=again))}
                self._in_flight[thread] = list(observers)
            try:
                return self._observed(instance, feeds, run, list(observers.values()))
            except NoRoom:
                self._thread.again = True
                for probe in observers:
                    probe.retract()
                raise
        finally:
            with self._changed:
                self._in_flight.pop(thread, None)
                self._changed.notify_all()

    def _observed(
        self, instance: Instance, feeds: Mapping[str, Any], run: Callable[[], T], observers: Sequence[Observer]
    ) -> T:
        words, resume, pool = instance.words, instance.resume, instance.words[Context.POOL]
        walk = _Walk(self, observers, instance)
        try:
            if observers:
                instance.resume, words[Context.TRACE] = walk.resume, memory.buffer_address(walk.trace)
                if self._has_streams:  # a thread on another stream could pause the run again and again
                    words[Context.POOL] = 0
            return run()
        except NoRoom:
            raise
        except Exception as error:
            for observer in observers:
                observer.failed(error, feeds, None if isinstance(error, Timeout) else walk.suspect)
            raise
        finally:
            instance.resume, words[Context.TRACE], words[Context.POOL] = resume, 0, pool

    def named_tensor(self, sight: Sight, number: int, array: Array) -> tuple[str, Array]:
        """The model's tensor that is all of a value, with its name; or else the value as the kernel has it."""
        for held in self.debug_info.values[number].holds:
            if (tensor := sight.tensor(array, held)) is not None and np.ma.count(tensor) == array.size:
                return held.name, tensor
        return "", array


class _Walk:
    """Steps through one run. Its `resume` replaces the instance's, and permits one task in each call."""

    def __init__(self, stepper: Stepper, observers: Sequence[Observer], instance: Instance) -> None:
        self._debug_info, self._steps, self._observers = stepper.debug_info, stepper.steps, observers
        self._words, self._run = instance.words, instance.resume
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
        """The values that a step is about to read, or None if no observer wants the step."""
        if not any(observer.wants(step) for observer in self._observers):
            return None
        lengths, values = self._current_lengths(), self._debug_info.values
        reads = {number: self._window(number, lengths) for number in step.work.reads}
        if step.number < len(self._debug_info.tasks):
            targets = [self._window(number, lengths) for number in step.work.writes]
            for number, array in reads.items():
                if values[number].buffer >= 0 and any(np.may_share_memory(array, target) for target in targets):
                    reads[number] = array.copy()
        return Sight(step, reads, {}, lengths, self._window)

    def _copied(self, sight: Sight) -> Sight:
        values = self._debug_info.values
        reads = {number: x if values[number].buffer < 0 else x.copy() for number, x in sight.reads.items()}
        return Sight(sight.step, reads, {}, sight.lengths, self._window)

    def _report(self, before: Sight) -> None:
        step, lengths = before.step, self._current_lengths()
        sight = Sight(
            step, before.reads, {n: self._window(n, lengths) for n in step.work.writes}, lengths, self._window
        )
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
