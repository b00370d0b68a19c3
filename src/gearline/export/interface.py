"""The constants that an exported header and its object file share."""

from __future__ import annotations

from enum import IntEnum

from gearline.graph.core import MAX_RANK

FUNCTIONS = ("open", "plan", "run", "error", "close")
VARIABLE_FUNCTIONS = ("reset", "truncate", "get_variable", "set_variable")
MOST_THREADS = 1024
UNKNOWN = -1  # a length or a size that depends on the inputs' values
NO_ROOM_CODE = -1  # the run loop's result if variables must grow, which callers never see


class Code(IntEnum):
    """The functions' results. Programs that are built already rely on these numbers."""

    OK = 0
    INVALID_ARGUMENT = 1
    INVALID_INPUT = 2
    INVALID_WEIGHTS = 3
    UNSUPPORTED_CPU = 4
    OUT_OF_MEMORY = 5
    SMALL_OUTPUT = 6
    BUSY = 7


class Tensor(IntEnum):
    """The words of a `gearline_tensor`."""

    DATA = 0
    CAPACITY = 1
    SHAPE = 2
    BYTES = SHAPE + MAX_RANK
    WORDS = BYTES + 1


class Cell(IntEnum):
    """The words that describe a variable's memory. They are private to the object file."""

    DATA = 0  # 0 for zeros
    BLOCK = 1  # the allocation that holds the data; 0 while that is a first value
    ROOM = 2  # the bytes at DATA, if there is a block
    ROWS = 3  # the buffer's length on the axis that grows in place, or 1 without one
    SHAPE = 4  # the value's
    WORDS = SHAPE + MAX_RANK
