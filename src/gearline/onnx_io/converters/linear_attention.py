"""LinearAttention: a loop over the tokens, which carries a matrix for each head."""

from __future__ import annotations

from typing import Literal

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32
from gearline.onnx_io.converters.attention import split_heads, usual_scale
from gearline.onnx_io.converters.operands import (
    check_positive,
    check_rank,
    part,
    quotient,
    repeat,
    shaped,
    split_axis,
)
from gearline.onnx_io.registry import Context, converts
from gearline.onnx_io.subgraphs import Round, loop


def check_update_rule(b: Context, update_rule: str, decay: Value | None, beta: Value | None) -> None:
    b.choice("update_rule", update_rule, "linear", "gated", "delta", "gated_delta")
    for name, given, rule in (("decay", decay, "gated"), ("beta", beta, "delta")):
        if (given is None) == (rule in update_rule):
            raise ShapeError(f"update_rule {update_rule!r} {'needs' if given is None else 'takes no'} {name}")


def run_update_rule(
    b: Context,
    q: Value,
    k: Value,
    v: Value,
    start: Value,
    decay: Value | None,
    beta: Value | None,
    *,
    keep: Literal["states", "updates"] | None,
) -> tuple[Value, Value, Value | None]:
    """The outputs `[batch, tokens, heads, readers, width]`, the last state, and what to `keep` of each token.

    The state is `[batch, heads, depth, width]`. The others are `[batch, heads, tokens, ...]`, and end in `readers,
    depth` for `q`, `depth` for `k`, `width` for `v`, `depth` or 1 for the factor `decay`, and 1 for `beta`.
    """
    (batch, heads, depth, _), tokens = start.shape, q.shape[2]
    k, v = b.unsqueeze(k, 4), b.unsqueeze(v, 3)
    if decay is not None:
        decay = b.expand(b.unsqueeze(decay, 4), (batch, heads, tokens, depth, 1))
    if beta is not None:
        beta = b.expand(b.unsqueeze(beta, 4), (batch, heads, tokens, 1, 1))

    def advance(b: Context, token: Dim, carried: list[Value]) -> Round:
        state = carried[0] if decay is None else b.mul(carried[0], part(b, decay, 2, token))
        address, update = part(b, k, 2, token), part(b, v, 2, token)
        if beta is not None:
            update = b.mul(b.sub(update, b.reduce("add", b.mul(state, address), [2])), part(b, beta, 2, token))
        state = b.fit(b.add(state, b.mul(address, update)), start.shape)
        output = b.matmul(part(b, q, 2, token), state)
        return Round([state], [output] if keep is None else [output, state if keep == "states" else update])

    (last,), stacked = loop(b, tokens, [start], advance)
    outputs, *kept = (b.move_axis(x, 0, 1) for x in stacked)
    return outputs, last, kept[0] if kept else None


@converts("LinearAttention")
def linear_attention(
    b: Context,
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> list[Value]:
    check_update_rule(b, update_rule, decay, beta)
    heads = v_num_heads or kv_num_heads
    check_positive(q_num_heads=q_num_heads, kv_num_heads=kv_num_heads, v_num_heads=heads)
    if v_num_heads and q_num_heads != kv_num_heads:
        raise ShapeError(f"with v_num_heads, q_num_heads must be {kv_num_heads}, but is {q_num_heads}")
    readers = quotient(b, q_num_heads, kv_num_heads, "q_num_heads")  # of each state
    copies = quotient(b, heads, kv_num_heads, "v_num_heads")
    q = split_heads(b, "the query", b.cast(query, F32), q_num_heads)
    batch, _, tokens, depth = q.shape
    k = shaped(b, "the key", split_heads(b, "the key", key, kv_num_heads), (batch, kv_num_heads, tokens, depth))
    v = split_heads(b, "the value", b.cast(value, F32), heads)
    width = v.shape[3]

    q = b.move_axis(split_axis(b, repeat(b, q, 1, copies), 1, heads, readers), 2, 3)
    k, v = repeat(b, b.cast(k, F32), 1, copies), shaped(b, "the value", v, (batch, heads, tokens, width))
    if decay is not None:
        decay = split_heads(b, "decay", b.map("exp", b.cast(decay, F32)), heads)
    if beta is not None:
        check_rank("beta", beta, 3)
        beta = b.unsqueeze(b.move_axis(b.cast(beta, F32), 2, 1), 3)
    shape = batch, heads, depth, width
    start = b.full(shape, 0, F32) if past is None else b.cast(shaped(b, "past_state", past, shape), F32)
    outputs, last, states = run_update_rule(b, q, k, v, start, decay, beta, keep="states" if b.wants(2) else None)
    outputs = b.mul(outputs, scale or b.cast(usual_scale(b, depth), F32))
    outputs = b.reshape(outputs, (batch, tokens, dims.product(outputs.shape[2:])))
    dtype = query.dtype if past is None else past.dtype
    return [b.cast(outputs, query.dtype), b.cast(last, dtype), *([] if states is None else [b.cast(states, dtype)])]
