"""Computes at compile time what depends only on constants."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gearline.errors import InvalidInput
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value, constant
from gearline.graph.dtypes import F32, Array
from gearline.ops.check import Checked
from gearline.ops.elementwise import Map
from gearline.ops.halves import is_half
from gearline.ops.movement import Pad
from gearline.passes.rewrite import Settings, rewrite

# A result with more elements than this is folded only if its inputs have at least half as many. Larger ones, such
# as broadcasts, are cheaper to compute in the kernel that reads them than to store.
MOST_NEW_ELEMENTS = 1 << 20
_MOST_STEPS = 32
_MOST_WIDENED = 1 << 14  # elements of a 16-bit constant that is stored as float32 for the sake of maps alone


@dataclass(frozen=True)
class _Unfolded:
    """A result of constants that is too large to keep. It may still be a step towards one that is not.

    The scales of blocks of weights are such: repeated they are a broadcast, but applied they are the weights.
    """

    node: Node
    sources: frozenset[Value]  # the constants that it comes from
    largest: int  # the most elements of any step towards it
    steps: int


def fold_constants(graph: Graph, settings: Settings) -> None:
    unfolded: dict[Value, _Unfolded] = {}
    stored = {x for node in graph.nodes if not isinstance(node.op, Map) for x in node.inputs}.union(graph.outputs)
    rewrite(graph, lambda b, node: _fold(node, unfolded, stored))


def _doubles_weights(node: Node) -> bool:
    widens = node.op == Map("cast", F32) and is_half(node.inputs[0].type)
    return widens and _elements(node.inputs) > _MOST_WIDENED


def _fold(node: Node, unfolded: dict[Value, _Unfolded], stored: set[Value]) -> list[Value] | None:
    """Folds a node, or notes it in `unfolded`. `stored` has the values that anything but a map reads."""
    op = node.op
    known = all(x.data is not None or x in unfolded for x in node.inputs)
    if not known or not (op.pure or isinstance(op, Checked)) or not node.outputs or not op.is_static:
        return None
    earlier = [unfolded[x] for x in node.inputs if x in unfolded]
    sources = frozenset(x for x in node.inputs if x.data is not None).union(*(step.sources for step in earlier))
    largest = max([_elements(node.outputs), *(step.largest for step in earlier)])
    growth = 64 if isinstance(op, Pad) else 2  # packing pads narrow weights to a whole panel
    large = largest > max(MOST_NEW_ELEMENTS, growth * _elements(sources))
    if large or (_doubles_weights(node) and node.output not in stored):
        if (steps := 1 + sum(step.steps for step in earlier)) <= _MOST_STEPS:
            unfolded.update(dict.fromkeys(node.outputs, _Unfolded(node, sources, largest, steps)))
        return None
    try:
        return [constant(data, y.name) for data, y in zip(_evaluate(node, unfolded), node.outputs, strict=True)]
    except InvalidInput:  # such as an index out of range, which is an error only if this node ever runs
        return None


def _elements(values: Iterable[Value]) -> int:
    return dims.static(sum((value.size for value in values), 0))


def _evaluate(node: Node, unfolded: dict[Value, _Unfolded]) -> Sequence[Array]:
    def array(x: Value) -> Array:
        if x.data is not None:
            return x.data
        step = unfolded[x].node
        return _evaluate(step, unfolded)[step.outputs.index(x)]

    return node.op.evaluate(*map(array, node.inputs))
