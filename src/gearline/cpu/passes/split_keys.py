"""Lets threads share the keys of an attention that may have too few queries to keep them busy, as in decoding."""

from __future__ import annotations

from gearline.cpu.kernels.attention import KEYS
from gearline.cpu.ops.attention import AttentionParts, JoinParts
from gearline.graph import dims
from gearline.graph.core import Node, Value
from gearline.ops.attention import Attention
from gearline.passes.rewrite import Rewriter, rule_pass

_FEW_QUERIES = 16


@rule_pass
def split_keys(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Attention):
        return None
    queries, keys = node.output.shape[-2], node.inputs[1].shape[-2]
    parts = dims.select(_FEW_QUERIES - queries, dims.maximum(dims.ceildiv(keys, KEYS), 1), 1)
    if parts == 1 or queries == keys:
        return None
    return b.emit(JoinParts(node.op.guarded), *b.emit_all(AttentionParts(node.op, parts), *node.inputs))
