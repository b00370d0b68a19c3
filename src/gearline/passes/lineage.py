"""Tracks, for debug info, which values hold the ONNX model's tensors, in whatever layout the passes leave them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gearline.graph.core import Alias, Graph, Node, Op, Value
from gearline.ops.control import Loop
from gearline.ops.movement import Reshape, Slice, Transpose

_MOST_MOVES = 8  # so that a long chain of movements takes linear time


@dataclass(frozen=True)
class Decode(Op):
    """Dequantises: `(codes - zero) * scale`. It occurs only among an alias's moves, and never in a graph."""

    scale: float
    zero: int


@dataclass(frozen=True)
class Repad(Op):
    """Spreads packed tokens `[1, tokens, ...]` to `[batch, sequence, ...]`. It too occurs only among moves."""


def hand_packed(x: Value, packed: Value, moves: Sequence[Op]) -> None:
    """Notes that these moves make of `packed` what `x` holds, at the positions that a run has kept."""
    if packed.data is None:
        packed.holds += [Alias(alias.name, alias.layer, (*moves, *alias.moves)) for alias in x.holds]


def hand_codes(x: Value, codes: Value, scale: float, zero: int) -> None:
    """Notes that quantised `codes` hold what `x` does, since often only they are stored."""
    _give(codes, Decode(scale, zero), x.holds)


def hand_over(old: Value, new: Value) -> None:
    """Gives a value the aliases of the one that it replaces."""
    if new.data is None and new is not old:
        new.holds += old.holds


def hand_back(node: Node) -> None:
    """Gives the input of a movement the aliases of its result."""
    if isinstance(node.op, Transpose | Reshape | Slice):
        _give(node.inputs[0], node.op, node.output.holds)


def spread(graph: Graph) -> None:
    """Passes aliases along the movements of a finished graph, since any value on the way may be the one in memory."""
    for node in reversed(graph.nodes):
        hand_back(node)
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Transpose | Reshape):
            (x,), known = node.inputs, {(alias.name, alias.layer) for alias in node.output.holds}
            back = Transpose(op.inverse) if isinstance(op, Transpose) else Reshape(x.shape)
            _give(node.output, back, [alias for alias in x.holds if (alias.name, alias.layer) not in known])
        for subgraph in op.subgraphs:
            first = op.carried if isinstance(op, Loop) else 0
            for outer, inner in zip(node.inputs[first:], subgraph.inputs[first:], strict=True):
                hand_over(outer, inner)
            spread(subgraph)


def _give(value: Value, move: Op, aliases: list[Alias]) -> None:
    if value.data is None:
        value.holds += [Alias(x.name, x.layer, (move, *x.moves)) for x in aliases if len(x.moves) < _MOST_MOVES]
