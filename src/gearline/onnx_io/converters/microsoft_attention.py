"""The attention operators of com.microsoft. Where their documents are silent, they do as ONNX Runtime does on CPUs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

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
    check_rank,
    merge_axes,
    one_length,
    part,
    quotient,
    resized_axis,
    shaped,
    split_axis,
    stack,
    wide_floats,
)
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.converters.windows import per_axis
from gearline.onnx_io.registry import Context, converts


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
    if past is not None:
        (visible,) = visible_keys(b, queries, keys, past, -1, 0)
        # The last query sees all the keys, even if more of them are new than there are queries.
        last = b.equal(b.iota(queries, 0, 2), queries - 1)
        masks.append(visible if keys == past + queries else b.map("or", visible, last))
    return masks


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
    do_rotary: Literal[0] = 0,  # ONNX Runtime has this and the shared buffer only for GPUs
    mask_filter_value: float = -10000,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value | None]:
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


def _written(b: Context, buffer: Value, new: Value, start: Dim) -> Value:
    """A cache of fixed length, with the new rows from `start` on."""
    check_rank("the past", buffer, 4)
    room, end = buffer.shape[2], start + new.shape[2]
    b.require(room - end, "the past must have room for ", end, " rows, but has ", room)
    return b.concat([b.slice(buffer, 2, 0, start), new, b.slice(buffer, 2, end, dims.maximum(room - end, 0))], 2)


def _of_beams(b: Context, cache: Value, beams: Value | None, past: Dim, total: Dim) -> Value:
    """The rows in use. `beams[item, beam, row]` is the beam of that item whose cache has a row of the past."""
    cache = b.slice(cache, 2, 0, total)
    if beams is None:
        return cache
    check_rank("cache_indirection", beams, 3)
    (batch, heads, _, _), width = cache.shape, beams.shape[1]
    b.require(beams.shape[2] - past, "cache_indirection must have ", past, " columns, but has ", beams.shape[2])
    beams = b.cast(b.slice(beams, 2, 0, past), I64)
    beams = b.checked(beams, b.equal(beams, b.clip(beams, 0, width - 1)), "the beam ", None, " is out of range")
    sources = b.reshape(b.add(beams, b.mul(b.iota(beams.shape[0], 0, 3), width)), (batch, 1, past))
    sources = b.concat([sources, b.expand(b.iota(batch, 0, 3), (batch, 1, b.length(total - past)))], 2)
    return b.pick(cache, b.fit(sources, (batch, 1, total)), b.iota(heads, 1, 3), b.iota(total))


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
    if past_key is not None and past_value is not None and past_length is not None:
        past = one_length(b, "past_sequence_length", past_length)
        presents = [_written(b, past_key, k, past), _written(b, past_value, v, past)]
        k, v = (_of_beams(b, x, beams, past, past + k.shape[2]) for x in presents)
    else:
        past = 0 if past_key is None else past_key.shape[2]
        k, v = presents = [with_past(b, past_key, k), with_past(b, past_value, v)]
    earlier = past if unidirectional == 1 else None
    result = attend(b, q, k, v, _masks(b, q, k, mask, score_bias, earlier, mask_filter_value), scale=scale or None)
    scores = b.map("max", result.biased, float(np.finfo(F32).min)) if unidirectional == 1 else result.biased
    return [b.cast(join_heads(b, result.output), q.dtype), *presents, b.cast(scores, q.dtype)]


@converts("DecoderMaskedMultiHeadAttention", domain=MICROSOFT)
def decoder_masked_attention(
    b: Context,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beam_width: Value | None = None,
    beams: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    scale: float = 0,
) -> list[Value]:
    """MultiHeadAttention for one step of decoding, with its inputs in another order."""
    check_rank("the query", q, 3)
    if k is None:
        q, k, v = b.split(q, 2, [quotient(b, q.shape[2], 3, "the width of a packed query")] * 3)
    if past_key is not None and (past_length is None or not past_present_share_buffer):
        raise ShapeError("a past needs past_sequence_length and past_present_share_buffer=1")
    width = 1 if beam_width is None else one_length(b, "beam_width", beam_width, 1)
    if beams is None:
        b.require(1 - width, "a beam_width of ", width, " needs cache_indirection")
    else:
        check_rank("cache_indirection", beams, 3)
        b.same(beams.shape[1], width, "beam_width and the beams of cache_indirection")
    return multi_head_attention(
        b, q, k, v, bias, mask, score_bias, past_key, past_value, past_length, beams,
        num_heads=num_heads, mask_filter_value=mask_filter_value, scale=scale,
    )  # fmt: skip


def _rotary_heads(b: Context, x: Value, cos: Value, heads: int, rotated: int) -> tuple[Value, Value]:
    """The input as `[batch, heads, sequence, size]`, and the cache, checked against the `rotated` elements."""
    check_rank("the input", x, 3, 4)
    check_rank("cos_cache", cos, 2)
    if x.rank == 3 and heads:
        x = split_heads(b, "the input", x, heads)
    elif x.rank == 3:
        size = 2 * cos.shape[1]
        x = b.move_axis(split_axis(b, x, 2, quotient(b, x.shape[2], size, "the hidden size"), size), 2, 1)
    if rotated:
        cos = shaped(b, "cos_cache", cos, (cos.shape[0], quotient(b, b.length(rotated), 2, "rotary_embedding_dim")))
    return x, cos


@converts("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    b: Context,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,  # only lets a sequence be longer than the caches
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,  # ONNX Runtime ignores it
) -> Value:
    check_rank("position_ids", positions, 0, 1, 2)
    heads, cos = _rotary_heads(b, x, cos, num_heads, rotary_embedding_dim)
    if positions.rank < 2:  # only the first position
        positions = b.add(b.iota(heads.shape[2], 1, 2), b.cast(b.scalar(positions), I64))
    y = rotate(b, heads, *angles_at(b, positions, cos, sin), interleaved=bool(interleaved))
    return b.fit(join_heads(b, y) if x.rank == 3 else y, x.shape)


@converts("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    b: Context,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,  # only lets a sequence be longer than the caches
    mrope_layout: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Value:
    """A token has a position in time, height and width. Each pair of elements turns by one of the three."""
    sections = per_axis("mrope_section", mrope_section, 3, 0)
    heads, cos = _rotary_heads(b, x, cos, num_heads, rotary_embedding_dim)
    cos = shaped(b, "cos_cache", cos, (cos.shape[0], sum(sections)))
    if mrope_layout:
        streams = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(sum(sections))]
    else:
        streams = [stream for stream, count in enumerate(sections) for _ in range(count)]
    positions = b.move_axis(shaped(b, "position_ids", positions, (3, heads.shape[0], heads.shape[2])), 0, 2)
    positions = b.checked(positions, b.map("less_equal", 0, positions), "the position ", None, " is negative")
    rows = b.gather(positions, b.constant(streams, I64), 2)
    tables = cos, shaped(b, "sin_cache", sin, cos.shape)
    cos, sin = (b.mul(wide_floats(b, b.pick(table, rows, b.iota(len(streams)))), scale) for table in tables)
    y = rotate(b, heads, cos, sin, interleaved=bool(interleaved))
    return b.fit(join_heads(b, y) if x.rank == 3 else y, x.shape)
