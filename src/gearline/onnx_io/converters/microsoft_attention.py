"""The attention operators of com.microsoft. Where their documents are silent, they do as ONNX Runtime does on CPUs."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F32, I64
from gearline.onnx_io.converters.attention import (
    angles_at,
    attend,
    join_heads,
    rotate,
    split_heads,
    visible_keys,
    with_past,
)
from gearline.onnx_io.converters.operands import (
    check_positive,
    check_rank,
    merge_axes,
    one_length,
    pad_axis,
    part,
    quotient,
    resized_axis,
    rows_at,
    shaped,
    split_axis,
    stack,
    wide_floats,
)
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.converters.windows import per_axis
from gearline.onnx_io.registry import Context, NotNative, converts
from gearline.ops.reduce import Norm


def _kept_keys(b: Context, mask: Value, batch: Dim, queries: Dim, keys: Dim) -> Value:
    """Any of the forms of a padding mask, as bool that broadcasts to the scores."""
    check_rank("the mask", mask, 1, 2, 3, 4)
    if mask.rank == 4:
        b.require(dims.minimum(*mask.shape[2:]) - keys, "the mask is too small for ", keys, " keys")
        b.require(keys - queries, "a square mask needs as many keys as queries, but there are ", keys)
        return b.less(0, b.slice(b.slice(mask, 2, keys - queries, queries), 3, 0, keys))
    if mask.rank > 1:
        return b.less(0, b.unsqueeze(mask, *range(1, 5 - mask.rank)))
    # The ends of the sequences; then either their starts, or offsets that only GPUs read.
    (length,) = mask.shape
    forms = (dims.equality(length, wanted) for wanted in (batch, 2 * batch, 3 * batch + 2))
    b.require(dims.maximum(*forms), "a mask of length ", length, " does not fit a batch of ", batch)
    bounds = b.reshape(resized_axis(b, b.cast(mask, I64), 0, 2 * batch), (2, batch, 1, 1, 1))
    starts = b.mul(part(b, bounds, 0, 1), dims.select(dims.equality(length, 2 * batch), 1, 0))
    return b.map("and", b.map("less_equal", starts, b.iota(keys)), b.less(b.iota(keys), part(b, bounds, 0, 0)))


def _masks(
    b: Context, q: Value, k: Value, padding: Value | None, bias: Value | None, past: Dim | None, penalty: float
) -> list[Value]:
    """`past` is the number of keys before the first query if attention is causal, and otherwise None."""
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    masks = [] if bias is None else [bias]
    if padding is not None:
        masks.append(b.where(_kept_keys(b, padding, batch, queries, keys), b.constant(0, F32), penalty))
    return masks if past is None else masks + visible_keys(b, queries, keys, past, -1, 0)


@converts("Attention", domain=MICROSOFT)
def projected_attention(
    b: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value | None]:
    if do_rotary or past_present_share_buffer:
        raise NotNative("do_rotary and past_present_share_buffer are not supported")
    check_rank("the input", x, 3)
    check_rank("the weights", weights, 2)
    widths = per_axis("qkv_hidden_sizes", qkv_hidden_sizes, 3, 1) if qkv_hidden_sizes else None
    projected = b.matmul(x, weights)
    if bias is not None:
        projected = b.add(projected, shaped(b, "the bias", bias, weights.shape[1:]))
    return attend_to_projections(
        b, projected, mask, past, score_bias, widths,
        heads=num_heads, penalty=mask_filter_value, scale=scale, causal=bool(unidirectional),
    )  # fmt: skip


def attend_to_projections(
    b: Context,
    x: Value,
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None = None,
    widths: Sequence[int] | None = None,
    *,
    heads: int,
    penalty: float,
    scale: float,
    causal: bool,
) -> list[Value | None]:
    """The outputs of Attention, from the queries, keys and values that lie side by side in `x`."""
    parts = b.split(x, 2, widths or [quotient(b, x.shape[2], 3, "the width of the weights")] * 3)
    q, k, v = (split_heads(b, "a projection", y, heads) for y in parts)
    if past is not None:
        check_rank("past", past, 5)
        past = shaped(b, "past", past, (2, *past.shape[1:]))
        k, v = with_past(b, part(b, past, 0, 0), k), with_past(b, part(b, past, 0, 1), v)
    masks = _masks(b, q, k, mask, score_bias, k.shape[2] - q.shape[2] if causal else None, penalty)
    y = attend(b, q, k, v, masks, scale=scale or None).output
    return [b.cast(join_heads(b, y), x.dtype), stack(b, [k, v], 0) if b.wants(1) else None]


def _unpacked(b: Context, name: str, x: Value, count: int) -> list[Value]:
    """`[batch, sequence, heads, count, size]` as `count` tensors `[batch, sequence, heads * size]`."""
    check_rank(name, x, 5)
    x = shaped(b, name, x, (*x.shape[:3], count, x.shape[4]))
    return [merge_axes(b, part(b, x, 3, i), 2) for i in range(count)]


@converts("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    b: Context,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    if past_length is not None or beams is not None:
        raise NotNative("past_sequence_length and cache_indirection are not supported")
    if k is None:
        q, k, v = _unpacked(b, "a query without a key", q, 3)
    elif v is None:
        k, v = _unpacked(b, "a key without a value", k, 2)
    check_rank("the query", q, 3)
    widths = [q.shape[2], q.shape[2], dims.product(v.shape[1::2]) if v.rank == 4 else v.shape[-1] if v.rank else 0]
    biases = None if bias is None else b.split(shaped(b, "the bias", bias, [sum(widths, 0)]), 0, widths)
    # Keys and values that come in heads are from a cache, and have their bias already.
    q, k, v = (
        x if x.rank == 4 else split_heads(b, "an input", b.add(x, biases[i]) if biases else x, num_heads)
        for i, x in enumerate((q, k, v))
    )
    k, v = with_past(b, past_key, k), with_past(b, past_value, v)
    past = 0 if past_key is None else past_key.shape[2]
    # A lone query sees all the keys, however many are new.
    earlier = dims.select(q.shape[2] - 2, past, k.shape[2] - q.shape[2]) if unidirectional else None
    result = attend(b, q, k, v, _masks(b, q, k, mask, score_bias, earlier, mask_filter_value), scale=scale or None)
    return [b.cast(join_heads(b, result.output), q.dtype), k, v, b.cast(result.biased, q.dtype)]


@converts("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    b: Context,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,  # ONNX Runtime ignores it
) -> Value:
    if is_packed_batching:
        raise NotNative("is_packed_batching is not supported")
    check_rank("the input", x, 3, 4)
    check_rank("position_ids", positions, 0, 1, 2)
    check_rank("cos_cache", cos, 2)
    heads = x
    if x.rank == 3 and num_heads:
        heads = split_heads(b, "the input", x, num_heads)
    elif x.rank == 3:
        size = 2 * cos.shape[1]
        heads = b.move_axis(split_axis(b, x, 2, quotient(b, x.shape[2], size, "the hidden size"), size), 2, 1)
    if positions.rank < 2:  # only the first position
        positions = b.add(b.iota(heads.shape[2], 1, 2), b.cast(b.scalar(positions), I64))
    if rotary_embedding_dim:
        pairs = quotient(b, b.length(rotary_embedding_dim), 2, "rotary_embedding_dim")
        cos = shaped(b, "cos_cache", cos, (cos.shape[0], pairs))
    y = rotate(b, heads, *angles_at(b, positions, cos, sin), interleaved=bool(interleaved))
    return b.fit(join_heads(b, y) if x.rank == 3 else y, x.shape)


def _cache(b: Context, past: Value | None, new: Value, starts: Value, ends: Value, capacity: Dim) -> Value:
    """For each sequence the past up to its start, then the new rows, then zeros."""
    batch, heads, _, size = new.shape
    place = b.iota(capacity, 2, 4)
    row = b.where(b.less(place, ends), b.map("max", b.sub(place, starts), 0), new.shape[2])
    cache = b.pick(pad_axis(b, new, 2, 0, 1), b.iota(batch, 0, 3), b.iota(heads, 1, 3), part(b, row, 3, 0))
    if past is None:
        return cache
    past = resized_axis(b, shaped(b, "the past", past, (batch, heads, past.shape[2], size)), 2, capacity)
    return b.where(b.less(place, starts), past, cache)


@converts("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    b: Context,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    score_bias: Value | None = None,
    sinks: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm: Value | None = None,
    k_norm: Value | None = None,
    query_lengths: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
    v_quant_type: str = "NONE",
) -> list[Value]:
    if sliding_window_cache or {k_quant_type, v_quant_type} != {"NONE"}:
        raise NotNative("quantised and sliding caches are not supported")
    check_positive(num_heads=num_heads, kv_num_heads=kv_num_heads)
    if k is None or v is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = b.split(split_heads(b, "the packed query", q, sum(counts)), 1, counts)
    else:
        q = split_heads(b, "the query", q, num_heads)
        k, v = split_heads(b, "the key", k, kv_num_heads), split_heads(b, "the value", v, kv_num_heads)
    batch, _, queries, size = q.shape
    k, v = (shaped(b, "the key or value", x, (batch, kv_num_heads, queries, size)) for x in (k, v))
    q, k = (
        _head_norm(b, q, q_norm, q_norm_epsilon or qk_norm_epsilon),
        _head_norm(b, k, k_norm, k_norm_epsilon or qk_norm_epsilon),
    )
    total = one_length(b, "total_sequence_length", total_length)
    pasts = [past for past in (past_key, past_value) if past is not None]
    for past in pasts:
        check_rank("the past", past, 4)
    capacity = dims.maximum(total, *(past.shape[2] for past in pasts))

    # Looking the last positions up checks that they lie within the total length.
    ends = b.add(rows_at(b, b.iota(total), b.reshape(last_positions, (batch, 1, 1, 1)), "seqlens_k"), 1)
    counted = queries if query_lengths is None else b.cast(b.reshape(query_lengths, ends.shape), I64)
    starts = b.map("max", b.sub(ends, counted), 0)  # a first prompt may be padded on the right
    if do_rotary:
        if cos is None or sin is None:
            raise ShapeError("do_rotary needs cos_cache and sin_cache")
        if positions is None:
            positions = b.add(b.reshape(starts, (batch, 1)), b.iota(queries))
        angles = angles_at(b, positions, cos, sin)
        q, k = (rotate(b, x, *angles, interleaved=bool(rotary_interleaved)) for x in (q, k))
    written = b.add(starts, counted)
    k, v = _cache(b, past_key, k, starts, written, capacity), _cache(b, past_value, v, starts, written, capacity)

    left = local_window_size - 1 if local_window_size > 0 else -1
    masks = [b.less(b.iota(total), ends), *visible_keys(b, queries, total, starts, left, 0 if causal else -1)]
    if score_bias is not None:
        check_rank("attention_bias", score_bias, 4)
        masks.append(resized_axis(b, score_bias, 3, total))
    if sinks is None and smooth_softmax == 1:
        sinks = b.constant(0, F32)
    used = b.slice(k, 2, 0, total), b.slice(v, 2, 0, total)
    result = attend(b, q, *used, masks, scale=scale or None, softcap=softcap, sinks=sinks, may_be_blind=left >= 0)
    shown = result.weights if qk_output == 2 else result.biased
    return [b.cast(join_heads(b, result.output), q.dtype), k, v, b.cast(shown, q.dtype)]


def _head_norm(b: Context, x: Value, weight: Value | None, epsilon: float) -> Value:
    if weight is None:
        return x
    normalised = b.emit(Norm(epsilon, centred=False), wide_floats(b, x))
    return b.cast(b.mul(normalised, wide_floats(b, shaped(b, "a norm's weight", weight, x.shape[3:]))), x.dtype)
