"""Memory in which a stray access shows: it is full of NaN, and lies between pages that may not be touched."""

import ctypes
import mmap
import os
import sys

import numpy as np

from gearline.api.model import Model
from gearline.runtime import regions
from gearline.system.memory import allocate
from tests.support import assert_same


def forbid(address):
    """Makes a page one that may not be touched."""
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_uint32()))  # PAGE_NOACCESS
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


def guarded(size, *, at_end):
    """`size` bytes that touch the guard page behind them, or else the one in front."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    whole = np.frombuffer(allocate(inner + 2 * page), np.uint8)
    whole[page:-page] = 0xFF  # a NaN in every float type
    for offset in (0, page + inner):
        forbid(whole.ctypes.data + offset)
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
