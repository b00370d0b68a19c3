"""Finds the elementwise steps between two operators that are to be fused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from gearline.graph.core import Node, Op, Value
from gearline.graph.dtypes import BOOL, F32
from gearline.ops.chain import Activation, Chain
from gearline.ops.elementwise import Map
from gearline.passes.rewrite import Rewriter

_MOST_STEPS = 8

Steps = TypeVar("Steps", Chain, Activation)


@dataclass(frozen=True)
class Found(Generic[Steps]):
    start: Node
    chain: Steps
    extras: tuple[Value, ...]
    values: tuple[Value, ...]  # all that the fusion makes unnecessary


def obstacle(b: Rewriter, kind: type[Op], value: Value, wanted: str) -> str:
    """Why no steps are found. `wanted` names the kind of operator for users."""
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


def chain_from(b: Rewriter, kind: type[Op], value: Value, room: int = _MOST_STEPS) -> Found[Chain] | None:
    """The float32 steps in a row that lead from an operator of this kind to `value`, if each result has one reader."""
    node = value.producer
    if node is None or b.uses[value] != 1 or value.dtype != F32:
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


def activation_from(b: Rewriter, kind: type[Op], value: Value, *, shared: bool = False) -> Found[Activation] | None:
    """The float32 steps that lead from an operator of this kind to `value`, if nothing else reads their results.

    `value` itself may be `shared` by several readers.
    """
    if value.dtype != F32 or (b.uses[value] != 1 and not shared):
        return None
    earlier: dict[Node, None] = {}  # in an order in which they can run

    def visit(x: Value, room: int) -> None:
        if (node := x.producer) and node not in earlier and x.shape == value.shape and x.dtype in (F32, BOOL):
            for operand in node.inputs if room and isinstance(node.op, Map) else ():
                visit(operand, room - 1)
            earlier[node] = None

    visit(value, _MOST_STEPS)
    starts = (node for node in earlier if isinstance(node.op, kind))
    return next((found for start in starts if (found := _closed(b, start, list(earlier), value))), None)


def _closed(b: Rewriter, start: Node, nodes: Sequence[Node], end: Value) -> Found[Activation] | None:
    """The maps among `nodes` that depend on `start`, if they alone read what they compute on their way to `end`."""
    values, steps = [start.output], list[tuple[Map, list[Value]]]()
    for node in nodes:
        if isinstance(node.op, Map) and any(x in values for x in node.inputs):
            values.append(node.output)
            steps.append((node.op, node.inputs))
    reads = Counter(x for _, inputs in steps for x in inputs)
    if values[-1] is not end or len(steps) > 2 * _MOST_STEPS or any(reads[x] != b.uses[x] for x in values[:-1]):
        return None
    extras = tuple(x for x in reads if x not in values)
    number = [values[0], *extras, *values[1:]].index
    activation = Activation(tuple((op, tuple(map(number, inputs))) for op, inputs in steps), len(extras))
    return Found(start, activation, extras, tuple(values))
