"""The records that describe a program's variables.

Machine code knows nothing of them. It has ordinary inputs and outputs, which these records tell the runtime how to
feed and to keep.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gearline.program.record import Slot

# The code of a `Growth`'s fault. The first three registers in its message hold the growth's number, the first row
# that the run would write, and the length that it would reach.
NO_ROOM = "no_room"
LEAST_ROWS = 16  # of a buffer that has had to grow


@dataclass(frozen=True)
class Source:
    """Says that an axis of a variable starts as long as an axis of an input of the first run."""

    axis: int
    input: str
    input_axis: int


@dataclass(frozen=True)
class Layout:
    """Says that a variable is a tensor of `shape` in the order of axes `plain`, converted to the layout `name`."""

    name: str
    plain: str
    shape: tuple[int | str, ...]


def usual_order(axes: str) -> str:
    """The order that is meant where none is named."""
    return {4: "NCHW", 5: "NCDHW"}.get(len(axes), "ND")


@dataclass(frozen=True)
class Variable:
    """A value that is kept between runs, and fed to the input `name`.

    The next value is the output `result`, or is appended in place as `Program.state.growths[growth]` says, or with
    `overwritten` takes the place of the old one in the run's last tasks. With none of these, runs only read it.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]  # as users see it
    growing: tuple[int, ...] = ()  # the axes whose length a run may change
    sources: tuple[Source, ...] = ()
    result: str | None = None
    growth: int | None = None
    overwritten: bool = False
    layout: Layout | None = None  # None for the usual order of axes


@dataclass(frozen=True)
class Growth:
    """Variables of one length, to which a run appends in place, along their one growing axis.

    Each is fed as a buffer with spare rows on that axis. The input `extent` is an empty array of the shape
    `[length, reach, 0]`, where `reach` says how many of the last rows in use the run may write over. A run that needs
    more of either stops at a guard, before it has written to these buffers. The output `result` is the new length.
    """

    extent: str
    result: str


@dataclass(frozen=True)
class StatePlan:
    variables: tuple[Variable, ...] = ()
    growths: tuple[Growth, ...] = ()

    def fed(self, inputs: Sequence["Slot"]) -> list["Slot"]:
        """Those of the program's inputs that are the caller's to feed."""
        hidden = {*(x.name for x in self.variables), *(growth.extent for growth in self.growths)}
        return [slot for slot in inputs if slot.name not in hidden]

    def returned(self, outputs: Sequence["Slot"]) -> list["Slot"]:
        """Those of the program's outputs that the caller gets."""
        hidden = {*(x.result for x in self.variables), *(growth.result for growth in self.growths)}
        return [slot for slot in outputs if slot.name not in hidden]
