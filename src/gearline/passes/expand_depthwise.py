"""Fuses a 1 x 1 convolution with the depthwise one after it, so that the wide image between them stays in the cache."""

from __future__ import annotations

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import F32
from gearline.graph.listeners import decline
from gearline.ops.packed import Depthwise, ExpandDepthwise, PackedConv
from gearline.ops.products import Conv
from gearline.passes.chains import chain_from, obstacle
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_POINTWISE = Conv((1, 1), (1, 1), (0, 0), (0, 0))


def expand_depthwise(graph: Graph, settings: Settings) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Depthwise):
            return None
        if not (found := chain_from(b, PackedConv, node.inputs[0])):
            decline("expand_depthwise", node, obstacle(b, PackedConv, node.inputs[0], "a convolution"))
            return None
        first = found.start.op
        assert isinstance(first, PackedConv)
        pointwise = (first.conv, first.kernel, first.tile.operands.rows) == (_POINTWISE, (1, 1), F32)
        if not pointwise:
            decline("expand_depthwise", node, "the convolution before it is not a plain 1 x 1 one in float32")
            return None
        if dims.typical(node.inputs[0].size) * 4 < settings.target.l2_bytes // 8:
            decline("expand_depthwise", node, "the image between the two is small enough to stay in the cache anyway")
            return None
        b.absorb(*found.values)
        op = ExpandDepthwise(first.tile, first.columns, found.chain, node.op.conv)
        return b.emit(op, *found.start.inputs, node.inputs[1], *found.extras)

    rewrite(graph, rule)
