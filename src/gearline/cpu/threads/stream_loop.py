"""The machine code that runs several streams at once. Only images whose plans fork have it.

Between a fork and its join, each stream's steps are on a lane. A lane belongs to no thread. Any thread claims one that
can go on, follows it until it must wait for an event, and lets go of it again. So nobody ever blocks on an event, and
one thread can finish all lanes alone. Tasks are numbered in an order in which they could all run, so the lane with the
lowest number next can always go on: there is no deadlock.

A lane's event is one counter, the number of the last task that signalled. It only grows, so all signals of a lane share
it, and nobody can miss one.

To stop, a thread lowers `LIMIT`, and each lane *retires* before the first step with a higher number. A pause lowers it
below all. A fault lowers it to the task at fault, so the run reports the fault that a single stream would meet first.
"""

from __future__ import annotations

from collections.abc import Iterator

from gearline.codegen.builder import Argument
from gearline.codegen.values import Operand, Pointer, Val
from gearline.cpu.primitives import System
from gearline.cpu.threads.sharing import TAKE, Post, has_team, invite, task_length
from gearline.graph.dtypes import I32, I64
from gearline.program import abi
from gearline.program.abi import Context, Status
from gearline.program.opcodes import EventField, ForkField, Lane, Private, Step, TaskField
from gearline.target import Target

JOIN = "gearline_join"
_ADVANCE = "gearline_advance"
_PAUSED, _NO_LIMIT = -1, 1 << 62


def modules(target: Target) -> list[str]:
    return [_Advance(target).build(), _join(target)]


def _lane(k: System, context: Pointer, number: Val) -> Pointer:
    """Lane 0 is the one that the plan uses outside forks."""
    return context + k.index(k.select(number.eq(0), 0, context[Private.MORE_LANES] + (number - 1) * Lane.WORDS))


def _lanes(k: System, context: Pointer, count: Val, first: Operand = 0) -> Iterator[tuple[Val, Pointer]]:
    """A loop over the lanes' numbers and addresses. Threads that start at different ones seldom meet."""
    for distance in k.loop(k.index(count)):
        number = (k.integer(distance) + first) % count
        yield number, _lane(k, context, number)


def fork(k: System, context: Pointer, step: Pointer) -> None:
    """Puts the lanes at their starts. They stay closed until the join."""
    context[Private.FAULTED] = _NO_LIMIT
    for number, lane in _lanes(k, context, step[ForkField.LANES].to(I64)):
        lane[Lane.SAVED] = step[ForkField.STARTS + k.index(number)].to(I64)
        lane[Lane.EVENT] = lane[Lane.TASK] = -1
        lane[Lane.RESUME] = 0


def help_lanes(k: System, context: Pointer, seat: Val) -> None:
    """Returns 1 from the function if there is a fork and something to do in it: a lane's steps before its chunks."""
    count = k.acquire(context + Private.LANES)
    for name in (_ADVANCE, TAKE):
        for number, lane in _lanes(k, context, count, seat):
            with k.when(k.call(name, I64, context, seat, lane, number) > 0):
                k.leave(1)


def _wake(k: System, context: Pointer) -> None:
    with k.when(has_team(k, context)):
        invite(k, context, k.smaller(context[Context.THREADS], context[Private.LANES]))


def _join(target: Target) -> str:
    """Opens the lanes and works until all have retired. Gives DONE, SLICE_OVER, or FAULT with its DETAIL set."""
    k = System(target)
    context, count = Pointer(k, "%context", I64), Val(k, "%count", I64)
    context[Private.LIMIT] = context[Private.FAULTED]
    context[Private.OPEN] = 0
    for _, lane in _lanes(k, context, count):
        context[Private.OPEN] += lane[Lane.SAVED].ne(0).to(I64)
    k.release(context + Private.LANES, count)
    for _, lane in _lanes(k, context, count):
        position, lane[Lane.SAVED] = lane[Lane.SAVED], 0
        k.release(lane + Lane.NEXT, position)
    _wake(k, context)

    spins = k.variable(k.constant(0, I64))
    with k.forever() as stop:
        with k.when(k.acquire(context + Private.OPEN).eq(0)):
            stop()
        spins.set(k.select(k.call(abi.HELP, I64, context, k.constant(0, I64)) > 0, 0, spins.get() + 1))
        k.spin(spins.get())
    k.release(context + Private.LANES, 0)

    with k.when(context[Private.LIMIT].eq(_PAUSED)):
        k.leave(Status.SLICE_OVER)
    for _, lane in _lanes(k, context, count):
        with k.when(lane[Lane.TASK].eq(context[Private.FAULTED])):
            context[Context.DETAIL] = lane[Lane.FAULT]
            context[Lane.ARGUMENTS + Argument.VALUE] = lane[Lane.ARGUMENTS + Argument.VALUE]  # where messages look
            k.leave(Status.FAULT)
    k.leave(Status.DONE)
    return k.text(JOIN, [str(context), str(count)], returns=True)


class _Advance:
    """Builds the function that follows a lane as far as it can go, and says whether it could."""

    def __init__(self, target: Target) -> None:
        self.k = k = System(target)
        self.context, self.lane = Pointer(k, "%context", I64), Pointer(k, "%lane", I64)
        self.post = Post(k, self.context, Val(k, "%seat", I64), self.lane, Val(k, "%number", I64))
        self.plan = k.pointer(self.context[Context.PLAN], I32)

    def is_blocked(self, step: Pointer) -> Val:
        def early() -> Val:
            other = _lane(self.k, self.context, step[EventField.LANE].to(I64))
            return self.k.acquire(other + Lane.EVENT) < step[EventField.AWAITED].to(I64)

        return self.k.choose(step[0].eq(Step.WAIT), early, lambda: self.k.less(0, 0))

    def is_barred(self, step: Pointer) -> Val:
        return step[TaskField.NUMBER].to(I64) > self.k.acquire(self.context + Private.LIMIT)

    def retire(self, position: Operand) -> None:
        """After this the run may return, so nothing more is touched."""
        self.lane[Lane.SAVED] = position
        self.k.fetch_add(self.context + Private.CLAIMED, -1)
        self.k.fetch_add(self.context + Private.OPEN, -1)
        self.k.leave(1)

    def build(self) -> str:
        k, context, lane = self.k, self.context, self.lane
        start = k.acquire(lane + Lane.NEXT)
        with k.when(start.eq(0)):
            k.leave(0)
        step = self.plan + k.index(start)
        with k.when(self.is_blocked(step) & ~self.is_barred(step)):
            k.leave(0)
        with k.when(~k.replace(lane + Lane.NEXT, start, 0)):
            k.leave(0)
        k.fetch_add(context + Private.CLAIMED, 1)
        self.post.adopt_float_mode()

        position = k.variable(start)
        with k.forever():
            step = self.plan + k.index(position.get())
            code = step[0]
            with k.when(code.eq(Step.END)):
                self.retire(0)
            with k.when(self.is_barred(step)):
                self.retire(position)
            with k.when(self.is_blocked(step)):
                k.fetch_add(context + Private.CLAIMED, -1)
                k.release(lane + Lane.NEXT, position)
                k.leave(1)
            with k.when(code.eq(Step.TASK)):
                with k.when(self.post.lacks_permit(step)):
                    k.lower(context + Private.LIMIT, _PAUSED)
                    self.retire(position)
                self.task(step, position.get())
            with k.when(code.eq(Step.SIGNAL)):
                k.release(lane + Lane.EVENT, step[EventField.NUMBER].to(I64))
                _wake(k, context)
            position += k.choose(
                code.eq(Step.TASK), lambda: task_length(step), lambda: k.constant(len(EventField) + 1, I64)
            )
        return k.text(
            _ADVANCE, [str(context), str(self.post.seat), str(lane), str(self.post.lane_number)], returns=True
        )

    def task(self, step: Pointer, position: Val) -> None:
        """Sharing costs more than a small task, so it starts only when some thread has no lane to follow."""
        k, context, post = self.k, self.context, self.post
        post.work(post.load(step), lambda: k.acquire(context + Private.CLAIMED) < context[Context.THREADS])
        with k.when((check := post.failed_check()).ne(0)):
            post.trace_failure()
            self.lane[Lane.FAULT] = step[TaskField.FIRST_FAULT].to(I64) + check - 1
            for word in (Private.FAULTED, Private.LIMIT):
                k.lower(context + word, self.lane[Lane.TASK])
            self.retire(0)
        with k.when(k.now() > context[Private.DEADLINE]):
            k.lower(context + Private.LIMIT, _PAUSED)
        with k.when(post.is_paused()):
            k.lower(context + Private.LIMIT, _PAUSED)
            self.retire(position)
