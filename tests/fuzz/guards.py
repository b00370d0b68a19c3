"""Memory in which a stray access shows: it is full of NaN, and lies between pages that may not be touched."""

import ctypes
import mmap
import os

import numpy as np

from gearline.api.model import Model
from gearline.runtime import regions
from tests.support import assert_same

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


def guarded_runs(compiled, threads, feeds, like, monkeypatch, *, at_end):
    """The outputs of three runs with all memory guarded. `like` has an array of each output's type and shape."""
    monkeypatch.setattr(regions, "_allocate", lambda size, _: guarded(size, at_end=at_end))
    copies, results = {name: guarded_like(x, at_end=at_end, copy=True) for name, x in feeds.items()}, []
    with Model(compiled.program, threads) as fresh:  # its memory is no larger than this size needs
        for _ in range(3):  # later runs skip the plan's first steps
            out = {name: guarded_like(y, at_end=at_end, copy=False) for name, y in like.items()}
            results.append(list(fresh.run(copies, out=out).values()))
    assert_same(list(copies.values()), list(feeds.values()), 0, 0)
    return results


def seeds(count):
    return range(*map(int, os.environ.get("GEARLINE_FUZZ", f"0:{count}").split(":")))
