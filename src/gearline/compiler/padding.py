"""The option `padding`: checks the mask that it names. `passes/pack_tokens.py` does the work."""

from __future__ import annotations

from collections.abc import Collection

from gearline.errors import InvalidOption
from gearline.graph import dims
from gearline.graph.core import Graph, Type, Value
from gearline.graph.dims import Dim, Symbol
from gearline.ops.build import GraphBuilder
from gearline.ops.symbols import Require
from gearline.passes.lineage import hand_over
from gearline.validation import unknown_in_option


def check_padding(name: object, disabled: Collection[str]) -> None:
    if not isinstance(name, str | None):
        raise InvalidOption(
            f'padding must be the name of an input, such as "attention_mask", or None, not {name!r}.',
            option="padding",
            given=name,
        )
    if name is not None and "pack_tokens" in disabled:
        raise InvalidOption(
            "padding needs the pass pack_tokens, which disable turns off.", option="padding", given=name
        )


def declare_padding(graph: Graph, name: str) -> None:
    """Checks the mask, and says in the graph that the other inputs which it meets have its batch and its sequence."""
    mask = next((x for x in graph.inputs if x.name == name), None)
    if mask is None:
        raise unknown_in_option("padding", name, [x.name for x in graph.inputs])
    if not isinstance(mask.type, Type) or mask.rank != 2:
        raise InvalidOption(
            f"padding names {name!r}, a {mask.type}, but a mask must have the shape [batch, sequence].",
            option="padding",
            given=name,
        )
    if (renames := _twins(graph, mask)) and not any(node.op.effects and node.outputs for node in graph.nodes):
        _rename(graph, renames, mask)


def _twins(graph: Graph, mask: Value) -> dict[Symbol, Dim]:
    """The dims of other inputs that the graph broadcasts with the mask's, as in a file that leaves its axes unnamed."""
    tests = [node.op.test for node in graph.nodes if isinstance(node.op, Require)]
    groups = [symbols for test in tests if len(symbols := dims.symbols_of(test)) > 1]
    renames: dict[Symbol, Dim] = {}
    for axis, length in enumerate(mask.shape):
        others = (x.shape[axis] for x in graph.inputs if not x.opaque and x.rank > 1)
        candidates = {atom for atom in map(dims.as_atom, others) if isinstance(atom, Symbol)}
        reached = dims.symbols_of(length)
        for _ in candidates:
            reached = reached.union(*(group for group in groups if group <= candidates and group & reached))
        renames |= dict.fromkeys(reached - dims.symbols_of(*mask.shape), length)
    return renames


def _rename(graph: Graph, renames: dict[Symbol, Dim], mask: Value) -> None:
    b, nodes, graph.nodes = GraphBuilder(graph), graph.nodes, []
    values: dict[Value, Value] = {}
    b.origin = nodes[0].origin
    for x in graph.inputs:
        if not x.opaque:
            shape = [dims.substitute(length, renames) for length in x.shape]
            values[x] = b.fit(x, shape, f"the lengths of {x.name!r} and {mask.name!r}")
    for node in nodes:
        b.origin = node.origin
        if isinstance(node.op, Require) and dims.at_most(0, dims.substitute(node.op.test, renames)):
            continue
        results = b.emit_all(node.op.at(renames), *(values.get(x, x) for x in node.inputs))
        for old, new in zip(node.outputs, results, strict=True):
            values[old] = new
            hand_over(old, new)
    graph.outputs = [values.get(y, y) for y in graph.outputs]
