"""LinearAttention: a loop over the tokens, which carries a matrix for each head."""

from __future__ import annotations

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
    b.choice("update_rule", update_rule, "linear", "gated", "delta", "gated_delta")
    for name, given, rule in (("decay", decay, "gated"), ("beta", beta, "delta")):
        if (given is None) == (rule in update_rule):
            raise ShapeError(f"update_rule {update_rule!r} {'needs' if given is None else 'takes no'} {name}")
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

    # Each is [batch, heads, tokens, ...], and broadcasts against the state's [batch, heads, depth, width].
    q = b.move_axis(split_axis(b, repeat(b, q, 1, copies), 1, heads, readers), 2, 3)
    k = b.unsqueeze(repeat(b, b.cast(k, F32), 1, copies), 4)
    v = b.unsqueeze(shaped(b, "the value", v, (batch, heads, tokens, width)), 3)
    if decay is not None:
        decay = b.unsqueeze(split_heads(b, "decay", b.map("exp", b.cast(decay, F32)), heads), 4)
        decay = b.expand(decay, (batch, heads, tokens, depth, 1))
    if beta is not None:
        check_rank("beta", beta, 3)
        beta = b.expand(b.unsqueeze(b.move_axis(b.cast(beta, F32), 2, 1), 3, 4), (batch, heads, tokens, 1, 1))
    shape, traced = (batch, heads, depth, width), b.wants(2)
    start = b.full(shape, 0, F32) if past is None else b.cast(shaped(b, "past_state", past, shape), F32)

    def advance(b: Context, token: Dim, carried: list[Value]) -> Round:
        state = carried[0] if decay is None else b.mul(carried[0], part(b, decay, 2, token))
        address, update = part(b, k, 2, token), part(b, v, 2, token)
        if beta is not None:
            update = b.mul(b.sub(update, b.reduce("add", b.mul(state, address), [2])), part(b, beta, 2, token))
        state = b.fit(b.add(state, b.mul(address, update)), shape)
        output = b.matmul(part(b, q, 2, token), state)
        return Round([state], [output, state] if traced else [output])

    (last,), (outputs, *states) = loop(b, tokens, [start], advance)
    outputs = b.mul(b.move_axis(outputs, 0, 1), scale or b.cast(usual_scale(b, depth), F32))
    outputs = b.reshape(outputs, (batch, tokens, dims.product(outputs.shape[2:])))
    dtype = query.dtype if past is None else past.dtype
    return [b.cast(outputs, query.dtype), b.cast(last, dtype), *(b.cast(b.move_axis(s, 0, 1), dtype) for s in states)]
