"""The machine code that interprets a plan: shape arithmetic, branches, tasks and forks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gearline.codegen.values import Operand, Pointer, Val
from gearline.cpu.primitives import System
from gearline.cpu.threads import sharing, stream_loop, workers
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I32, I64
from gearline.program import abi
from gearline.program.abi import Context, Status
from gearline.program.opcodes import TOO_LARGE, ForkField, Opcode, Private, StreamState, TaskField
from gearline.target import Target

_STEPS = "gearline_steps"
_NEVER = (1 << 63) - 1


@functools.cache
def modules(target: Target, *, forks: bool) -> tuple[str, ...]:
    """The IR of all that an image holds besides its kernels. A plan without forks pays nothing for streams."""
    loops = _run(target), _Steps(target).build(forks), _help(target, forks), sharing.take(target)
    return *loops, workers.worker_loop(target), workers.invite(target), *(stream_loop.modules(target) if forks else ())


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


def _help(target: Target, forks: bool) -> str:
    k = System(target)
    context, slot = Pointer(k, "%context", I64), Val(k, "%slot", I64)
    if forks:
        stream_loop.help_streams(k, context, slot)
    with k.when(k.call(sharing.TAKE, I64, context, slot, context, k.constant(0, I64)) > 0):
        k.leave(1)
    k.leave(k.acquire(context + Private.ACTIVE) - 1)
    return k.text(abi.HELP, [str(context), str(slot)], returns=True)


class _Steps:
    """Builds the loop over a plan's steps."""

    def __init__(self, target: Target) -> None:
        self.k = k = System(target)
        self.context = Pointer(k, "%context", I64)
        # A run that pauses inside a step negates its position. Any other position cannot be carrying on with a task.
        given = self.context[Context.POSITION]
        self.position = k.variable(k.larger(given, 0 - given))
        with k.when(given >= 0):
            self.context[StreamState.RESUME] = 0
        self.plan = k.pointer(self.context[Context.PLAN], I32)
        self.slice_end = k.now() + self.context[Context.SLICE]
        self.context[Private.DEADLINE] = self.slice_end
        self.step = self.plan

    def number(self, field: Dim) -> Val:
        return self.step[field].to(I64)

    def register(self, field: Dim) -> Pointer:
        return self.context + self.k.index(self.number(field))

    def pause(self, status: Operand, detail: Operand = 0, *, inside: bool = False) -> None:
        self.context[Context.POSITION] = 0 - self.position.get() if inside else self.position.get()
        self.context[Context.DETAIL] = detail
        self.k.leave(self.k.value(status, I64))

    def pause_if_late(self) -> None:
        with self.k.when(self.k.now() > self.context[Private.DEADLINE]):
            self.pause(Status.SLICE_OVER)

    @contextmanager
    def case(self, code: Val, opcode: Opcode, length: int) -> Iterator[None]:
        with self.k.when(code.eq(opcode)):
            self.position += length
            yield

    def build(self, forks: bool) -> str:
        k = self.k

        def checked(operation: str, a: Val, b: Val) -> Val:
            result, overflowed = k.overflowing(operation, a, b)
            with k.when(overflowed):
                self.pause(Status.FAULT, TOO_LARGE)
            return result

        arithmetic: dict[Opcode, Callable[[Val, Val], Val]] = {
            Opcode.ADD: functools.partial(checked, "add"),
            Opcode.MUL: functools.partial(checked, "mul"),
            Opcode.FLOORDIV: k.floordiv,
            Opcode.MIN: k.smaller,
            Opcode.MAX: k.larger,
        }
        with k.forever():
            self.step = self.plan + k.index(self.position.get())
            code, register = self.number(0), self.register
            with k.when(code.eq(Opcode.TASK)):
                self.task()
            for opcode, compute in arithmetic.items():
                with self.case(code, opcode, 4):
                    register(1)[0] = compute(register(2)[0], register(3)[0])
            with self.case(code, Opcode.SELECT, 5):
                register(1)[0] = k.select(register(2)[0] >= 0, register(3)[0], register(4)[0])
            with self.case(code, Opcode.LOAD, 3):
                register(1)[0] = k.smaller(k.larger(k.words(register(2)[0])[0], -abi.LONGEST_AXIS), abi.LONGEST_AXIS)
            with self.case(code, Opcode.COPY, 4):
                k.call_void("memmove", k.words(register(1)[0]), k.words(register(2)[0]), register(3)[0])
            with self.case(code, Opcode.JUMP, 3), k.when(register(1)[0] < 0):
                backward = self.number(2) < self.position.get()
                self.position.set(self.number(2))
                with k.when(backward):
                    with k.when(self.context[Private.DEADLINE].eq(_NEVER)):  # a round that commits is whole at its end
                        self.context[Private.DEADLINE] = self.slice_end
                    self.pause_if_late()
            with self.case(code, Opcode.REQUIRE, 3), k.when(register(1)[0] < 0):
                self.pause(Status.FAULT, self.number(2))
            with self.case(code, Opcode.RESERVE, 4), k.when(register(1)[0] > register(2)[0]):
                self.pause(Status.NEED_MEMORY, self.number(3))
            with self.case(code, Opcode.PAUSE, 3):
                self.pause(self.number(1), self.number(2))
            with self.case(code, Opcode.COMMIT, 1):
                self.context[Private.DEADLINE] = _NEVER
            if forks:
                with self.case(code, Opcode.FORK, ForkField.STARTS):
                    self.position += self.number(ForkField.STREAMS)
                    stream_loop.fork(k, self.context, self.step)
                with k.when(code.eq(Opcode.JOIN)):
                    self.join()
        return k.text(_STEPS, [str(self.context)], returns=True)

    def task(self) -> None:
        k, zero = self.k, self.k.constant(0, I64)
        worker = sharing.Worker(k, self.context, zero, self.context, zero)
        with k.when(worker.lacks_permit(self.step)):
            self.pause(Status.SLICE_OVER)
        worker.work(worker.load(self.step))
        with k.when((check := worker.failed_check()).ne(0)):
            worker.trace_failure()
            self.pause(Status.FAULT, self.number(TaskField.FIRST_FAULT) + check - 1)
        with k.when(worker.is_paused()):
            self.pause(Status.SLICE_OVER, inside=True)
        self.position += sharing.task_length(self.step)
        self.pause_if_late()

    def join(self) -> None:
        """Runs the streams of a fork to their ends. A run that pauses among them comes back to this step."""
        status = self.k.call(stream_loop.JOIN, I64, self.context, self.number(1))
        with self.k.when(status.ne(Status.DONE)):
            self.pause(status, self.context[Context.DETAIL], inside=True)
        self.position.set(self.number(2))
