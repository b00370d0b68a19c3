"""The option `gears`: the model is compiled once for each, and the results share their constants."""

from __future__ import annotations

import hashlib
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from gearline.errors import InvalidModel, InvalidOption, Unsupported
from gearline.graph.core import Graph
from gearline.graph.dims import LONGEST
from gearline.graph.dtypes import Array
from gearline.onnx_io.importer import Imported, ImportOptions
from gearline.plan.gears import Gearing
from gearline.program.gears import Binding, Gears, binding_text
from gearline.program.variables import StatePlan

MOST_GEARS = 100

Declared = tuple[Imported, StatePlan]


def checked_gears(gears: object, ranges: Mapping[str, tuple[int, int]]) -> Gears:
    """`ranges` are those of the option `dims`."""
    if gears is None:
        return Gears()
    if not isinstance(gears, list | tuple) or not gears:
        raise InvalidOption(f'gears must be a list of at least one dict, such as [{{"batch": 1}}], not {gears!r}.')
    if len(gears) > MOST_GEARS:
        raise InvalidOption(f"gears has {len(gears)} entries, and may have at most {MOST_GEARS}.")
    bindings = [_binding(gear) for gear in gears]
    for number, gear in enumerate(bindings):
        if gear.keys() != bindings[0].keys():
            raise InvalidOption(f"gears must all name the same dims, but has both {bindings[0]} and {gear}.")
        if gear in bindings[:number]:
            raise InvalidOption(f"gears must be distinct, but has {gear} twice.")
    general = {name: ranges[name] for name in bindings[0] if name in ranges}
    for name, (low, high) in general.items():
        if low == high:
            raise InvalidOption(f"dims fixes {name!r} at {low}, so gears cannot vary it. Give it a range, or nothing.")
    return Gears(tuple(bindings), general)


def _binding(gear: object) -> Binding:
    def is_length(n: object) -> bool:
        return isinstance(n, numbers.Integral) and not isinstance(n, bool) and 0 <= int(n) <= LONGEST

    if not (isinstance(gear, Mapping) and gear and all(isinstance(d, str) and is_length(n) for d, n in gear.items())):
        raise InvalidOption(f'Each of gears must map names of dims to lengths, as {{"batch": 8}} does, not {gear!r}.')
    return {name: int(length) for name, length in gear.items()}


def for_all_gears(options: ImportOptions, gears: Gears) -> ImportOptions:
    """Their dims are unbounded, so that it is the plan which refuses a shape, and can list the gears."""
    if not gears.bindings:
        return options
    ranges = {name: lengths for name, lengths in options.ranges.items() if name not in gears.general}
    # What only a fixed shape lets the native engine run must not block this import.
    return replace(options, ranges=ranges, engines=tuple(dict.fromkeys([*options.engines, "host"])))


def gearing(
    gears: Gears,
    options: ImportOptions,
    interface: Declared,
    declare: Callable[[ImportOptions], Declared],
    optimise: Callable[[Graph], None],
) -> Gearing:
    """Graphs are made as they are asked for, so that only one at a time has a copy of the packed weights."""

    def graphs() -> Iterator[Graph]:
        constants: dict[Hashable, Array] = {}
        for binding in (*gears.bindings, *gears.rests()):
            ranges = {**options.ranges, **{name: (length, length) for name, length in binding.items()}}
            subject = f"Among the gears, for {binding_text(binding) if binding in gears.bindings else 'general code'}"
            try:
                declared = declare(replace(options, ranges=ranges))
            except (InvalidModel, InvalidOption, Unsupported) as error:
                raise type(error)(f"{subject}: {error}") from None
            if _outline(declared) != _outline(interface):
                raise Unsupported(f"{subject}: the variables change in another way than for other shapes.")
            optimise(graph := declared[0].graph)
            _share_constants(graph, constants)
            yield graph

    return Gearing(graphs(), str(gears))


def _outline(declared: Declared) -> object:
    """What the runtime takes from the interface, and relies on in every gear."""
    imported, state = declared
    updates = [(x.name, x.result, x.growth, x.overwritten) for x in state.variables]
    return [x.name for x in imported.graph.inputs], imported.output_names, updates, state.growths


def _share_constants(graph: Graph, known: dict[Hashable, Array]) -> None:
    """Makes equal constants views of one array, which the blob then stores once."""
    for part in graph.walk():
        for value in part.uses():
            if (data := value.data) is not None and not value.opaque:
                digest = hashlib.sha256(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data).digest()
                value.data = known.setdefault((data.dtype, data.squeeze().shape, digest), data).reshape(data.shape)
