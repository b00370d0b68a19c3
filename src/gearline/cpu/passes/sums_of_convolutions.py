"""Makes one 1 x 1 convolution of two whose results are added, as at a shortcut, if their inputs are much narrower."""

from __future__ import annotations

import functools

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import F32
from gearline.ops.elementwise import Map
from gearline.ops.products import Conv
from gearline.passes.rewrite import Rewriter, Settings, operands, rewrite


def sums_of_convolutions(graph: Graph, settings: Settings) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Map):
            return None
        y = node.output
        terms = [term for x in operands(y, "add") if (term := _term(b, x))]
        if len(terms) != 2 or any(conv.output.type != y.type for conv, _ in terms):
            return None
        inputs, weights = ([conv.inputs[i] for conv, _ in terms] for i in (0, 1))
        if not dims.at_most(2 * (inputs[0].shape[-1] + inputs[1].shape[-1]), y.shape[-1]):
            return None
        large = dims.typical(y.size) * F32.itemsize > settings.target.l2_bytes
        if not settings.choices.alike_in_all_gears(("sum", node.origin), large):
            return None
        b.absorb(*(conv.output for conv, _ in terms))
        total = b.emit(terms[0][0].op, b.concat(inputs, -1), b.concat(weights, -2))
        biases = [bias for _, bias in terms if bias]
        return b.add(total, functools.reduce(b.add, biases)) if biases else total

    rewrite(graph, rule)


def _term(b: Rewriter, y: Value) -> tuple[Node, Value | None] | None:
    """The plain 1 x 1 convolution that gives `y` and nothing else, and its bias."""
    bias = None
    if (pair := operands(y, "add")) and pair[1].data is not None and b.uses[y] == 1:
        y, bias = pair
    if not (made := y.made_by(Conv)) or not y.producer or b.uses[y] != 1:
        return None
    op, (x, w) = made
    plain = op.is_pointwise(w.shape[:-2]) and max(*op.strides, op.groups) == 1
    return (y.producer, bias) if plain and w.data is not None and x.dtype == w.dtype == F32 else None
