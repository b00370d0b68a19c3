"""The blob that holds all constants."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from gearline.graph.dtypes import Array
from gearline.graph.interner import Interner
from gearline.program.abi import ALIGNMENT
from gearline.system.cpus import usable_cpus
from gearline.system.memory import allocate
from gearline.system.parallel import for_each

_BATCH = 4 << 20  # the bytes that a thread copies at a time
_BATCHES_TO_RELEASE = 8


class Weights:
    """Lays out constants in the order of first use, which is how a run reads them. Only `blob` copies them."""

    def __init__(self) -> None:
        self._interner = Interner()
        self._placed: dict[int, tuple[int, Array]] = {}  # by the interned array's id
        self._size = 0

    def add(self, array: Array) -> int:
        """The offset that the array will have, in row-major order. Equal arrays share theirs."""
        array = self._interner.intern(array)
        if id(array) not in self._placed:
            self._placed[id(array)] = self._size, array
            self._size += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        return self._placed[id(array)][0]

    def blob(self, release_source: Callable[[], None]) -> memoryview:
        """Copies the arrays into one block. `release_source` drops the model file's pages now and then."""
        blob, batches = allocate(self._size), dict[int, list[tuple[Array, Array]]]()
        for offset, array in self._placed.values():
            for start, piece in _pieces(array, offset):
                target = np.ndarray(piece.shape, piece.dtype, blob, start)
                batches.setdefault(start // _BATCH, []).append((_in_runs(target, piece), _in_runs(piece, piece)))

        def copy(number: int) -> None:
            for target, piece in batches[number]:
                np.copyto(target, piece)
            if number and number % _BATCHES_TO_RELEASE == 0:
                release_source()

        for_each(list(batches), copy, usable_cpus())
        return blob


def _pieces(array: Array, offset: int) -> Iterator[tuple[int, Array]]:
    """Cuts an array along its first axis into parts of about a batch, and gives each with its offset."""
    if array.nbytes <= _BATCH:
        yield offset, array
        return
    row = array.nbytes // len(array)
    rows = -(-_BATCH // row)
    yield from ((offset + start * row, array[start : start + rows]) for start in range(0, len(array), rows))


def _in_runs(array: Array, source: Array) -> Array:
    """With the last axis as one element, if it is short and lies together in `source`. NumPy copies that sooner."""
    if source.ndim < 2 or source.strides[-1] != source.itemsize or not 1 < source.shape[-1] * source.itemsize <= 256:
        return array
    return array.view(f"V{source.shape[-1] * source.itemsize}")
