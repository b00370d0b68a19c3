"""Branches, loops and calls to the host. Each engine runs these itself.

Conditions and counts are dims. Where a length in an output's type is one of the symbols in `binds`, the operator
gives that symbol its value. All other lengths must already agree, by construction or by a guard.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gearline.graph.core import Graph, Op, Opaque, Type, Value
from gearline.graph.dims import Dim, Symbol


@dataclass(frozen=True)
class Control(Op):
    pure = False
    effects = True

    types: tuple[Type | Opaque, ...]  # of the outputs
    binds: tuple[Symbol, ...]

    def infer(self, *inputs: Value) -> Sequence[Type | Opaque]:
        return self.types


@dataclass(frozen=True)
class If(Control):
    """Runs `then` if `test >= 0`, else `otherwise`. Both take the node's inputs."""

    test: Dim
    then: Graph
    otherwise: Graph

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise


@dataclass(frozen=True)
class Loop(Control):
    """Runs `body` for `index` = 0, 1, ..., while `index < trips` and the last round ended with `again >= 0`.

    The node's and the body's inputs are the `carried` values, and then values that stay the same. The body's outputs
    are the next carried values, and then values to stack. A carried value has the same type as an input of the body
    and as an output of the node, so a length that changes is a symbol of `binds`, bound anew for each round.
    A stacked output has the rounds on axis 0. Its other lengths that are in `binds` are those of the first round,
    which later rounds must keep, or 0 after no rounds.

    For each (position, axis) of `appended`, the body gives only what it adds to the end of that carried value, along
    that axis. The axes before it have length 1.
    """

    index: Symbol
    trips: Dim
    again: Dim  # may use symbols that the body binds
    carried: int
    body: Graph
    appended: tuple[tuple[int, int], ...] = ()

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)


@dataclass(frozen=True)
class Host(Control):
    """A call to the host engine: runs an ONNX model on the node's inputs, in Python. See `program.record.HostCall`.

    Each length of an output that is a plain tensor is a number, or a symbol of `binds`.
    """

    mode: Literal["reference", "interpret", "specialise", "collective", "summary"]
    model: bytes
    constants: tuple[str, ...] = ()
    waits: bool = False  # for work that an earlier call has begun, so it is best done late
    # "plain": built-in operators without subgraphs, which may be moved or run again. "codes": such a look-up of strings
    role: Literal["plain", "codes"] | None = None

    def __repr__(self) -> str:
        return f"Host({self.mode})"
