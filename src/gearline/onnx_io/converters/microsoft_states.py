"""The operators of com.microsoft that carry a state of fixed size: causal convolutions and linear attention."""

from __future__ import annotations

from typing import Literal

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I64
from gearline.onnx_io.converters import convolutions
from gearline.onnx_io.converters.attention import usual_scale
from gearline.onnx_io.converters.elementwise import softplus
from gearline.onnx_io.converters.linear_attention import check_update_rule, linear_attention, run_update_rule
from gearline.onnx_io.converters.microsoft_gates import silu
from gearline.onnx_io.converters.operands import (
    check_min_rank,
    check_positive,
    check_rank,
    merge_axes,
    pad_axis,
    part,
    quotient,
    repeat,
    resized_axis,
    shaped,
    split_axis,
    swap_last,
    wide_floats,
)
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.converters.ragged import Ragged, from_offsets, uniform
from gearline.onnx_io.registry import Context, converts


@converts("CausalConvWithState", domain=MICROSOFT)
def causal_conv(
    b: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: Literal[1] = 1,
    input_channel_offset: Literal[0] = 0,  # ONNX Runtime has this and the rest only for GPUs
    input_channels: Literal[0] = 0,
    state_channels_last: Literal[-1] = -1,
    state_length: Literal[0] = 0,
    state_update_capacity: Literal[0] = 0,
    state_window: Literal[0] = 0,
) -> list[Value]:
    if not channels_last:
        return convolutions.causal_conv(b, x, w, bias, past, activation=activation, dilation=dilation)

    def channels_first(y: Value) -> Value:
        check_min_rank("the input or state", y, 3)
        return swap_last(b, merge_axes(b, y, 2, y.rank - 2))

    past = None if past is None else channels_first(past)
    results = convolutions.causal_conv(b, channels_first(x), w, bias, past, activation=activation, dilation=dilation)
    return [split_axis(b, swap_last(b, y), 2, *x.shape[2:]) for y in results]


@converts("VarlenCausalConvWithState", domain=MICROSOFT)
def varlen_causal_conv(
    b: Context,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None,
    past: Value,
    capture_counts: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
    state_update_capacity: int = 0,
    delta_offset: Literal[0] = 0,  # ONNX Runtime has these two only for GPUs
    group_size: Literal[1] = 1,
) -> list[Value]:
    check_positive(dilation=dilation)
    check_rank("the input", x, 2)
    check_rank("the weights", w, 3)
    (tokens, channels), size = x.shape, w.shape[2]
    history = b.length(size - 1, "the length of the kernel less 1") * dilation
    ragged = from_offsets(b, offsets, tokens)
    past = swap_last(b, shaped(b, "initial_state", past, (ragged.batch, channels, history)))
    windows = ragged.read(
        b, past, x, ragged.owners, b.add(b.sub(ragged.places, history), b.mul(b.iota(size), dilation))
    )
    taps = swap_last(b, b.squeeze(shaped(b, "the weights", w, (channels, 1, size)), 1))
    y = b.reduce("add", b.mul(wide_floats(b, windows), wide_floats(b, taps)), [1], keep=False)
    if bias is not None:
        y = b.add(y, wide_floats(b, shaped(b, "the bias", bias, [channels])))
    y = y if activation == "none" else silu(b, y)
    captured = ragged.captured(b, capture_counts, state_update_capacity)
    return [b.cast(y, x.dtype), swap_last(b, ragged.latest(b, past, x)), _padded(b, ragged, x, captured, 0)]


def _padded(b: Context, ragged: Ragged, x: Value, wanted: Value, fill: float) -> Value:
    """`[tokens, ...]` as `[batch, places, ...]`, with `fill` at the places that are not `wanted`."""
    rows = b.where(wanted, b.add(ragged.starts, b.iota(wanted.shape[1])), x.shape[0])
    return b.gather(pad_axis(b, x, 0, 0, 1, fill), rows, 0)


@converts("LinearAttention", domain=MICROSOFT)
def grouped_linear_attention(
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
    chunk_size: int = 64,  # a hint for speed
    scale: float = 0,
    state_window: Literal[0] = 0,  # ONNX Runtime has it only for GPUs
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
) -> list[Value]:
    """ONNX's operator, except that queries and keys may have fewer heads than the state."""
    check_positive(q_num_heads=q_num_heads, kv_num_heads=kv_num_heads)
    check_rank("the query", query, 3)
    check_rank("the key", key, 3)
    depth, readers = quotient(b, query.shape[2], q_num_heads, "the query's width"), max(q_num_heads, kv_num_heads)

    def spread(x: Value, name: str, heads: int) -> Value:
        given = quotient(b, x.shape[2], depth, f"the width of {name}")
        copies = quotient(b, heads, given, "kv_num_heads")
        return b.reshape(repeat(b, split_axis(b, x, 2, given, depth), 2, copies), (*x.shape[:2], heads * depth))

    return linear_attention(
        b, spread(query, "the query", readers), spread(key, "the key", kv_num_heads), value, past,
        decay if "gated" in update_rule else None, beta if "delta" in update_rule else None,
        kv_num_heads=kv_num_heads, q_num_heads=readers, scale=scale, update_rule=update_rule,
    )  # fmt: skip


def _unpacked(b: Context, x: Value, state: Value | None) -> list[Value]:
    """Queries, keys and values that lie side by side, each as `[..., heads, size]`. The state tells their sizes."""
    if state is None:
        raise ShapeError("a packed query needs initial_state")
    check_rank("a packed query", x, 2, 3)
    _, heads, width, depth = state.shape
    shared = quotient(b, b.length(x.shape[-1] - heads * width), 2 * depth, "the width of queries and keys")
    shapes = [(shared, depth), (shared, depth), (heads, width)]
    parts = b.split(x, -1, [dims.product(shape) for shape in shapes])
    return [split_axis(b, y, -1, *shape) for y, shape in zip(parts, shapes, strict=True)]


def _log_decay(b: Context, x: Value, rates: Value | None, bias: Value | None, activation: str, bound: float) -> Value:
    """Applies a gate's activation to `[tokens, heads, 1 or depth]`."""
    if (rates is None, bias is None) != (activation == "none",) * 2:
        raise ShapeError("a_log and dt_bias must be given exactly when there is a gate_activation")
    if rates is None or bias is None:
        return x
    heads = x.shape[1]
    rates = b.unsqueeze(b.map("exp", b.cast(shaped(b, "a_log", rates, [heads]), F32)), 1)
    bias = b.reshape(b.cast(bias, F32), (heads, quotient(b, bias.size, heads, "the size of dt_bias")))
    x = b.add(x, b.broadcastable(bias, x.shape))
    if activation in ("sigmoid", "kda"):
        return b.mul(b.map("sigmoid", b.mul(rates, x)), bound)
    return b.mul(b.map("neg", rates), softplus(b, x))


@converts("GatedDeltaNet", domain=MICROSOFT)
def gated_delta_net(
    b: Context,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    offsets: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    state: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    capture_counts: Value | None = None,
    capturing: Value | None = None,
    *,
    beta_activation: Literal["none", "sigmoid"] = "none",
    chunk_size: int = 64,  # a hint for speed
    gate_activation: Literal["none", "softplus", "qwen", "sigmoid", "kda"] = "none",
    gate_lower_bound: float = -5,
    qk_l2_norm: int = 0,
    scale: float = 0,
    state_update_capacity: int = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
) -> list[Value]:
    """Linear attention with its gates' activations. Tokens are one axis or two, and the state is transposed."""
    check_update_rule(b, update_rule, decay, beta)
    if state is not None:
        check_rank("initial_state", state, 4)
    q, k, v = _unpacked(b, query, state) if key is None or value is None else (query, key, value)
    check_rank("the query", q, 3, 4)
    check_rank("the value", v, q.rank)
    (*leading, shared, depth), (heads, width) = q.shape, v.shape[-2:]
    tokens, copies = dims.product(leading), quotient(b, heads, shared, "the number of value heads")
    ragged, longest = _sequences(b, leading, offsets, state)

    def per_token(name: str, x: Value, *shape: Dim) -> Value:
        return b.reshape(b.cast(shaped(b, name, x, (*leading, *shape)), F32), (tokens, *shape))

    def in_heads(x: Value, fill: float = 0) -> Value:
        """As `[batch, heads, longest, ...]`. Beyond a sequence's end the fill leaves the state as it is."""
        if offsets is None:
            return b.move_axis(split_axis(b, x, 0, ragged.batch, longest), 2, 1)
        return b.move_axis(_padded(b, ragged, x, b.less(b.iota(longest), ragged.lengths), fill), 2, 1)

    q, k = per_token("the query", q, shared, depth), per_token("the key", k, shared, depth)
    if qk_l2_norm:
        epsilon = 1e-6 if gate_activation in ("sigmoid", "kda") else 1e-12
        q, k = (b.div(x, b.map("sqrt", b.add(b.reduce("add", b.mul(x, x), [2]), epsilon))) for x in (q, k))
    if decay is not None:
        decay = b.unsqueeze(decay, -1) if decay.rank == len(leading) + 1 else decay
        decay = per_token("decay", decay, heads, decay.shape[-1])
        decay = b.map("exp", _log_decay(b, decay, a_log, dt_bias, gate_activation, gate_lower_bound))
    if beta is not None:
        beta = b.unsqueeze(per_token("beta", beta, heads), 2)
        beta = b.map("sigmoid", beta) if beta_activation == "sigmoid" else beta
    shape = ragged.batch, heads, width, depth
    start = b.full(shape, 0, F32) if state is None else b.cast(shaped(b, "initial_state", state, shape), F32)
    queries, keys = (b.fit(repeat(b, x, 1, copies), (tokens, heads, depth)) for x in (q, k))
    outputs, last, updates = run_update_rule(
        b, b.unsqueeze(in_heads(queries), 3), in_heads(keys), in_heads(per_token("the value", v, heads, width)),
        swap_last(b, start), decay and in_heads(decay, 1), beta and in_heads(beta),
        keep="updates" if state_update_capacity and b.wants(2) else None,
    )  # fmt: skip
    if offsets is not None:
        outputs = b.pick(outputs, part(b, ragged.owners, 1, 0), part(b, ragged.places, 1, 0))
    outputs = b.mul(b.reshape(outputs, (*leading, heads, width)), scale or b.cast(usual_scale(b, depth), F32))

    captured = ragged.captured(b, capture_counts, state_update_capacity)
    if capturing is not None:
        captured = b.map("and", captured, b.map("not", b.equal(b.scalar(capturing), 0)))
    factors = [_padded(b, ragged, x, captured, 0) for x in (decay or b.full((tokens, heads, 1), 1, F32), k)]
    if updates is not None:
        factors.append(b.where(b.unsqueeze(captured, 2, 3, 4), resized_axis(b, updates, 1, state_update_capacity), 0))
    record = b.concat([merge_axes(b, x, 1, x.rank - 1) for x in factors], 1)
    return [b.cast(outputs, query.dtype), swap_last(b, last), record]


def _sequences(b: Context, leading: list[Dim], offsets: Value | None, state: Value | None) -> tuple[Ragged, Dim]:
    """How the tokens make sequences, and the length of the longest."""
    if len(leading) == 2:
        if offsets is not None:
            raise ShapeError("with cu_seqlens the tokens must be one axis")
        return uniform(b, *leading), leading[1]
    if offsets is not None:
        ragged = from_offsets(b, offsets, leading[0])
        (longest,) = b.dims(b.map("max", b.reduce("max", ragged.lengths, [0, 1]), b.constant(0, I64)), low=0)
        return ragged, longest
    if state is None:
        raise ShapeError("without cu_seqlens, initial_state must tell the number of sequences")
    length = quotient(b, leading[0], state.shape[0], "the number of tokens")
    return uniform(b, state.shape[0], length), length
