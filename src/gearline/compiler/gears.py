"""Compiles gears: versions of a model for fixed shapes, which share one file and one copy of equal weights.

This module checks the option, makes a graph for each gear, and writes the branch that picks one in a run.
`program/gears.py` is what the file records of them.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gearline.errors import InvalidInput, InvalidModel, InvalidOption, Unsupported, during, reworded
from gearline.graph import dims
from gearline.graph.core import Graph, Value
from gearline.graph.dims import LONGEST, Dim, Symbol
from gearline.graph.interner import Interner
from gearline.onnx_io.importer import Imported, ImportOptions
from gearline.plan.assembler import Register
from gearline.plan.emitter import Emitter
from gearline.program.gears import Binding, Gears, binding_text
from gearline.program.record import Slot
from gearline.program.variables import StatePlan

MOST_GEARS = 100

Declared = tuple[Imported, StatePlan]


def checked_gears(gears: object, ranges: Mapping[str, tuple[int, int]]) -> Gears:
    """Validates the option `gears`. `ranges` are those of the option `dims`."""
    if gears is None:
        return Gears()
    if not isinstance(gears, list | tuple) or not gears:
        raise InvalidOption(
            f'gears must be a list of at least one dict, such as [{{"batch": 1}}], not {gears!r}.', option="gears"
        )
    if len(gears) > MOST_GEARS:
        raise InvalidOption(
            f"gears has {len(gears)} entries, and may have at most {MOST_GEARS}.", option="gears", limit=MOST_GEARS
        )
    bindings = [_binding(gear) for gear in gears]
    for number, gear in enumerate(bindings):
        if gear.keys() != bindings[0].keys():
            raise InvalidOption(
                f"gears must all name the same dims, but has both {bindings[0]} and {gear}.", option="gears"
            )
        if gear in bindings[:number]:
            raise InvalidOption(f"gears must be distinct, but has {gear} twice.", option="gears")
    general = {name: ranges[name] for name in bindings[0] if name in ranges}
    for name, (low, high) in general.items():
        if low == high:
            raise InvalidOption(
                f"dims fixes {name!r} at {low}, so gears cannot vary it. Give it a range, or nothing.", option="gears"
            )
    return Gears(tuple(bindings), general)


def _binding(gear: object) -> Binding:
    def is_length(n: object) -> bool:
        return isinstance(n, numbers.Integral) and not isinstance(n, bool) and 0 <= int(n) <= LONGEST

    if not (isinstance(gear, Mapping) and gear and all(isinstance(d, str) and is_length(n) for d, n in gear.items())):
        raise InvalidOption(
            f'Each of gears must map names of dims to lengths, as {{"batch": 8}} does, not {gear!r}.', option="gears"
        )
    return {name: int(length) for name, length in gear.items()}


def for_all_gears(options: ImportOptions, gears: Gears) -> ImportOptions:
    """The import options for the interface. The gears' dims are unbounded, so the plan's error can list them."""
    if not gears.bindings:
        return options
    ranges = {name: lengths for name, lengths in options.ranges.items() if name not in gears.general}
    # What only a fixed shape lets the native engine run must not block this import.
    return replace(options, ranges=ranges, engines=tuple(dict.fromkeys([*options.engines, "host"])))


def gear_graphs(
    gears: Gears,
    options: ImportOptions,
    interface: Declared,
    declare: Callable[[ImportOptions], Declared],
) -> Iterator[Graph]:
    """Imports the model for each gear in turn."""
    for binding in (*gears.bindings, *gears.rests()):
        ranges = {**options.ranges, **{name: (length, length) for name, length in binding.items()}}
        subject = f"Among the gears, for {binding_text(binding) if binding in gears.bindings else 'general code'}"
        try:
            declared = declare(replace(options, ranges=ranges))
        except (InvalidModel, InvalidOption, Unsupported) as error:
            with during("import"):
                raise reworded(error, f"{subject}: {error}", dims=binding) from None
        if _outline(declared) != _outline(interface):
            raise Unsupported(f"{subject}: the variables change in another way than for other shapes.")
        yield declared[0].graph


def optimised_in_turn(graphs: Iterable[Graph], optimise: Callable[[Graph], None]) -> Iterator[Graph]:
    """Optimises each gear only when it is asked for, so that only one graph has its own packed weights."""
    constants = Interner()
    for graph in graphs:
        optimise(graph)
        for value in (value for part in graph.walk() for value in part.uses()):
            if value.data is not None and not value.opaque:
                value.data = constants.intern(value.data).reshape(value.data.shape)
        yield graph


def _outline(declared: Declared) -> object:
    """The names and updates that the runtime takes from the interface. Every gear must have the same."""
    imported, state = declared
    updates = [(x.name, x.result, x.growth, x.overwritten) for x in state.variables]
    return [x.name for x in imported.graph.inputs], imported.output_names, updates, state.growths


class GearedEmitter(Emitter):
    """Writes a plan that runs the first of `graphs` to fit the inputs' shapes.

    `interface` is the model for all shapes. It only declares the inputs and outputs.
    """

    def __init__(self, gears: Gears, graphs: Iterable[Graph], interface: Graph, *arguments: Any) -> None:
        self._gears, self._graphs, self._interface = gears, graphs, interface
        self._narrowed: dict[Symbol, None] = {}
        self._output_shapes: list[dict[str, tuple[int | str, ...]]] = []
        super().__init__(interface, *arguments)

    @property
    def gears(self) -> Gears:
        """The gears, with what has been found out about them."""
        return replace(self._gears, output_shapes=tuple(self._output_shapes[: len(self._gears.bindings)]))

    def _main_graphs(self, graph: Graph) -> Iterator[Graph]:
        """Opens a branch for each gear. What is written in it runs only if the gear fits, and ends the run."""
        asm = self.asm
        for gear in self._graphs:
            for name, y in zip(self._output_names, gear.outputs, strict=True):
                if y.opaque:
                    raise Unsupported(
                        f"gears need outputs that are numeric tensors of known rank, and {name!r} is not."
                    )
            outputs = zip(self._output_names, gear.outputs, strict=True)
            self._output_shapes.append({name: _shape(name, y, y.rank) for name, y in outputs})
            with asm.when(asm.dim(dims.minimum(0, *self._tests(gear)))):
                yield gear
        message: list[str | int] = ["No gear fits the inputs, which have"]
        for symbol in self._narrowed:
            message += [f" {symbol.name}=", asm.symbols[symbol], ","]
        message[-1] = f". The gears are: {self._gears}."
        asm.require(asm.constant(-1), InvalidInput.code, message, about=self._narrowed)

    def _tests(self, graph: Graph) -> Iterator[Dim]:
        """Dims that are all `>= 0` if the gear fits. It also gives the gear's symbols the interface's registers."""
        for outer, inner in zip(self._interface.inputs, graph.inputs, strict=True):
            if outer.opaque:
                if list(map(str, outer.type.shape or ())) != list(map(str, inner.type.shape or ())):
                    raise Unsupported(f"gears cannot fix a dim of input {outer.name!r}, which is a {outer.type}.")
                continue
            for length, own in zip(outer.shape, inner.shape, strict=True):
                if isinstance(symbol := dims.as_atom(length), Symbol):
                    if isinstance(twin := dims.as_atom(own), Symbol):
                        self.asm.symbols[twin] = self.asm.symbols[symbol]
                    if (bounds := dims.bounds(own)) != dims.bounds(length):
                        self._narrowed[symbol] = None
                        yield from (length - int(bounds[0]), int(bounds[1]) - length)

    def _output_slot(self, number: int, own: Slot) -> Slot:
        """The one slot that all gears share for an output. It is given the present gear's lengths."""
        if number not in self._outputs:
            extents = tuple(self.asm.fresh() for _ in own.extents or ())
            shape = _shape(own.name, self._interface.outputs[number], len(extents))
            self._outputs[number] = replace(own, shape=shape, extents=extents)
        shared = self._outputs[number]
        if len(own.shape or ()) != len(shared.shape or ()) or own.dtype != shared.dtype:
            raise Unsupported(f"Output {own.name!r} must have one rank and one type in all gears, and has not.")
        for register, length in zip(shared.extents or (), own.extents or (), strict=True):
            self.asm.set(Register(register), Register(length))
        return shared


def _shape(name: str, general: Value, rank: int) -> tuple[int | str, ...]:
    known: Sequence[Dim] | None = general.type.shape
    if known is None or len(known) != rank:
        return tuple(f"{name}[{axis}]" for axis in range(rank))
    return tuple(length if isinstance(length, int) else str(length) for length in known)
