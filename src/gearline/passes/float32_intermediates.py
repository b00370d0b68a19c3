"""Keeps float16 and bfloat16 intermediates in float32, so that they neither overflow nor round at every step.

They are rounded at the graph's outputs, at explicit casts, and for what needs their bits. Inputs, weights and all that
is only moved out of those stay in 16 bits. `ops/halves.py` has the terms.

Each node becomes its float32 form and a cast back to its type. Readers look through that cast, so it stays only where
rounding is due. The pass takes the outermost graph, and works inwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gearline.graph.core import Graph, Node, Type, Value, constant
from gearline.graph.dtypes import F32
from gearline.ops.build import GraphBuilder
from gearline.ops.control import Control, If, Loop
from gearline.ops.elementwise import Map
from gearline.ops.halves import in_float32, is_half, needs_halves, only_moves
from gearline.ops.products import Conv, MatMul
from gearline.passes.lineage import hand_over
from gearline.passes.rewrite import Rewriter, Settings, rewrite


def float32_intermediates(graph: Graph, settings: Settings | None = None) -> None:
    outputs = set(graph.outputs)

    def rule(b: Rewriter, node: Node) -> list[Value] | None:
        results = _control(b, node, node.op, outputs) if isinstance(node.op, If | Loop) else _wide(b, node, outputs)
        if results is None:
            return None
        pairs = list(zip(node.outputs, results, strict=True))
        for old, new in pairs:
            if old.type != new.type and old not in outputs:
                hand_over(old, new)
        return [new if old.type == new.type else b.cast(new, old.dtype) for old, new in pairs]

    rewrite(graph, rule)


def _unrounded(x: Value) -> Value | None:
    """What a half was rounded from, unless the model asks for that rounding."""
    if x.unrounded is not None:
        return constant(x.unrounded, x.name)
    made = x.made_by(Map) if is_half(x.type) else None
    return made[1][0] if made and made[0].function == "cast" and not made[0].explicit else None


def _widened(b: GraphBuilder, x: Value) -> Value:
    return b.cast(_unrounded(x) or x, F32) if is_half(x.type) else x


def _wide(b: Rewriter, node: Node, outputs: set[Value]) -> list[Value] | None:
    """The node's results from float32 arithmetic, or None if it stays as it is."""
    op, halves = node.op, [x for x in node.inputs if is_half(x.type)]
    if isinstance(op, Control) or needs_halves(op):
        return None
    exact = [x for x in halves if not _unrounded(x)]
    if isinstance(op, Map) and op.function == "cast":
        if halves == exact and (op.explicit or not is_half(node.output.type)):
            return None
        x, op = _widened(b, node.inputs[0]), in_float32(op)
        assert isinstance(op, Map)
        return [b.emit(op, x) if op.explicit else b.cast(x, op.dtype)]
    # An output that joins an input and something new, as a cache of keys does, is not worth a copy in float32.
    joins = not outputs.isdisjoint(node.outputs) and any(x.data is None for x in exact)
    if not halves or (only_moves(op) and (halves == exact or joins)):
        return None
    if isinstance(op, MatMul | Conv) and node.inputs[1] in exact:  # products widen their weights themselves
        return b.emit_all(op, _widened(b, node.inputs[0]), node.inputs[1])
    return b.emit_all(in_float32(op), *(_widened(b, x) for x in node.inputs))


def _control(b: Rewriter, node: Node, op: If | Loop, outputs: set[Value]) -> list[Value] | None:
    """Passes float32 into and out of the subgraphs, and from one round of a loop to the next."""
    carried = op.carried if isinstance(op, Loop) else 0
    entering = [i for i, x in enumerate(node.inputs) if is_half(x.type) and (i < carried or _unrounded(x))]
    leaving = [i for i, y in enumerate(node.outputs) if is_half(y.type) and (i < carried or y not in outputs)]
    for part in op.subgraphs:
        _widen_border(part, entering, leaving, node.origin)
        float32_intermediates(part)
    if not entering and not leaving:
        return None
    types = tuple(Type(F32, y.shape) if i in leaving else y.type for i, y in enumerate(node.outputs))
    inputs = [_widened(b, x) if i in entering else x for i, x in enumerate(node.inputs)]
    return b.emit_all(replace(op, types=types), *inputs)


def _widen_border(graph: Graph, inputs: Sequence[int], outputs: Sequence[int], origin: tuple[str, ...]) -> None:
    for i in inputs:
        old = graph.inputs[i]
        graph.inputs[i] = Value(Type(F32, old.shape), old.name)
        old.producer = Node(Map("cast", old.dtype), [graph.inputs[i]], [old], origin)
        graph.nodes.insert(0, old.producer)
    b = GraphBuilder(graph)
    b.origin = origin
    for i in outputs:
        graph.outputs[i] = b.cast(graph.outputs[i], F32)
