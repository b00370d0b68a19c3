"""CRC-32 of large data, computed in pieces by several threads.

A CRC is the remainder of a polynomial over GF(2), so crc(a + b) = crc(a) * x^(8 * len(b)) + crc(b), modulo the CRC's
own polynomial. As in zlib, a polynomial's highest bit is its constant term.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable

from gearline.system.memory import HUGE_PAGE
from gearline.system.parallel import for_each

PIECE = HUGE_PAGE  # no two threads fault in the same page, and a piece is still in the cache when it is summed

_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31


def crc32_in_pieces(size: int, piece: Callable[[int, int], bytes | memoryview], threads: int) -> int:
    """The checksum of `size` bytes. `piece(start, stop)` gives some of them, and is called once for each piece."""
    spans = [(start, min(start + PIECE, size)) for start in range(0, size, PIECE)]
    sums: dict[tuple[int, int], int] = {}
    for_each(spans, lambda span: sums.setdefault(span, zlib.crc32(piece(*span))), threads)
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
