"""The kernel that copies weights into the weight pool, ahead of the task that reads them."""

from __future__ import annotations

import functools

from gearline.codegen.builder import Builder, Kernel
from gearline.cpu.primitives import System
from gearline.graph.dtypes import I32, I64, U8
from gearline.program.abi import MADV_DONTNEED, PREFETCH
from gearline.system.memory import HUGE_PAGE
from gearline.target import Target


class _Builder(Builder, System):
    """A kernel that calls the C library."""


@functools.cache
def prefetch_kernel(target: Target) -> Kernel:
    """Builds the copy. Its operands: target and source addresses, bytes, and the context's words from RELEASE on.

    Pages of a file count as resident once they are read, so each piece is let go after its copy. The system may have
    mapped as much as a huge page around each byte, so that is the size of a piece.
    """
    k = _Builder(target)
    to, source, size, release, low, high = (k.address(k.operand(number, U8)) for number in range(6))
    at, end = k.variable(source), source + size
    with k.forever() as stop:
        start = at.get()
        with k.when(start >= end):
            stop()
        page = start & -HUGE_PAGE
        at.set(k.smaller(page + HUGE_PAGE, end))
        k.call_void("memcpy", k.words(to + (start - source)), k.words(start), at.get() - start)
        with k.when(release.ne(0)):
            first = k.larger(page, low)
            length = k.smaller(page + HUGE_PAGE, high) - first
            k.call_address(release, [k.pointer(first, I64), length, k.constant(MADV_DONTNEED, I32)])
    return k.finish(PREFETCH)
