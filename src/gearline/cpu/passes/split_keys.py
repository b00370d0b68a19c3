"""Lets threads share the keys of an attention that may have too few queries to keep them busy, as in decoding."""

from __future__ import annotations

from gearline.cpu.kernels.attention import KEYS
from gearline.cpu.ops.attention import AttentionParts, JoinParts
from gearline.graph import dims
from gearline.graph.core import Node, Value
from gearline.ops.attention import Attention
from gearline.ops.paged import PagedAttention
from gearline.passes.rewrite import Rewriter, rule_pass

_FEW_QUERIES = 16


@rule_pass
def split_keys(b: Rewriter, node: Node) -> Value | None:
    if isinstance(op := node.op, Attention):
        queries, keys, guarded = node.output.shape[-2], node.inputs[1].shape[-2], op.guarded
    elif isinstance(op, PagedAttention):
        queries, keys, guarded = node.output.shape[0], op.most_keys(*node.inputs), op.attention.guarded
    else:
        return None
    parts = dims.select(_FEW_QUERIES - queries, dims.maximum(dims.ceildiv(keys, KEYS), 1), 1)
    if parts == 1 or queries == keys:
        return None
    return b.emit(JoinParts(guarded), *b.emit_all(AttentionParts(op, parts), *node.inputs))
