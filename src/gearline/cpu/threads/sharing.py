"""The machine code that starts a task, and shares its chunks among threads by work stealing.

A task is a kernel call cut into *chunks*. Each thread of a run has a *worker slot* in the run's context, and each slot
is given a range of consecutive chunks, so that a thread works on neighbouring data. A thread takes chunks from the
front of its own range, and then steals from the back of the others'. The task ends when its chunks are done, whoever
did them, so one thread can finish alone. While a thread holds a chunk the task cannot end, which is why it may read the
task's arguments without a lock.

One word has a bit for each range that is not empty. An idle thread watches only that, and a thief finds the next range
after its own in one step, so the work of handing out a task grows only linearly with the threads. Beyond 64 threads,
several have the same range as their own.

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
from gearline.graph.dtypes import BOOL, I64
from gearline.program.abi import Context, Pool, Trace, WorkerSlot
from gearline.program.opcodes import RANGES, Private, StreamState, TaskField
from gearline.target import Target

TAKE = "gearline_take"
_HALF = 1 << 32
_FROZEN = -1
_MOST_RANGES = 64  # the bits of a word
_GRACE = 4  # slices for which a pause waits for the end of a task, since stopping inside one leaves threads idle


@dataclass(frozen=True)
class Worker:
    """Emits the code of one thread, in the worker slot `slot`, that works on the current task of `stream`."""

    k: System
    context: Pointer
    slot: Val
    stream: Pointer
    stream_number: Val

    def load(self, step: Pointer) -> Val:
        """Copies the kernel and the arguments of the task at `step` into the stream's state. Gives its chunk count."""
        k, context, arguments = self.k, self.context, self.stream + StreamState.ARGUMENTS

        def register(field: Dim) -> Val:
            return context[k.index(step[field].to(I64))]

        for i in k.loop(k.index(step[TaskField.COUNT].to(I64))):
            base, offset = (register(TaskField.ARGUMENTS + 2 * i + half) for half in (0, 1))
            arguments[Argument.FIRST + i] = base + offset
        arguments[Argument.CHECK] = 0
        self.stream[StreamState.KERNEL] = context[Context.IMAGE] + step[TaskField.KERNEL].to(I64)
        self.stream[StreamState.TASK] = step[TaskField.NUMBER].to(I64)
        return register(TaskField.CHUNKS)

    def work(self, chunks: Val, worth_sharing: Callable[[], Val] | None = None) -> None:
        """Does the task's chunks, or those left at its last pause. Unless `is_paused` then, it has ended."""
        k, start = self.k, self.k.variable(self.traced_time())
        chunk = k.variable(self.stream[StreamState.RESUME])
        self.stream[StreamState.RESUME] = 0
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
            with k.when(first + 1 < chunks):
                with k.when((trace := self.context[Context.TRACE]).ne(0)), k.when(k.words(trace)[Trace.BY_CHUNK].ne(0)):
                    self.trace(start.get())
                    start.set(k.now())
                with k.when(self.is_overdue()):
                    self.stream[StreamState.RESUME] = first + 1
                    stop()
        with k.when((chunk.get() > 0) | (chunks < 1)):
            self.trace(start.get())

    def is_paused(self) -> Val:
        return self.stream[StreamState.RESUME].ne(0)

    def is_overdue(self) -> Val:
        """Whether to pause inside the task. A traced run never does, so that a task has one event for each thread."""
        late = self.k.now() - self.context[Context.SLICE] * _GRACE > self.context[Private.DEADLINE]
        return late & self.context[Context.TRACE].eq(0)

    def freeze(self) -> Val:
        """Withdraws the chunks that nobody has taken, and gives their number."""
        k = self.k
        frozen = k.variable(k.constant(0, I64))
        k.release(self.stream + StreamState.STOCKED, 0)
        for number in k.loop(k.index(self.stream[StreamState.SLOTS])):
            with k.forever() as stop:
                front, end = _ends(run := k.acquire(self.range_of(number)))
                with k.when(front >= end):
                    stop()
                with k.when(k.replace(self.range_of(number), run, end | front << 32)):
                    k.release(self.stream + StreamState.RESUME, _FROZEN)
                    frozen += end - front
        return frozen.get()

    def do_chunk(self, chunk: Val) -> None:
        scratch = self.k.words(self.context[Private.SCRATCH] + self.slot * self.context[Private.SCRATCH_STRIDE])
        self.k.call_address(self.stream[StreamState.KERNEL], [self.stream + StreamState.ARGUMENTS, chunk, scratch])

    def failed_check(self) -> Val:
        """The number of the kernel's check that failed, plus one; or 0."""
        return self.stream[StreamState.ARGUMENTS + Argument.CHECK]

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
            self.k.words(address)[Trace.FAILED] = self.stream[StreamState.TASK] + 1

    def _can_share(self, first: Val, chunks: Val) -> Val:
        return (chunks - first > 1) & (chunks < _HALF // 2) & has_pool(self.k, self.context)

    def _share(self, first: Val, chunks: Val) -> None:
        """Shares the chunks from `first` on, or the frozen ones, with the pool. Waits until all are done or frozen."""
        k, context, stream = self.k, self.context, self.stream
        left = k.variable(k.constant(0, I64))
        stream[StreamState.DONE] = 0
        with k.when(first.ne(_FROZEN)):
            left.set(count := chunks - first)
            stream[StreamState.SLOTS] = slots = k.smaller(k.smaller(context[Context.THREADS], count), _MOST_RANGES)
            for number in k.loop(k.index(slots)):
                front, end = (first + k.integer(n) * count / slots for n in (number, number + 1))
                k.release(self.range_of(number), front | end << 32)
        with k.when(first.eq(_FROZEN)):  # other slots may still have the frozen ranges of a run that was abandoned
            for number in k.loop(k.index(stream[StreamState.SLOTS])):
                end, front = _ends(k.acquire(self.range_of(number)))
                left += end - front
                k.release(self.range_of(number), front | end << 32)
        k.release(stream + StreamState.STOCKED, ~(k.constant(-2, I64) << stream[StreamState.SLOTS] - 1))
        invite(k, context, k.smaller(context[Context.THREADS], left))
        k.call(TAKE, I64, context, self.slot, self.stream, self.stream_number)
        spins = k.variable(k.constant(0, I64))
        with k.forever() as stop:
            with k.when(k.acquire(self.stream + StreamState.DONE).eq(left.get())):
                stop()
            spins += 1
            k.spin(spins.get())

    def range_of(self, slot: Dim) -> Pointer:
        return _slot(self.k, self.context, slot) + (RANGES + self.k.index(self.stream_number))

    def adopt_float_mode(self) -> None:
        with self.k.when(self.slot.ne(0)):
            self.k.set_float_mode(self.context[Private.FLOAT_MODE])

    def traced_time(self) -> Val:
        return self.k.choose(self.context[Context.TRACE].ne(0), self.k.now, lambda: self.k.constant(0, I64))

    def trace(self, start: Val) -> None:
        k = self.k
        with k.when((address := self.context[Context.TRACE]).ne(0)):
            trace = k.words(address)
            count = k.fetch_add(trace + Trace.COUNT, 1)
            with k.when(count < trace[Trace.CAPACITY]):
                for field, value in enumerate([self.stream[StreamState.TASK], self.slot, start, k.now()]):
                    trace[Trace.EVENTS + k.index(count) * Trace.EVENT_WORDS + field] = value


def _ends(run: Val) -> tuple[Val, Val]:
    return run & (_HALF - 1), run >> 32


def task_length(step: Pointer) -> Val:
    return step[TaskField.COUNT].to(I64) * 2 + TaskField.ARGUMENTS


def has_pool(k: System, context: Pointer) -> Val:
    """Whether the thread pool has a worker that could help this run."""
    pool = context[Context.POOL]
    wanted = (context[Context.THREADS] > 1) & pool.ne(0)
    return k.choose(wanted, lambda: k.acquire(k.words(pool) + Pool.SIZE) > 0, lambda: k.less(0, 0))


def invite(k: System, context: Pointer, slots: Val) -> None:
    """Offers the vacant ones among the first `slots` worker slots to the thread pool, until it has no idle worker."""
    number = k.variable(k.constant(0, I64))
    with k.forever() as stop:
        number += 1
        with k.when(number.get() >= slots):
            stop()
        slot = _slot(k, context, k.index(number.get()))
        with k.when(k.acquire(slot + WorkerSlot.TAKEN).eq(0)):
            k.call_address(context[Context.INVITE], [k.words(context[Context.POOL]), slot])
            with k.when(k.acquire(slot + WorkerSlot.TAKEN).eq(0)):
                stop()


def _slot(k: System, context: Pointer, number: Dim) -> Pointer:
    return k.words(context[Context.SLOTS]) + number * WorkerSlot.WORDS


def take(target: Target) -> str:
    """The function that does chunks of a stream's task while there are any, and says whether there were."""
    k = System(target)
    context, slot, stream = Pointer(k, "%context", I64), Val(k, "%slot", I64), Pointer(k, "%stream", I64)
    worker = Worker(k, context, slot, stream, Val(k, "%number", I64))
    done, start, emptied = (k.variable(k.constant(0, I64)) for _ in range(3))
    home = slot & (_MOST_RANGES - 1)
    with k.forever() as finish:
        stocked = k.acquire(stream + StreamState.STOCKED) & ~emptied.get()
        with k.when(stocked.eq(0)):
            finish()
        distance = k.call("llvm.cttz.i64", I64, k.intrinsic("fshr", stocked, stocked, home), k.constant(True, BOOL))
        number, own = home + distance & (_MOST_RANGES - 1), distance.eq(0)
        word, bit = worker.range_of(k.index(number)), k.constant(1, I64) << number
        emptied.set(emptied.get() | bit)
        with k.forever() as stop:
            front, end = _ends(run := k.acquire(word))
            with k.when(front >= end):
                stop()
            with k.when(k.replace(word, run, k.select(own, run + 1, run - _HALF))):
                with k.when((front + 1).eq(end)):
                    k.clear(stream + StreamState.STOCKED, bit)
                with k.when(done.get().eq(0)):
                    start.set(worker.traced_time())
                    worker.adopt_float_mode()
                worker.do_chunk(k.select(own, front, end - 1))
                done += 1
                with k.when(front + 1 < end), k.when(worker.is_overdue()):
                    done += worker.freeze()
    with k.when(done.get() > 0):
        worker.trace(start.get())
        k.fetch_add(stream + StreamState.DONE, done)
        k.leave(1)
    k.leave(0)
    return k.text(TAKE, [str(context), str(slot), str(stream), str(worker.stream_number)], returns=True)
