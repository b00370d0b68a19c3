"""The machine code that starts a task, and shares its chunks among threads.

A task's chunks are dealt out to the seats in runs, so that a thread works on neighbouring data. A thread takes chunks
from the front of its own run, and then from the back of the others'. The task ends when its chunks are done, whoever
did them, so one thread can finish alone. While a thread holds a chunk the task cannot end, which is why it may read
the task's arguments without a lock.

A run pauses between tasks, unless one is so long that the pause is overdue. Then the first thread to notice *freezes*
the ranges: it swaps the ends of each, which makes it look empty, and counts its chunks as done. The task stops once the
chunks in hand have ended. To carry on, the ends are swapped back.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gearline.codegen.builder import Argument
from gearline.codegen.values import Pointer, Val
from gearline.cpu.primitives import System
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I64
from gearline.program.abi import Context, Seat, Team, Trace
from gearline.program.opcodes import RANGES, Lane, Private, TaskField
from gearline.target import Target

TAKE = "gearline_take"
_HALF = 1 << 32
_FROZEN = -1
_GRACE = 4  # slices for which a pause waits for the end of a task, since stopping inside one leaves threads idle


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

    def work(self, chunks: Val, worth_sharing: Callable[[], Val] | None = None) -> None:
        """Does the task's chunks, or those left at its last pause. Unless `is_paused` then, it has ended."""
        k, start = self.k, self.traced_time()
        chunk = k.variable(self.lane[Lane.RESUME])
        self.lane[Lane.RESUME] = 0
        with k.forever() as stop:
            first = chunk.get()
            with k.when(first >= chunks):
                stop()
            shares = self._can_share(first, chunks)
            with k.when(first.eq(_FROZEN) | (shares & worth_sharing() if worth_sharing else shares)):
                self._share(first, chunks)
                stop()
            self.do_chunk(first)
            chunk += 1
            with k.when(first + 1 < chunks), k.when(self.is_overdue()):
                self.lane[Lane.RESUME] = first + 1
                stop()
        with k.when((chunk.get() > 0) | (chunks < 1)):
            self.trace(start)

    def is_paused(self) -> Val:
        return self.lane[Lane.RESUME].ne(0)

    def is_overdue(self) -> Val:
        """A traced run never pauses inside a task, so that each task has one event for each thread."""
        late = self.k.now() - self.context[Context.SLICE] * _GRACE > self.context[Private.DEADLINE]
        return late & self.context[Context.TRACE].eq(0)

    def freeze(self) -> Val:
        """Withdraws the chunks that nobody has taken, and gives their number."""
        k = self.k
        frozen = k.variable(k.constant(0, I64))
        for number in k.loop(k.index(self.context[Context.THREADS])):
            with k.forever() as stop:
                front, end = _ends(run := k.acquire(self.range_of(number)))
                with k.when(front >= end):
                    stop()
                with k.when(k.replace(self.range_of(number), run, end | front << 32)):
                    k.release(self.lane + Lane.RESUME, _FROZEN)
                    frozen += end - front
        return frozen.get()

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

    def _can_share(self, first: Val, chunks: Val) -> Val:
        return (chunks - first > 1) & (chunks < _HALF // 2) & has_team(self.k, self.context)

    def _share(self, first: Val, chunks: Val) -> None:
        """Returns when the chunks from `first` on, or else the frozen ones, are done or frozen."""
        k, context, lane = self.k, self.context, self.lane
        left = k.variable(k.constant(0, I64))
        lane[Lane.DONE] = 0
        with k.when(first.ne(_FROZEN)):
            left.set(count := chunks - first)
            lane[Lane.SEATS] = seats = k.smaller(context[Context.THREADS], count)
            for number in k.loop(k.index(seats)):
                front, end = (first + k.integer(n) * count / seats for n in (number, number + 1))
                k.release(self.range_of(number), front | end << 32)
        with k.when(first.eq(_FROZEN)):  # other seats may still have the frozen ranges of a run that was abandoned
            for number in k.loop(k.index(lane[Lane.SEATS])):
                end, front = _ends(k.acquire(self.range_of(number)))
                left += end - front
                k.release(self.range_of(number), front | end << 32)
        invite(k, context, lane[Lane.SEATS])
        k.call(TAKE, I64, context, self.seat, self.lane, self.lane_number)
        spins = k.variable(k.constant(0, I64))
        with k.forever() as stop:
            with k.when(k.acquire(self.lane + Lane.DONE).eq(left.get())):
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


def _ends(run: Val) -> tuple[Val, Val]:
    return run & (_HALF - 1), run >> 32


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
            front, end = _ends(run := k.acquire(word))
            with k.when(front >= end):
                stop()
            with k.when(k.replace(word, run, k.select(own, run + 1, run - _HALF))):
                with k.when(done.get().eq(0)):
                    start.set(post.traced_time())
                    post.adopt_float_mode()
                post.do_chunk(k.select(own, front, end - 1))
                done += 1
                with k.when(front + 1 < end), k.when(post.is_overdue()):
                    done += post.freeze()
    with k.when(done.get() > 0):
        post.trace(start.get())
        k.fetch_add(lane + Lane.DONE, done)
        k.leave(1)
    k.leave(0)
    return k.text(TAKE, [str(context), str(seat), str(lane), str(post.lane_number)], returns=True)
