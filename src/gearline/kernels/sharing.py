"""The machine code that starts a task, and shares its chunks among threads.

A task's chunks are dealt out to the seats in runs, so that a thread works on neighbouring data. A thread takes chunks
from the front of its own run, and then from the back of the others'. The task ends when its chunks are done, whoever
did them, so one thread can finish alone. While a thread holds a chunk the task cannot end, which is why it may read
the task's arguments without a lock.
"""

from __future__ import annotations

from dataclasses import dataclass

from gearline.codegen.builder import Argument
from gearline.codegen.system import System
from gearline.codegen.values import Pointer, Val
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I64
from gearline.program.abi import Context, Seat, Team, Trace
from gearline.program.steps import RANGES, Lane, Private, TaskField
from gearline.target import Target

TAKE = "gearline_take"
_HALF = 1 << 32


@dataclass(frozen=True)
class Post:
    """A thread at work on a lane, which holds one task at a time."""

    k: System
    context: Pointer
    seat: Val
    lane: Pointer
    lane_number: Val

    def load(self, step: Pointer) -> Val:
        """Makes the task at `step` the lane's, and gives the number of its chunks."""
        k, context, arguments = self.k, self.context, self.lane + Lane.ARGUMENTS

        def register(field: Dim) -> Val:
            return context[k.index(step[field].to(I64))]

        for i in k.loop(k.index(step[TaskField.COUNT].to(I64))):
            base, offset = (register(TaskField.ARGUMENTS + 2 * i + half) for half in (0, 1))
            arguments[Argument.FIRST + i] = base + offset
        arguments[Argument.CHECK] = 0
        self.lane[Lane.KERNEL] = context[Context.IMAGE] + step[TaskField.KERNEL].to(I64)
        self.lane[Lane.TASK] = step[TaskField.NUMBER].to(I64)
        return register(TaskField.CHUNKS)

    def do_chunk(self, chunk: Val) -> None:
        scratch = self.k.words(self.context[Private.SCRATCH] + self.seat * self.context[Private.SCRATCH_STRIDE])
        self.k.call_address(self.lane[Lane.KERNEL], [self.lane + Lane.ARGUMENTS, chunk, scratch])

    def failed_check(self) -> Val:
        """One more than its number, or 0."""
        return self.lane[Lane.ARGUMENTS + Argument.CHECK]

    def lacks_permit(self, step: Pointer) -> Val:
        """Whether a run that goes one task at a time must stop before the task at `step`. If so, the trace says it."""
        k = self.k

        def ask() -> Val:
            trace, name = k.words(self.context[Context.TRACE]), step[TaskField.NUMBER].to(I64) + 1
            lacks = trace[Trace.PERMIT].ne(0) & trace[Trace.PERMIT].ne(name)
            with k.when(lacks):
                trace[Trace.WAITING] = name
            return lacks

        return k.choose(self.context[Context.TRACE].ne(0), ask, lambda: k.less(0, 0))

    def trace_failure(self) -> None:
        with self.k.when((address := self.context[Context.TRACE]).ne(0)):
            self.k.words(address)[Trace.FAILED] = self.lane[Lane.TASK] + 1

    def can_share(self, first: Val, chunks: Val) -> Val:
        return (chunks - first > 1) & (chunks < _HALF // 2) & has_team(self.k, self.context)

    def share(self, first: Val, chunks: Val) -> None:
        """Returns when the chunks from `first` on are done."""
        k, context, left = self.k, self.context, chunks - first
        seats = k.smaller(context[Context.THREADS], left)
        self.lane[Lane.DONE] = 0
        for number in k.loop(k.index(seats)):
            front, end = (first + k.integer(n) * left / seats for n in (number, number + 1))
            k.release(self.range_of(number), front | end << 32)
        invite(k, context, seats)
        k.call(TAKE, I64, context, self.seat, self.lane, self.lane_number)
        spins = k.variable(k.constant(0, I64))
        with k.forever() as stop:
            with k.when(k.acquire(self.lane + Lane.DONE).eq(left)):
                stop()
            spins += 1
            k.spin(spins.get())

    def range_of(self, seat: Dim) -> Pointer:
        return _seat(self.k, self.context, seat) + (RANGES + self.k.index(self.lane_number))

    def adopt_float_mode(self) -> None:
        with self.k.when(self.seat.ne(0)):
            self.k.set_float_mode(self.context[Private.FLOAT_MODE])

    def traced_time(self) -> Val:
        return self.k.choose(self.context[Context.TRACE].ne(0), self.k.now, lambda: self.k.constant(0, I64))

    def trace(self, start: Val) -> None:
        k = self.k
        with k.when((address := self.context[Context.TRACE]).ne(0)):
            trace = k.words(address)
            count = k.fetch_add(trace + Trace.COUNT, 1)
            with k.when(count < trace[Trace.CAPACITY]):
                for field, value in enumerate([self.lane[Lane.TASK], self.seat, start, k.now()]):
                    trace[Trace.EVENTS + k.index(count) * Trace.EVENT_WORDS + field] = value


def task_length(step: Pointer) -> Val:
    return step[TaskField.COUNT].to(I64) * 2 + TaskField.ARGUMENTS


def has_team(k: System, context: Pointer) -> Val:
    """Whether a helper could turn up."""
    team = context[Context.TEAM]
    wanted = (context[Context.THREADS] > 1) & team.ne(0)
    return k.choose(wanted, lambda: k.acquire(k.words(team) + Team.SIZE) > 0, lambda: k.less(0, 0))


def invite(k: System, context: Pointer, seats: Val) -> None:
    """Offers those of the first `seats` that are vacant to the team."""
    for number in k.loop(1, k.index(seats)):
        seat = _seat(k, context, number)
        with k.when(k.acquire(seat + Seat.TAKEN).eq(0)):
            k.call_address(context[Context.INVITE], [k.words(context[Context.TEAM]), seat])


def _seat(k: System, context: Pointer, number: Dim) -> Pointer:
    return k.words(context[Context.SEATS]) + number * Seat.WORDS


def take(target: Target) -> str:
    """Does chunks of a lane's task while there are any, and says whether there were."""
    k = System(target)
    context, seat, lane = Pointer(k, "%context", I64), Val(k, "%seat", I64), Pointer(k, "%lane", I64)
    post = Post(k, context, seat, lane, Val(k, "%number", I64))
    done, start, threads = k.variable(k.constant(0, I64)), k.variable(k.constant(0, I64)), context[Context.THREADS]
    for distance in k.loop(k.index(threads)):
        other, own = seat + k.integer(distance), k.integer(distance).eq(0)
        word = post.range_of(k.index(k.select(other < threads, other, other - threads)))
        with k.forever() as stop:
            run = k.acquire(word)
            front, end = run & (_HALF - 1), run >> 32
            with k.when(front >= end):
                stop()
            with k.when(k.replace(word, run, k.select(own, run + 1, run - _HALF))):
                with k.when(done.get().eq(0)):
                    start.set(post.traced_time())
                    post.adopt_float_mode()
                post.do_chunk(k.select(own, front, end - 1))
                done += 1
    with k.when(done.get() > 0):
        post.trace(start.get())
        k.fetch_add(lane + Lane.DONE, done)
        k.leave(1)
    k.leave(0)
    return k.text(TAKE, [str(context), str(seat), str(lane), str(post.lane_number)], returns=True)
