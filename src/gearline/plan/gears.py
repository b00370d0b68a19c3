"""The steps that give a plan gears: graphs for narrower shapes, behind one set of inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from gearline.errors import InvalidInput, Unsupported
from gearline.graph import dims
from gearline.graph.core import Graph, Value
from gearline.graph.dims import Dim, Symbol
from gearline.plan.assembler import Assembler, Register
from gearline.program.record import Slot


@dataclass(frozen=True)
class Gearing:
    graphs: Iterable[Graph]  # the first that fits a run's shapes is taken
    listing: str  # for the message when none does


class Gearbox:
    """`interface` is the model for all shapes. Only the types of its inputs and outputs matter."""

    def __init__(self, asm: Assembler, interface: Graph, gearing: Gearing) -> None:
        self._asm, self._interface, self._gearing = asm, interface, gearing
        self._outputs: dict[int, Slot] = {}
        self._narrowed: dict[Symbol, None] = {}

    def branches(self) -> Iterator[Graph]:
        """What is written before the next graph is asked for runs only if this one fits, and must end the run."""
        asm = self._asm
        for graph in self._gearing.graphs:
            with asm.when(asm.dim(dims.minimum(0, *self._tests(graph)))):
                yield graph
        message: list[str | int] = ["No gear fits the inputs, which have"]
        for symbol in self._narrowed:
            message += [f" {symbol.name}=", asm.symbols[symbol], ","]
        message[-1] = f". The gears are: {self._gearing.listing}."
        asm.require(asm.constant(-1), InvalidInput.code, message)

    def _tests(self, graph: Graph) -> Iterator[Dim]:
        """None is negative if the graph fits. Its own symbols get the registers that the runtime writes."""
        for outer, inner in zip(self._interface.inputs, graph.inputs, strict=True):
            if outer.opaque:
                if list(map(str, outer.type.shape or ())) != list(map(str, inner.type.shape or ())):
                    raise Unsupported(f"gears cannot fix a dim of input {outer.name!r}, which is a {outer.type}.")
                continue
            for length, own in zip(outer.shape, inner.shape, strict=True):
                if isinstance(symbol := dims.as_atom(length), Symbol):
                    if isinstance(twin := dims.as_atom(own), Symbol):
                        self._asm.symbols[twin] = self._asm.symbols[symbol]
                    if (bounds := dims.bounds(own)) != dims.bounds(length):
                        self._narrowed[symbol] = None
                        yield from (length - int(bounds[0]), int(bounds[1]) - length)

    def share(self, number: int, own: Slot) -> Slot:
        """The output as the runtime sees it, whose extents are given the present graph's."""
        if number not in self._outputs:
            extents = tuple(self._asm.fresh() for _ in own.extents or ())
            shape = _shape(own.name, self._interface.outputs[number], len(extents))
            self._outputs[number] = replace(own, shape=shape, extents=extents)
        shared = self._outputs[number]
        if len(own.shape or ()) != len(shared.shape or ()) or own.dtype != shared.dtype:
            raise Unsupported(f"Output {own.name!r} must have one rank and one type in all gears, and has not.")
        for register, length in zip(shared.extents or (), own.extents or (), strict=True):
            self._asm.set(Register(register), Register(length))
        return shared


def _shape(name: str, general: Value, rank: int) -> tuple[int | str, ...]:
    known: Sequence[Dim] | None = general.type.shape
    if known is None or len(known) != rank:
        return tuple(f"{name}[{axis}]" for axis in range(rank))
    return tuple(length if isinstance(length, int) else str(length) for length in known)
