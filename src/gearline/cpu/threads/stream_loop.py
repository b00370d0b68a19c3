"""The machine code that runs several streams at once. Only images whose plans fork have it.

Between a fork and its join, each stream has a `StreamState`, which belongs to no thread. Any thread *claims* a stream
that can go on, runs its steps until it must wait for an event, and releases it again. So no thread blocks on an event,
and one thread can finish all streams alone. Tasks are numbered in an order in which they could all run, so the stream
whose next task has the lowest number can always go on: there is no deadlock.

A stream's event is one counter, the number of its last task that signalled. It only grows, so no signal is missed.

To stop, a thread lowers `LIMIT`, and each stream *retires* (saves its position and closes) before the first step with a
higher number. A pause lowers it below all. A fault lowers it to the task at fault, so the run reports the fault that a
single stream would meet first.
"""

from __future__ import annotations

from collections.abc import Iterator

from gearline.codegen.builder import Argument
from gearline.codegen.values import Operand, Pointer, Val
from gearline.cpu.primitives import System
from gearline.cpu.threads.sharing import TAKE, Worker, has_pool, invite, task_length
from gearline.graph.dtypes import I32, I64
from gearline.program import abi
from gearline.program.abi import Context, Status
from gearline.program.opcodes import EventField, ForkField, Opcode, Private, StreamState, TaskField
from gearline.target import Target

JOIN = "gearline_join"
_ADVANCE = "gearline_advance"
_PAUSED, _NO_LIMIT = -1, 1 << 62


def modules(target: Target) -> list[str]:
    return [_Advance(target).build(), _join(target)]


def _stream(k: System, context: Pointer, number: Val) -> Pointer:
    """The address of a stream's state. Stream 0 is the one that the plan uses outside forks."""
    return context + k.index(
        k.select(number.eq(0), 0, context[Private.MORE_STREAMS] + (number - 1) * StreamState.WORDS)
    )


def _streams(k: System, context: Pointer, count: Val, first: Operand = 0) -> Iterator[tuple[Val, Pointer]]:
    """A loop over the streams' numbers and addresses. Threads that start at different ones seldom meet."""
    for distance in k.loop(k.index(count)):
        number = (k.integer(distance) + first) % count
        yield number, _stream(k, context, number)


def fork(k: System, context: Pointer, step: Pointer) -> None:
    """Sets each stream to its first step. None runs until the join opens them."""
    context[Private.FAULTED] = _NO_LIMIT
    for number, stream in _streams(k, context, step[ForkField.STREAMS].to(I64)):
        stream[StreamState.SAVED] = step[ForkField.STARTS + k.index(number)].to(I64)
        stream[StreamState.EVENT] = stream[StreamState.TASK] = -1
        stream[StreamState.RESUME] = 0


def help_streams(k: System, context: Pointer, slot: Val) -> None:
    """Advances a stream if one can go on, or else helps with a task's chunks. Returns 1 from the caller if it did."""
    count = k.acquire(context + Private.STREAMS)
    for name in (_ADVANCE, TAKE):
        for number, stream in _streams(k, context, count, slot):
            with k.when(k.call(name, I64, context, slot, stream, number) > 0):
                k.leave(1)


def _wake(k: System, context: Pointer) -> None:
    with k.when(has_pool(k, context)):
        invite(k, context, k.smaller(context[Context.THREADS], context[Private.STREAMS]))


def _join(target: Target) -> str:
    """Opens the streams and works until all have retired. Gives DONE, SLICE_OVER, or FAULT with its DETAIL set."""
    k = System(target)
    context, count = Pointer(k, "%context", I64), Val(k, "%count", I64)
    context[Private.LIMIT] = context[Private.FAULTED]
    context[Private.OPEN] = 0
    for _, stream in _streams(k, context, count):
        context[Private.OPEN] += stream[StreamState.SAVED].ne(0).to(I64)
    k.release(context + Private.STREAMS, count)
    for _, stream in _streams(k, context, count):
        position, stream[StreamState.SAVED] = stream[StreamState.SAVED], 0
        k.release(stream + StreamState.NEXT, position)
    _wake(k, context)

    spins = k.variable(k.constant(0, I64))
    with k.forever() as stop:
        with k.when(k.acquire(context + Private.OPEN).eq(0)):
            stop()
        spins.set(k.select(k.call(abi.HELP, I64, context, k.constant(0, I64)) > 0, 0, spins.get() + 1))
        k.spin(spins.get())
    k.release(context + Private.STREAMS, 0)

    with k.when(context[Private.LIMIT].eq(_PAUSED)):
        k.leave(Status.SLICE_OVER)
    for _, stream in _streams(k, context, count):
        with k.when(stream[StreamState.TASK].eq(context[Private.FAULTED])):
            context[Context.DETAIL] = stream[StreamState.FAULT]
            context[StreamState.ARGUMENTS + Argument.VALUE] = stream[
                StreamState.ARGUMENTS + Argument.VALUE
            ]  # where messages look
            k.leave(Status.FAULT)
    k.leave(Status.DONE)
    return k.text(JOIN, [str(context), str(count)], returns=True)


class _Advance:
    """Builds the function that claims a stream, runs it as far as it can go, and says whether it did."""

    def __init__(self, target: Target) -> None:
        self.k = k = System(target)
        self.context, self.stream = Pointer(k, "%context", I64), Pointer(k, "%stream", I64)
        self.worker = Worker(k, self.context, Val(k, "%slot", I64), self.stream, Val(k, "%number", I64))
        self.plan = k.pointer(self.context[Context.PLAN], I32)

    def is_blocked(self, step: Pointer) -> Val:
        def early() -> Val:
            other = _stream(self.k, self.context, step[EventField.STREAM].to(I64))
            return self.k.acquire(other + StreamState.EVENT) < step[EventField.AWAITED].to(I64)

        return self.k.choose(step[0].eq(Opcode.WAIT), early, lambda: self.k.less(0, 0))

    def is_barred(self, step: Pointer) -> Val:
        return step[TaskField.NUMBER].to(I64) > self.k.acquire(self.context + Private.LIMIT)

    def retire(self, position: Operand) -> None:
        """Saves the stream's position and closes it. After this the run may return, so nothing more is touched."""
        self.stream[StreamState.SAVED] = position
        self.k.fetch_add(self.context + Private.CLAIMED, -1)
        self.k.fetch_add(self.context + Private.OPEN, -1)
        self.k.leave(1)

    def build(self) -> str:
        k, context, stream = self.k, self.context, self.stream
        start = k.acquire(stream + StreamState.NEXT)
        with k.when(start.eq(0)):
            k.leave(0)
        step = self.plan + k.index(start)
        with k.when(self.is_blocked(step) & ~self.is_barred(step)):
            k.leave(0)
        with k.when(~k.replace(stream + StreamState.NEXT, start, 0)):
            k.leave(0)
        k.fetch_add(context + Private.CLAIMED, 1)
        self.worker.adopt_float_mode()

        position = k.variable(start)
        with k.forever():
            step = self.plan + k.index(position.get())
            code = step[0]
            with k.when(code.eq(Opcode.END)):
                self.retire(0)
            with k.when(self.is_barred(step)):
                self.retire(position)
            with k.when(self.is_blocked(step)):
                k.fetch_add(context + Private.CLAIMED, -1)
                k.release(stream + StreamState.NEXT, position)
                k.leave(1)
            with k.when(code.eq(Opcode.TASK)):
                with k.when(self.worker.lacks_permit(step)):
                    k.lower(context + Private.LIMIT, _PAUSED)
                    self.retire(position)
                self.task(step, position.get())
            with k.when(code.eq(Opcode.SIGNAL)):
                k.release(stream + StreamState.EVENT, step[EventField.NUMBER].to(I64))
                _wake(k, context)
            position += k.choose(
                code.eq(Opcode.TASK), lambda: task_length(step), lambda: k.constant(len(EventField) + 1, I64)
            )
        return k.text(
            _ADVANCE, [str(context), str(self.worker.slot), str(stream), str(self.worker.stream_number)], returns=True
        )

    def task(self, step: Pointer, position: Val) -> None:
        """Runs a task. Sharing costs more than a small task, so chunks are shared only if some thread has no stream."""
        k, context, worker = self.k, self.context, self.worker
        worker.work(worker.load(step), lambda: k.acquire(context + Private.CLAIMED) < context[Context.THREADS])
        with k.when((check := worker.failed_check()).ne(0)):
            worker.trace_failure()
            self.stream[StreamState.FAULT] = step[TaskField.FIRST_FAULT].to(I64) + check - 1
            for word in (Private.FAULTED, Private.LIMIT):
                k.lower(context + word, self.stream[StreamState.TASK])
            self.retire(0)
        with k.when(k.now() > context[Private.DEADLINE]):
            k.lower(context + Private.LIMIT, _PAUSED)
        with k.when(worker.is_paused()):
            k.lower(context + Private.LIMIT, _PAUSED)
            self.retire(position)
