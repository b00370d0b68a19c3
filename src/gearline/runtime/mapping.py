"""Finds out whether the pages of a program's weights can be let go without losing them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from gearline.program.abi import PREFETCH
from gearline.program.record import Program
from gearline.system import memory


def releasable(program: Program) -> range | None:
    """The mapping whose pages the program's weight pool lets go after use, if there are both."""
    if not any(task.kind == PREFETCH for task in program.tasks):
        return None
    return shared_mapping(memory.buffer_address(program.weights), program.weights.nbytes)


def shared_mapping(address: int, size: int) -> range | None:
    """The addresses of the shared mapping that holds these bytes. Its pages come back from its file when read again."""
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions, _ = line.split(maxsplit=2)
            start, end = (int(number, 16) for number in span.split(b"-"))
            if start <= address and address + size <= end:
                return range(start, end) if permissions.endswith(b"s") else None
    return None
