"""The language of a plan, and the words of a context that only the task loop knows.

The task loop is stored in the same file as the plan that it reads, so all of this may change from release to release.
A plan is a list of 32-bit numbers: a `Step`, then its operands. Unless said otherwise, an operand is a register.
"""

from __future__ import annotations

from enum import IntEnum, auto

TOO_LARGE = 0  # the fault of a size that overflows
MOST_ARGUMENTS = 240


class Step(IntEnum):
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


class TaskField(IntEnum):
    """The operands of a task. Each argument is a pair of registers, whose values are added."""

    KERNEL = 1  # its offset in the image
    NUMBER = 2
    FIRST_FAULT = 3
    CHUNKS = 4
    COUNT = 5  # the number of arguments
    ARGUMENTS = 6


class Private(IntEnum):
    """Words that different threads write lie in different cache lines."""

    ACTIVE = 16
    FLOAT_MODE = 17
    SCRATCH = 18  # the address of the threads' scratch memory, and the bytes that each has
    SCRATCH_STRIDE = 19
    DONE = 32  # chunks of the current task
    KERNEL = 48
    TASK = 49
    ARGUMENTS = 50
    REGISTERS = ARGUMENTS + MOST_ARGUMENTS + 14


RANGE = 8  # the word of a seat with its chunks yet to do: the next in the low half, the end in the high half
