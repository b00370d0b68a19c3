"""The checksum by which an exported model detects damage to its weights, in NumPy and in machine code.

It is the sum of a hash of each 64-bit word and its place. No word waits for another, so it is fast with no special
instruction. The hash is one to one, so damage within a single word always shows.
"""

from __future__ import annotations

import numpy as np

from gearline.codegen.values import Pointer, Val
from gearline.cpu.primitives import System
from gearline.graph.dtypes import I64, U64
from gearline.program.abi import WORD

_STEP, _FACTOR = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # both odd
_BLOCK = 1 << 16  # words, so that NumPy's temporaries stay in the cache


def of(data: memoryview) -> int:
    """The checksum, as a signed number. Bytes after the last whole word do not count."""
    words, total = np.frombuffer(data, U64, data.nbytes // WORD), np.zeros(1, U64)
    for start in range(0, len(words), _BLOCK):
        block = words[start : start + _BLOCK] + np.arange(start, min(start + _BLOCK, len(words)), dtype=U64) * _STEP
        block = (block ^ block >> 32) * _FACTOR
        total += (block ^ block >> 32).sum()
    return int(total.view(I64)[0])


def computed(k: System, words: Pointer, size: int) -> Val:
    """What `of` gives for the `size` bytes at `words`."""
    total = k.variable(k.constant(0, U64))
    for place in k.loop(size // WORD):
        word = words[place].to(U64) + k.integer(place).to(U64) * _STEP
        word = (word ^ word >> 32) * _FACTOR
        total += word ^ word >> 32
    return total.get().to(I64)
