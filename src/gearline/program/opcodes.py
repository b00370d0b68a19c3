"""The instruction set of a plan, and the words of a context that only the task loop knows.

The task loop is stored in the same file as the plan that it reads, so all of this may change from release to release. A
plan is a list of 32-bit numbers. Each *step* is an `Opcode` and then its operands, which are registers unless said
otherwise.
"""

from __future__ import annotations

from enum import IntEnum, auto

TOO_LARGE = 0  # the fault of a size that overflows
MOST_ARGUMENTS = 240
MOST_STREAMS = 8  # what a worker slot has room for


class Opcode(IntEnum):
    TASK = 0  # see `TaskField`
    ADD = auto()  # result, a, b
    MUL = auto()
    FLOORDIV = auto()
    MIN = auto()
    MAX = auto()
    SELECT = auto()  # result, test, a, b
    LOAD = auto()  # result, address: an int64, clamped to the longest axis
    COPY = auto()  # to, from, bytes
    JUMP = auto()  # test, position: taken if the test is negative
    REQUIRE = auto()  # test, the number of a fault
    RESERVE = auto()  # size, capacity, the number of a region
    PAUSE = auto()  # a status and its detail, as numbers
    COMMIT = auto()  # what follows cannot be undone, so the run no longer pauses for time
    FORK = auto()  # see `ForkField`; a join follows
    JOIN = auto()  # the number of streams, and the position after their steps: runs them all
    # The steps of a stream are these and tasks.
    WAIT = auto()  # see `EventField`
    SIGNAL = auto()
    END = auto()  # as long as those two, so that a thread may look at it as at any other


class TaskField(IntEnum):
    """The operands of a task. Each argument is a pair of registers, whose values are added."""

    KERNEL = 1  # its offset in the image
    NUMBER = 2
    FIRST_FAULT = 3
    CHUNKS = 4
    COUNT = 5  # the number of arguments
    ARGUMENTS = 6


class EventField(IntEnum):
    """The operands of WAIT and SIGNAL, as numbers. SIGNAL uses only NUMBER."""

    STREAM = 1  # the stream whose event it waits for
    NUMBER = TaskField.NUMBER  # the task that waits, or that has ended
    AWAITED = 3


class ForkField(IntEnum):
    """The operands of a fork, as numbers."""

    STREAMS = 1
    STARTS = 2  # the position of each stream's first step


class Private(IntEnum):
    """The task loop's own words in a context. Words that different threads write lie in different cache lines."""

    ACTIVE = 16
    FLOAT_MODE = 17
    SCRATCH = 18  # the address of the threads' scratch memory, and the bytes that each has
    SCRATCH_STRIDE = 19
    STREAMS = 20  # how many are open; 0 outside a fork
    MORE_STREAMS = 21  # the register at which stream 1 starts
    LIMIT = 22  # no task with a higher number may start
    DEADLINE = 23  # the time after which the run pauses
    CLAIMED = 24  # streams that a thread is following
    OPEN = 25  # streams that have not retired
    FAULTED = 26  # the lowest number of a task that has failed


class StreamState(IntEnum):
    """The words of a running stream. Stream 0's lie over the context's first words, so none uses those."""

    DONE = 32  # chunks of the current task
    RESUME = 33  # in a paused task: the next chunk, or -1 if the slots' ranges are frozen. Otherwise 0
    SLOTS = 34  # how many slots the current task has given ranges of chunks to
    STOCKED = 40  # a bit for each of those slots whose range may have chunks left
    NEXT = 48  # the position of its next step, if it is open and no thread has claimed it; else 0
    SAVED = 49  # where it carries on when it is opened again; 0 if nowhere
    FAULT = 50
    EVENT = 56  # the last task that signalled
    KERNEL = 64
    TASK = 65
    ARGUMENTS = 66
    WORDS = ARGUMENTS + MOST_ARGUMENTS + 14


# From this word on, a worker slot has a range of chunks for each stream: the next in the low half, the end above.
RANGES = 8
