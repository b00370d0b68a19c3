"""Fuses a shallow convolution with a pool that shrinks its result, which then never reaches memory."""

from __future__ import annotations

from gearline.cpu.ops.packed import PackedConv
from gearline.cpu.ops.pooled_conv import PooledConv
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dtypes import F32
from gearline.ops.movement import Reshape
from gearline.ops.pools import Pool, pool_of
from gearline.passes.chains import activation_from
from gearline.passes.rewrite import Rewriter, Settings, rewrite

_LONGEST_SUM = 320  # a deeper convolution hides the time in which its result is written
_WIDEST_WINDOW = 5


def pooled_convolutions(graph: Graph, settings: Settings) -> None:
    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Reshape) or not (pooled := pool_of(node.output)):
            return None
        pool, wide = pooled
        if not _shrinks(pool) or not (found := activation_from(b, PackedConv, wide)):
            return None
        first, x = found.start.op, found.start.inputs[0]
        if type(first) is not PackedConv or x.dtype != F32 or first.conv.groups != 1:
            return None
        shallow = dims.at_most(dims.product(first.kernel) * x.shape[3], _LONGEST_SUM)
        large = dims.typical(wide.size) * F32.itemsize >= settings.target.l2_bytes // 8
        if not shallow or not settings.choices.alike_in_all_gears(("pooled", node.origin), large):
            return None
        b.absorb(*found.values)
        return b.emit(PooledConv(first, found.chain, pool), *found.start.inputs, *found.extras)

    rewrite(graph, rule)


def _shrinks(pool: Pool) -> bool:
    """Whether it pools images, in small windows of which neighbouring bands share a row at most."""
    if len(pool.kernel) != 2 or max(pool.kernel) > _WIDEST_WINDOW:
        return False
    return pool.conv.strides[0] > 1 and dims.at_most(pool.conv.span(0, pool.kernel[0], 1), pool.conv.strides[0] + 1)
