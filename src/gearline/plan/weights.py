"""The blob that holds all constants."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gearline.graph.dtypes import Array
from gearline.graph.interner import Interner
from gearline.program.abi import ALIGNMENT
from gearline.system.memory import allocate

_RELEASE_EVERY = 32 << 20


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
        blob, released = allocate(self._size), 0
        for offset, array in self._placed.values():
            np.copyto(np.ndarray(array.shape, array.dtype, blob, offset), array)
            if offset - released > _RELEASE_EVERY:
                release_source()
                released = offset
        return blob
