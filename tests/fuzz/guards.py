"""Memory in which a stray access shows: it is full of NaN, and lies between pages that may not be touched."""

import ctypes
import mmap

import numpy as np

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(size, *, at_end):
    """`size` bytes that touch the guard page behind them, or else the one in front."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * page, mmap.MAP_PRIVATE), np.uint8)
    whole[page:-page] = 0xFF  # a NaN in every float type
    for offset in (0, page + inner):
        assert _protect(whole.ctypes.data + offset, page, 0) == 0
    start = page + inner - size if at_end else page
    return whole.data[start : start + size]


def guarded_like(array, *, at_end, copy):
    result = np.frombuffer(guarded(array.nbytes, at_end=at_end), array.dtype).reshape(array.shape)
    if copy:
        result[...] = array
    return result
