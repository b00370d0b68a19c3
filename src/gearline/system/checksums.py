"""CRC-32 of large data, computed in pieces by several threads.

A CRC is the remainder of a polynomial over GF(2), so crc(a + b) = crc(a) * x^(8 * len(b)) + crc(b), modulo the CRC's
own polynomial. As in zlib, a polynomial's highest bit is its constant term.
"""

from __future__ import annotations

import functools
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress

from gearline.system.budget import affordable_threads
from gearline.system.cpus import unpinned
from gearline.system.memory import HUGE_PAGE

PIECE = HUGE_PAGE  # no two threads fault in the same page, and a piece is still in the cache when it is summed

_MOST_THREADS = 8  # more would only wait for memory
_PIECES_FOR_A_THREAD = 2
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31


def crc32_in_pieces(size: int, piece: Callable[[int, int], bytes | memoryview], threads: int) -> int:
    """The checksum of `size` bytes. `piece(start, stop)` gives some of them, and is called once for each piece."""
    spans = [(start, min(start + PIECE, size)) for start in range(0, size, PIECE)]
    waiting, sums = spans[::-1], {}
    failures: list[BaseException] = []

    def work() -> None:
        try:
            while not failures:
                try:
                    span = waiting.pop()
                except IndexError:
                    return
                sums[span] = zlib.crc32(piece(*span))
        except BaseException as error:
            failures.append(error)

    helpers = []
    with unpinned(), suppress(RuntimeError):  # the system may refuse a thread, and the caller can finish alone
        for _ in range(affordable_threads(min(threads, _MOST_THREADS, len(spans) // _PIECES_FOR_A_THREAD) - 1)):
            (helper := threading.Thread(target=work, name="gearline-checksum")).start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    total = 0
    for start, stop in spans:
        total = concatenated(total, sums[start, stop], stop - start)
    return total


def concatenated(first: int, second: int, second_size: int) -> int:
    """The checksum of two runs of bytes, one after the other, from the checksum of each."""
    return _product(first, _power_of_x(8 * second_size)) ^ second


@functools.lru_cache(256)
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return _ONE >> exponent
    root = _power_of_x(exponent // 2)
    return _product(_product(root, root), _ONE >> exponent % 2)


def _product(a: int, b: int) -> int:
    product = 0
    for degree in range(32):
        if a & _ONE >> degree:
            product ^= b
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product
