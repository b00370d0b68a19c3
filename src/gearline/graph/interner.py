"""Finds constants that are equal, so that one copy can serve for all."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from gearline.graph.dtypes import Array

_SAMPLE = 64  # elements. Only arrays whose samples agree are read in full.


class Interner:
    """Compares bits, so that 0 and -0 stay apart. Axes of length 1 do not count."""

    def __init__(self) -> None:
        self._by_sample: defaultdict[Hashable, list[Array]] = defaultdict(list)

    def intern(self, array: Array) -> Array:
        """The first equal array that it was given, squeezed. Equal arrays get the very same object."""
        bare = array.squeeze()
        known = self._by_sample[bare.dtype, bare.shape, bare.flat[:: max(bare.size // _SAMPLE, 1)].tobytes()]
        if (first := next((x for x in known if np.array_equal(_bits(x), _bits(bare))), None)) is None:
            known.append(first := bare)
        return first


def _bits(array: Array) -> Array:
    return array[..., None].view(f"u{min(array.itemsize, 8)}")
