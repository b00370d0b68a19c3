"""What the planners know of a step: the buffers that it touches."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.program.abi import ALIGNMENT


@dataclass(eq=False)
class Buffer:
    """Memory for one or more values."""

    size: Dim  # in bytes

    @functools.cached_property
    def padded(self) -> Dim:
        return dims.round_up(self.size, ALIGNMENT)


@dataclass(frozen=True)
class Use:
    """What one step touches. Its first write may take the place of a buffer in `replaces`, if that is dead after it."""

    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...] = ()
    replaces: tuple[Buffer, ...] = ()
    in_part: bool = False  # it writes only bytes that no other such step writes, as into a concatenation
