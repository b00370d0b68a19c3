"""The machine code that reads a plan: shape arithmetic, branches, and tasks shared among threads.

A task's chunks are dealt out to the seats in runs, so that a thread works on neighbouring data. A thread takes chunks
from the front of its own run, and then from the back of the others'. The task ends when its chunks are done, whoever
did them, so the calling thread can finish alone. While a thread holds a chunk the task cannot end, which is why it
may read the task's arguments without a lock.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gearline.codegen.builder import Argument
from gearline.codegen.system import System
from gearline.codegen.values import Operand, Pointer, Val
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I32, I64
from gearline.kernels import team
from gearline.program import abi
from gearline.program.abi import Context, Seat, Status, Trace
from gearline.program.steps import RANGE, TOO_LARGE, Private, Step, TaskField
from gearline.target import Target

_HALF = 1 << 32
_STEPS = "gearline_steps"


@functools.cache
def modules(target: Target) -> tuple[str, ...]:
    """The IR of all that an image holds besides its kernels."""
    return _run(target), _Steps(target).build(), _help(target), team.worker(target), team.invite(target)


def _run(target: Target) -> str:
    k = System(target)
    context = Pointer(k, "%context", I64)
    callers_mode = k.float_mode()
    k.set_float_mode(context[Private.FLOAT_MODE])
    k.release(context + Private.ACTIVE, 1)
    status = k.call(_STEPS, I64, context)
    k.release(context + Private.ACTIVE, 0)
    k.set_float_mode(callers_mode)
    k.leave(status)
    return k.text(abi.RUN, [str(context)], returns=True)


def _seat(k: System, context: Pointer, number: Dim) -> Pointer:
    return k.words(context[Context.SEATS]) + number * Seat.WORDS


def _do_chunk(k: System, context: Pointer, chunk: Val, seat: Val) -> None:
    scratch = k.words(context[Private.SCRATCH] + seat * context[Private.SCRATCH_STRIDE])
    k.call_address(context[Private.KERNEL], [context + Private.ARGUMENTS, chunk, scratch])


def _traced_time(k: System, context: Pointer) -> Val:
    return k.choose(context[Context.TRACE].ne(0), k.now, lambda: k.constant(0, I64))


def _trace(k: System, context: Pointer, seat: Val, start: Val) -> None:
    with k.when((address := context[Context.TRACE]).ne(0)):
        trace = k.words(address)
        count = k.fetch_add(trace + Trace.COUNT, 1)
        with k.when(count < trace[Trace.CAPACITY]):
            for field, value in enumerate([context[Private.TASK], seat, start, k.now()]):
                trace[Trace.EVENTS + k.index(count) * Trace.EVENT_WORDS + field] = value


def _help(target: Target) -> str:
    k = System(target)
    context, seat = Pointer(k, "%context", I64), Val(k, "%seat", I64)
    done, start, threads = k.variable(k.constant(0, I64)), k.variable(k.constant(0, I64)), context[Context.THREADS]
    for distance in k.loop(k.index(threads)):
        other, own = seat + k.integer(distance), k.integer(distance).eq(0)
        word = _seat(k, context, k.index(k.select(other < threads, other, other - threads))) + RANGE
        with k.forever() as stop:
            run = k.acquire(word)
            front, end = run & (_HALF - 1), run >> 32
            with k.when(front >= end):
                stop()
            with k.when(k.replace(word, run, k.select(own, run + 1, run - _HALF))):
                with k.when(done.get().eq(0)):
                    start.set(_traced_time(k, context))
                    with k.when(seat.ne(0)):
                        k.set_float_mode(context[Private.FLOAT_MODE])
                _do_chunk(k, context, k.select(own, front, end - 1), seat)
                done += 1
    with k.when(done.get() > 0):
        _trace(k, context, seat, start.get())
        k.fetch_add(context + Private.DONE, done)
        k.leave(1)
    k.leave(k.acquire(context + Private.ACTIVE) - 1)
    return k.text(abi.HELP, [str(context), str(seat)], returns=True)


class _Steps:
    """Builds the loop over a plan's steps."""

    def __init__(self, target: Target) -> None:
        self.k = k = System(target)
        self.context = Pointer(k, "%context", I64)
        self.position = k.variable(self.context[Context.POSITION])
        self.plan = k.pointer(self.context[Context.PLAN], I32)
        self.deadline = k.now() + self.context[Context.SLICE]
        self.step = self.plan

    def number(self, field: Dim) -> Val:
        return self.step[field].to(I64)

    def register(self, field: Dim) -> Pointer:
        return self.context + self.k.index(self.number(field))

    def pause(self, status: Operand, detail: Operand = 0) -> None:
        self.context[Context.POSITION] = self.position
        self.context[Context.DETAIL] = detail
        self.k.leave(self.k.value(status, I64))

    def pause_if_late(self) -> None:
        with self.k.when(self.k.now() > self.deadline):
            self.pause(Status.SLICE_OVER)

    @contextmanager
    def case(self, code: Val, step: Step, length: int) -> Iterator[None]:
        with self.k.when(code.eq(step)):
            self.position += length
            yield

    def build(self) -> str:
        k = self.k

        def checked(operation: str, a: Val, b: Val) -> Val:
            result, overflowed = k.overflowing(operation, a, b)
            with k.when(overflowed):
                self.pause(Status.FAULT, TOO_LARGE)
            return result

        arithmetic: dict[Step, Callable[[Val, Val], Val]] = {
            Step.ADD: functools.partial(checked, "add"),
            Step.MUL: functools.partial(checked, "mul"),
            Step.FLOORDIV: k.floordiv,
            Step.MIN: k.smaller,
            Step.MAX: k.larger,
        }
        with k.forever():
            self.step = self.plan + k.index(self.position.get())
            code, register = self.number(0), self.register
            with self.case(code, Step.TASK, TaskField.ARGUMENTS):
                self.task()
            for step, compute in arithmetic.items():
                with self.case(code, step, 4):
                    register(1)[0] = compute(register(2)[0], register(3)[0])
            with self.case(code, Step.SELECT, 5):
                register(1)[0] = k.select(register(2)[0] >= 0, register(3)[0], register(4)[0])
            with self.case(code, Step.LOAD, 3):
                register(1)[0] = k.smaller(k.larger(k.words(register(2)[0])[0], -abi.LONGEST_AXIS), abi.LONGEST_AXIS)
            with self.case(code, Step.COPY, 4):
                k.call_void("memmove", k.words(register(1)[0]), k.words(register(2)[0]), register(3)[0])
            with self.case(code, Step.JUMP, 3), k.when(register(1)[0] < 0):
                backward = self.number(2) < self.position.get()
                self.position.set(self.number(2))
                with k.when(backward):
                    self.pause_if_late()
            with self.case(code, Step.REQUIRE, 3), k.when(register(1)[0] < 0):
                self.pause(Status.FAULT, self.number(2))
            with self.case(code, Step.RESERVE, 4), k.when(register(1)[0] > register(2)[0]):
                self.pause(Status.NEED_MEMORY, self.number(3))
            with self.case(code, Step.PAUSE, 3):
                self.pause(self.number(1), self.number(2))
        return k.text(_STEPS, [str(self.context)], returns=True)

    def task(self) -> None:
        k, context = self.k, self.context
        arguments, count = context + Private.ARGUMENTS, self.number(TaskField.COUNT)
        self.position += 2 * count
        for i in k.loop(k.index(count)):
            base, offset = (self.register(TaskField.ARGUMENTS + 2 * i + half)[0] for half in (0, 1))
            arguments[Argument.FIRST + i] = base + offset
        arguments[Argument.CHECK] = 0
        context[Private.KERNEL] = context[Context.IMAGE] + self.number(TaskField.KERNEL)
        context[Private.TASK] = self.number(TaskField.NUMBER)
        chunks, caller = self.register(TaskField.CHUNKS)[0], k.constant(0, I64)
        shared = (chunks > 1) & (chunks < _HALF // 2) & (context[Context.THREADS] > 1) & context[Context.TEAM].ne(0)
        with k.when(shared):
            self.share(chunks)
        with k.when(~shared):
            start = _traced_time(k, context)
            for chunk in k.loop(k.index(chunks)):
                _do_chunk(k, context, k.integer(chunk), caller)
            _trace(k, context, caller, start)
        with k.when((check := arguments[Argument.CHECK]).ne(0)):
            self.pause(Status.FAULT, self.number(TaskField.FIRST_FAULT) + check - 1)
        self.pause_if_late()

    def share(self, chunks: Val) -> None:
        k, context = self.k, self.context
        seats = k.smaller(context[Context.THREADS], chunks)
        context[Private.DONE] = 0
        for number in k.loop(k.index(seats)):
            front, end = (k.integer(n) * chunks / seats for n in (number, number + 1))
            k.release(_seat(k, context, number) + RANGE, front | end << 32)
        for number in k.loop(1, k.index(seats)):
            seat = _seat(k, context, number)
            with k.when(k.acquire(seat + Seat.TAKEN).eq(0)):
                k.call_address(context[Context.INVITE], [k.words(context[Context.TEAM]), seat])
        k.call(abi.HELP, I64, context, k.constant(0, I64))
        spins = k.variable(k.constant(0, I64))
        with k.forever() as stop:
            with k.when(k.acquire(context + Private.DONE).eq(chunks)):
                stop()
            spins += 1
            k.spin(spins.get())
