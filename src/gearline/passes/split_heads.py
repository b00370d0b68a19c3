"""Gives an attention one shape from its first product to its second, so that it can be fused.

Some models merge the batch and the heads for the products, and split them again only to add a mask.
"""

from __future__ import annotations

from gearline.graph import dims
from gearline.graph.core import Node, Value
from gearline.graph.dims import Shape
from gearline.ops.elementwise import Map
from gearline.ops.movement import Reshape
from gearline.ops.products import MatMul
from gearline.ops.reduce import Softmax
from gearline.passes.lineage import hand_over
from gearline.passes.rewrite import Rewriter, rule_pass

_LONGEST_PATH = 12


@rule_pass
def split_heads(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, MatMul) or node.inputs[1].rank < 3:
        return None
    weights, v = node.inputs
    path = _path(b, weights, _LONGEST_PATH)
    if not {Reshape, Softmax} <= {type(step.op) for step in path} or weights.shape[:-1] != node.output.shape[:-1]:
        return None
    leading = max((step.output.shape[:-2] for step in path), key=len)

    def factor(x: Value, own: Shape) -> Value:
        """An operand of a step whose result has the leading axes `own`."""
        return b.reshape(b.expand(x, (*own, *x.shape[-2:])), (*leading, *x.shape[-2:]))

    def term(x: Value, own: Shape) -> Value:
        """The same, but it stays small where it can broadcast."""
        if own == leading:
            return x
        return b.reshape(x, x.shape[-2:]) if dims.product(x.shape[:-2]) == 1 else factor(x, own)

    last, (old, new) = b.origin, (weights, weights)
    for step in path:
        b.origin, own = step.origin, step.output.shape[:-2]
        if isinstance(step.op, MatMul):
            new = b.emit(step.op, *(factor(x, own) for x in step.inputs))
        elif not isinstance(step.op, Reshape):
            new = b.emit(step.op, *(new if x is old else term(x, own) for x in step.inputs))
        hand_over(old := step.output, b.reshape(new, step.output.shape))  # for dumps
    b.origin = last
    return b.reshape(b.emit(node.op, new, factor(v, weights.shape[:-2])), node.output.shape)


def _path(b: Rewriter, y: Value, room: int) -> list[Node]:
    """A product, and the steps that lead from it to `y`. They keep the last two axes, and each has one reader."""
    if not (node := y.producer) or b.uses[y] != 1 or not room:
        return []
    if isinstance(node.op, MatMul):
        return [node] if node.inputs[1].rank > 2 else []
    for x in node.inputs if isinstance(node.op, Map | Softmax | Reshape) else ():
        same = x.shape[-2:] == y.shape[-2:] if isinstance(node.op, Reshape) else x.shape == y.shape
        if same and (earlier := _path(b, x, room - 1)):
            return [*earlier, node]
    return []
