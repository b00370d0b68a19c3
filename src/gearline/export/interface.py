"""The constants that an exported header and its object file share."""

from __future__ import annotations

from enum import IntEnum

from gearline.graph.core import MAX_RANK

FUNCTIONS = ("open", "plan", "run", "error", "close")
MOST_THREADS = 1024
UNKNOWN = -1  # a length or a size that depends on the inputs' values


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
