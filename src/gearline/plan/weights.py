"""The blob that holds all constants."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from gearline.graph.dtypes import Array
from gearline.program.abi import ALIGNMENT
from gearline.system.memory import allocate

_RELEASE_EVERY = 32 << 20


class Weights:
    """Arrays are copied only at the end, and in the order of their first use, which is the order that a run reads."""

    def __init__(self) -> None:
        self._arrays: list[tuple[int, Array]] = []
        self._offsets: dict[Hashable, int] = {}
        self._size = 0

    def add(self, array: Array) -> int:
        """The offset that the array will have, in row-major order. Views of the same elements share theirs."""
        bare = array.squeeze()
        if (key := (bare.__array_interface__["data"][0], bare.dtype, bare.shape, bare.strides)) in self._offsets:
            return self._offsets[key]
        offset = self._offsets[key] = self._size
        self._arrays.append((offset, array))
        self._size += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        return offset

    def blob(self, release_source: Callable[[], None]) -> memoryview:
        """`release_source` is called now and then, so that the model's file and the blob are not both resident."""
        blob, released = allocate(self._size), 0
        for offset, array in self._arrays:
            np.copyto(np.ndarray(array.shape, array.dtype, blob, offset), array)
            if offset - released > _RELEASE_EVERY:
                release_source()
                released = offset
        return blob
