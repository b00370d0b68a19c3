"""Fuses a depthwise convolution with its neighbours, so that the wide images between them stay in the cache."""

from __future__ import annotations

from dataclasses import replace

from gearline.cpu.ops.expand_depthwise import ExpandDepthwise
from gearline.cpu.ops.packed import Depthwise, PackedConv, is_pointwise
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import F32
from gearline.graph.listeners import decline
from gearline.passes.chains import activation_from, obstacle
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_LONGEST_SUM = 32  # of a first convolution that is not 1 x 1. The rows between bands are computed twice.
_LOWEST_IMAGE = 24  # rows. With the last convolution fused in, threads can share only those.


def expand_depthwise(graph: Graph, settings: Settings) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, Depthwise):
            return _with_first(b, node, node.op, settings.target.l2_bytes)
        return _with_last(b, node, node.op, settings.target.l2_bytes) if isinstance(node.op, PackedConv) else None

    rewrite(graph, rule)


def _bytes(x: Value) -> int:
    return dims.typical(x.size) * F32.itemsize


def _with_first(b: Rewriter, node: Node, op: Depthwise, cache_bytes: int) -> Value | None:
    wide, w = node.inputs
    if not (found := activation_from(b, PackedConv, wide)):
        decline("expand_depthwise", node, obstacle(b, PackedConv, wide, "a convolution"))
        return None
    first, (x, *_) = found.start.op, found.start.inputs
    assert isinstance(first, PackedConv)
    plain = (x.rank, x.dtype, first.conv.groups) == (4, F32, 1)
    if not (is_pointwise(first) or (plain and dims.at_most(dims.product(first.kernel) * x.shape[3], _LONGEST_SUM))):
        decline("expand_depthwise", node, "the convolution before it is not a 1 x 1 or a shallow one in float32")
        return None
    if _bytes(wide) < cache_bytes // 8:
        decline("expand_depthwise", node, "the image between the two is small enough to stay in the cache anyway")
        return None
    b.absorb(*found.values)
    return b.emit(ExpandDepthwise(first, found.chain, op.conv), *found.start.inputs, w, *found.extras)


def _with_last(b: Rewriter, node: Node, op: PackedConv, cache_bytes: int) -> Value | None:
    wide = node.inputs[0]
    if not is_pointwise(op) or dims.typical(wide.shape[1]) < _LOWEST_IMAGE or _bytes(wide) < cache_bytes // 4:
        return None
    if not (found := activation_from(b, ExpandDepthwise, wide)):
        return None
    fused = found.start.op
    assert isinstance(fused, ExpandDepthwise)
    if fused.last or _bytes(node.inputs[1]) > cache_bytes // 4:
        return None
    b.absorb(*found.values)
    return b.emit(replace(fused, last=op, last_chain=found.chain), *found.start.inputs, node.inputs[1], *found.extras)
