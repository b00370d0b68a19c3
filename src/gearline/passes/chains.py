"""Finds the elementwise steps between two operators that are to be fused."""

from __future__ import annotations

from dataclasses import dataclass

from gearline.graph.core import Node, Op, Value
from gearline.graph.dtypes import F32
from gearline.ops.chain import Chain
from gearline.ops.elementwise import Map
from gearline.passes.rewrite import Rewriter

_MOST_STEPS = 8


@dataclass(frozen=True)
class Found:
    start: Node
    chain: Chain
    extras: tuple[Value, ...]
    values: tuple[Value, ...]  # all that the fusion makes unnecessary


def obstacle(b: Rewriter, kind: type[Op], value: Value, wanted: str) -> str:
    """Why `chain_from` finds nothing. `wanted` names the kind of operator for users."""
    if (reason := _obstacle(b, kind, value, 2 * _MOST_STEPS)) is None:
        return f"its input does not come from {wanted} through elementwise steps that keep the shape"
    return reason or f"more than {_MOST_STEPS} elementwise steps lie between it and {wanted}"


def _obstacle(b: Rewriter, kind: type[Op], value: Value, room: int) -> str | None:
    """None if no steps at all lead from such an operator to `value`, and "" if nothing is wrong with them."""
    pending, seen = [(value, "", room)], set()
    for x, reason, left in pending:
        if (node := x.producer) is None or x in seen:
            continue
        seen.add(x)
        name = f"the result of {node.origin[-1]!r}" if node.origin else "a result on the way"
        if b.uses[x] != 1:
            reason = f"{name} is needed elsewhere too"
        elif x.dtype != F32:
            reason = f"{name} is {x.dtype.name}, not float32"
        if isinstance(node.op, kind):
            return reason
        if left and isinstance(node.op, Map):
            pending += [(y, reason, left - 1) for y in node.inputs if y.shape == x.shape]
    return None


def chain_from(
    b: Rewriter, kind: type[Op], value: Value, room: int = _MOST_STEPS, *, shared: bool = False
) -> Found | None:
    """The float32 steps that lead from an operator of this kind to `value`, if nothing else reads their results.

    `value` itself may be `shared` by several readers.
    """
    node = value.producer
    if node is None or (b.uses[value] != 1 and not shared) or value.dtype != F32:
        return None
    if isinstance(node.op, kind):
        return Found(node, Chain(()), (), (value,))
    if not room or not isinstance(node.op, Map):
        return None
    for position, x in enumerate(node.inputs):
        if x.type == value.type and (found := chain_from(b, kind, x, room - 1)):
            others = (*node.inputs[:position], *node.inputs[position + 1 :])
            chain = Chain((*found.chain.steps, (node.op, position, len(others))))
            return Found(found.start, chain, found.extras + others, (*found.values, value))
    return None
