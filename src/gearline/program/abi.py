"""The contract between a file's machine code and the runtime. docs/file-format.md describes it in full.

Every image exports these C functions, in which all integers have 64 bits:

    status run(context)           carries on from POSITION until it has a `Status` to report
    int    help(context, slot)    does work that is ready: 1 if it did some, 0 if none, -1 if no run is going on
    void   worker(state)          the loop of a *worker*, which is a thread of the pool
    void   invite(pool, slot)     assigns a vacant `WorkerSlot` to an idle worker, if there is one

The process's thread pool takes `worker` and `invite` from the first image that needs it, and never unloads that image.
"""

from __future__ import annotations

from enum import IntEnum

WORD = 8
ALIGNMENT = 64
LONGEST_AXIS = 1 << 48
PREFETCH = "prefetch"  # the kind of the tasks that fill a weight pool
NUMBER_TOKENS = "number_tokens"  # and of the task that finds the padding which a run skips
MADV_DONTNEED = 4  # the third argument of `Context.RELEASE`

RUN, HELP, WORKER, INVITE = "gearline_run", "gearline_help", "gearline_worker", "gearline_invite"


class Status(IntEnum):
    """Why `run` returned. After any but DONE and FAULT, answer and call it again."""

    DONE = 0
    FAULT = 1  # DETAIL indexes `Program.faults`
    NEED_MEMORY = 2  # DETAIL indexes `Program.regions`
    NEED_RESULTS = 3  # DETAIL indexes `Program.results`
    HOST_CALL = 4  # DETAIL indexes `Program.host_calls`
    SLICE_OVER = 5
    STAGE = 6  # DETAIL is the stage that comes next


class Context(IntEnum):
    """The first words of a context, which is aligned to 64 bytes. Only DETAIL is not the runtime's to set."""

    POSITION = 0  # where to carry on; 0 starts a run
    DETAIL = 1
    SLICE = 2  # nanoseconds after which `run` returns at the next end of a task, or later of a chunk
    PLAN = 3  # the addresses of the plan, the image and the weights
    IMAGE = 4
    WEIGHTS = 5
    THREADS = 6  # the number of worker slots
    SLOTS = 7  # their address
    POOL = 8  # the thread pool's address and its `invite`; 0 to run alone
    INVITE = 9
    SEED = 10  # a new number for each run, from which random operators draw
    TRACE = 11  # 0, or the address of a trace to append to
    RELEASE = 12  # 0, or the address of `madvise` if the weights lie in a shared mapping, whose pages may be let go
    MAPPING = 13  # where that mapping starts and ends
    MAPPING_END = 14


class WorkerSlot(IntEnum):
    """The words through which one thread takes part in a run. Slot 0 is the caller's. Other words start as 0."""

    TAKEN = 0  # nonzero while a worker may touch the context or the image
    HELP = 1
    CONTEXT = 2
    NUMBER = 3
    WORDS = 16


class Pool(IntEnum):
    """The words of the thread pool: how many workers may be given slots, and then a `WorkerState` for each."""

    SIZE = 0
    NEXT = 8  # where `invite` starts its next search
    WORKERS = 16


class WorkerState(IntEnum):
    """The words of a worker's own state. They start as 0, but for a semaphore of the system with the value 0."""

    SLOT = 0
    ASLEEP = 1
    RESTING = 2  # set by the runtime while callers need the CPU: give up the slot, and sleep; below 0, return
    SEMAPHORE = 8
    WORDS = 16


class Trace(IntEnum):
    """The words of a trace. An event is a task's index, a thread's slot, and two times by `perf_counter_ns`.

    PERMIT, WAITING and FAILED name a task by its index plus one.
    """

    COUNT = 0  # events so far, which may be more than there is room for
    CAPACITY = 1
    PERMIT = 2  # unless 0, only this task may start: before any other, `run` returns SLICE_OVER
    WAITING = 3  # set to the task that lacked the permit
    FAILED = 4  # set to a task whose check fails
    BY_CHUNK = 5  # unless 0, each chunk that a thread does without sharing its task is an event of its own
    EVENTS = 8
    EVENT_WORDS = 4
