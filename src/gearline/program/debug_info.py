"""Debug info: what a program's tasks read and write, by the model's own names.

Only diagnostics need it, so a program carries it as compressed JSON, and nothing here is imported to load or run one.
A length is an index into `DebugInfo.dims`, and a value an index into `DebugInfo.values`. A record is stored as a list,
so a new field goes at its end, with a default.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from gearline.errors import InvalidFile

# A number, ["register", its number], ["sum", [factor, dim, dim, ...], ...], or a function's name and its dims.
# It refers only to dims before it.
Formula = Any
# ["transpose", axes], ["reshape", lengths], ["slice", starts, steps, lengths], or ["decode", scale, zero].
Move = Sequence[Any]
R = TypeVar("R", bound=NamedTuple)


class Layer(NamedTuple):
    """A node of the model. Of its inputs and outputs, those that are known before a run have the name ""."""

    name: str
    op_type: str
    inputs: Sequence[str]
    outputs: Sequence[str]


class Held(NamedTuple):
    """A tensor of the model, and the `moves` that recover it from a value in memory."""

    name: str
    writer: str  # a layer, or "" for an input of a graph
    moves: Sequence[Move]


class Stored(NamedTuple):
    """A strided view of memory. It starts `start` elements after the sum of the registers `base` and `offset`."""

    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]  # in elements
    start: int
    base: int
    offset: int
    buffer: int  # -1 in the weights
    holds: Sequence[Held]


class Work(NamedTuple):
    """The values that a task or a host call reads and writes."""

    reads: Sequence[int] = ()
    writes: Sequence[int] = ()
    finite: bool = True  # whether the constants in its code are finite
    position: int = 0  # in the plan, where tasks and host calls are mixed
    gear: int = 0


class Block(NamedTuple):
    """A buffer's place in the shared region, in bytes, when all dims have their typical lengths."""

    buffer: int
    offset: int
    size: int


class DebugInfo(NamedTuple):
    layers: Sequence[Layer]
    dims: Sequence[Formula]
    dim_texts: Sequence[str]
    typical: dict[str, int]  # the lengths of the inputs' dims for which `blocks` hold
    values: Sequence[Stored]
    tasks: Sequence[Work]
    host_calls: Sequence[Work]
    ends: Sequence[Work]  # for each gear, or else one: it reads the outputs
    stops: Sequence[int]  # the context's POSITION at each of those
    blocks: Sequence[Block]

    def packed(self) -> bytes:
        return zlib.compress(json.dumps(self, separators=(",", ":")).encode())

    @classmethod
    def unpack(cls, packed: bytes) -> DebugInfo:
        try:
            raw = _record(cls, json.loads(zlib.decompress(packed)))
            values = (_record(Stored, item) for item in raw.values)
            return raw._replace(
                layers=[_record(Layer, item) for item in raw.layers],
                values=[value._replace(holds=[_record(Held, item) for item in value.holds]) for value in values],
                tasks=[_record(Work, item) for item in raw.tasks],
                host_calls=[_record(Work, item) for item in raw.host_calls],
                ends=[_record(Work, item) for item in raw.ends],
                blocks=[_record(Block, item) for item in raw.blocks],
            )
        except (zlib.error, LookupError, RecursionError, TypeError, ValueError) as error:
            raise InvalidFile("The model has no usable description of its values. Compile it again.") from error

    def type_text(self, value: Stored) -> str:
        return f"{value.dtype}[{', '.join(self.dim_texts[length] for length in value.shape)}]"


def _record(kind: type[R], items: Sequence[Any]) -> R:
    """Makes a record from its list, less the fields that a later release has added."""
    return kind(*items[: len(kind._fields)])
