"""Attention and rotary embeddings. Attention is written in its plain form, which a pass fuses."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, F64, I64, is_float
from gearline.onnx_io.converters.operands import (
    check_min_rank,
    check_rank,
    merge_axes,
    pad_axis,
    quotient,
    repeat,
    rows_at,
    shaped,
    split_axis,
    stack,
    swap_last,
    wide_floats,
)
from gearline.onnx_io.registry import Context, converts
from gearline.ops.reduce import Softmax


@dataclass(frozen=True)
class Attended:
    """The result, and the steps on the way to it. Those that nothing reads are removed as dead code."""

    output: Value
    scores: Value
    capped: Value
    biased: Value
    weights: Value


def split_heads(b: Context, name: str, x: Value, heads: int) -> Value:
    """`[batch, sequence, heads * size]` as `[batch, heads, sequence, size]`."""
    check_rank(name, x, 3)
    if heads < 1:
        raise ShapeError(f"{name} has 3 axes, so its number of heads must be given and positive, but is {heads}")
    return b.move_axis(split_axis(b, x, 2, heads, quotient(b, x.shape[2], heads, f"the last length of {name}")), 2, 1)


def join_heads(b: Context, x: Value) -> Value:
    return merge_axes(b, b.move_axis(x, 1, 2), 2)


def with_past(b: Context, past: Value | None, new: Value) -> Value:
    return new if past is None else b.concat([past, new], 2)


def usual_scale(b: Context, size: Dim) -> Value:
    return b.div(1, b.map("sqrt", b.value(size, F64)))


def visible_keys(b: Context, queries: Dim, keys: Dim, offset: Value | Dim, left: int, right: int) -> list[Value]:
    """Tests that query i sees only the keys from `offset + i - left` to `offset + i + right`. -1 is no bound."""
    position, key = b.add(b.iota(queries, 0, 2), offset), b.iota(keys)
    tests = [b.map("less_equal", b.sub(position, left), key)] if left >= 0 else []
    return [*tests, b.map("less_equal", key, b.add(position, right))] if right >= 0 else tests


def attend(
    b: Context,
    q: Value,
    k: Value,
    v: Value,
    masks: Sequence[Value],
    *,
    scale: float | None = None,
    softcap: float = 0,
    sinks: Value | None = None,
    may_be_blind: bool = False,
) -> Attended:
    """All are `[batch, heads, sequence, size]`, where `k` and `v` may have fewer heads.

    A mask is either added to the scores, or is bool and says which keys count. `sinks` is an extra score for each head,
    which takes its share of the softmax but has no value. With `may_be_blind`, a query that sees no key gives zeros.
    """
    for name, x in (("the queries", q), ("the keys", k), ("the values", v)):
        check_rank(name, x, 4)
    (batch, heads, queries, size), (_, shared, keys, _) = q.shape, k.shape
    q = wide_floats(b, q)
    k = shaped(b, "the keys", k, (batch, shared, keys, size))
    v = shaped(b, "the values", v, (batch, shared, keys, v.shape[3]))
    group = quotient(b, heads, shared, "the number of query heads")
    k, v = (b.fit(repeat(b, b.cast(x, q.dtype), 1, group), (batch, heads, *x.shape[2:])) for x in (k, v))
    scores = b.mul(b.matmul(q, swap_last(b, k)), b.cast(usual_scale(b, size), q.dtype) if scale is None else scale)
    capped = b.mul(b.map("tanh", b.div(scores, softcap)), softcap) if softcap > 0 else scores
    masks = [b.broadcastable(mask, (batch, heads, queries, keys)) for mask in masks]
    terms = [b.cast(mask, q.dtype) for mask in masks if mask.dtype != BOOL]
    bias = functools.reduce(b.add, terms) if terms else b.constant(0, q.dtype)
    if tests := [mask for mask in masks if mask.dtype == BOOL]:
        bias = b.where(functools.reduce(functools.partial(b.map, "and"), tests), bias, -math.inf)
    biased = b.add(capped, bias) if masks else capped
    if sinks is None:
        weights = b.emit(Softmax(), biased)
    else:
        # The sink comes first, where the number of keys does not change its place in the sum.
        sinks = b.expand(b.unsqueeze(b.cast(sinks, q.dtype), -1, -2), (batch, heads, queries, 1))
        weights = b.slice(b.emit(Softmax(), b.concat([sinks, biased], 3)), 3, 1, keys)
    output = b.matmul(weights, v)
    if may_be_blind and masks:
        # This comes after the second product, so that the form which the pass knows stays whole.
        blind = b.equal(b.reduce("max", bias, [-1] if bias.rank else []), -math.inf)
        output, weights = b.where(blind, 0, output), b.where(blind, 0, weights)
    return Attended(output, scores, capped, biased, weights)


@converts("Attention")
def attention(
    b: Context,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
) -> list[Value]:
    b.choice("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    check_rank("Q", q, 3, 4)
    if min(left_window_size, right_window_size) < -1:
        raise ShapeError(f"window sizes must be at least -1, but are {left_window_size} and {right_window_size}")
    if (past_key is None) != (past_value is None) or (past_key is not None and key_lengths is not None):
        raise ShapeError("past_key and past_value must be given together, and not with nonpad_kv_seqlen")
    dtype, packed = q.dtype, q.rank == 3
    if packed:
        q = split_heads(b, "Q", q, q_num_heads)
        k, v = split_heads(b, "K", k, kv_num_heads), split_heads(b, "V", v, kv_num_heads)
    check_rank("K", k, 4)
    check_rank("V", v, 4)
    k, v = with_past(b, past_key, k), with_past(b, past_value, v)
    queries, keys = q.shape[2], k.shape[2]
    offset: Value | Dim = 0 if past_key is None else past_key.shape[2]
    masks = [] if mask is None else [_padded_mask(b, mask, keys)]
    if key_lengths is not None:
        key_lengths = b.unsqueeze(b.cast(shaped(b, "nonpad_kv_seqlen", key_lengths, q.shape[:1]), I64), 1, 2, 3)
        masks.append(b.less(b.iota(keys), key_lengths))
        offset = b.sub(key_lengths, queries)
    may_be_blind = bool(masks) or left_window_size >= 0
    masks += visible_keys(b, queries, keys, offset, left_window_size, 0 if is_causal else right_window_size)
    # The softmax is never done in less than float32.
    q = b.cast(q, F64) if softmax_precision and b.dtype(softmax_precision) == F64 else q
    result = attend(b, q, k, v, masks, scale=scale, softcap=softcap, may_be_blind=may_be_blind)
    shown = (result.scores, result.capped, result.biased, result.weights)[qk_matmul_output_mode]
    return [b.cast(join_heads(b, result.output) if packed else result.output, dtype), k, v, b.cast(shown, dtype)]


def _padded_mask(b: Context, mask: Value, keys: Dim) -> Value:
    """From opset 24 on, a mask that is too short hides the keys that it leaves out."""
    check_min_rank("attn_mask", mask, 1)
    if b.opset < 24:
        return mask
    b.require(keys - mask.shape[-1], "attn_mask covers ", mask.shape[-1], " keys, but there are only ", keys)
    if mask.dtype == BOOL:
        return pad_axis(b, mask, -1, 0, keys - mask.shape[-1], False)
    return pad_axis(b, mask if is_float(mask.dtype) else b.cast(mask, F64), -1, 0, keys - mask.shape[-1], -math.inf)


def rotate(b: Context, x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    """Turns pairs of `[batch, heads, sequence, size]` by angles `[batch, sequence, pairs]`. Others stay as they are."""
    pairs, (batch, _, sequence, size) = cos.shape[-1], x.shape
    b.require(size - 2 * pairs, "the caches rotate ", 2 * pairs, " elements, but a head has only ", size)
    sin = shaped(b, "sin_cache", sin, cos.shape)
    cos, sin = (b.unsqueeze(b.broadcastable(wide_floats(b, y), (batch, sequence, pairs)), -3) for y in (cos, sin))
    wide = wide_floats(b, x)
    step = 2 if interleaved else 1
    first, second = (b.slice(wide, 3, start, pairs, step) for start in (0, 1 if interleaved else pairs))
    turned = [b.sub(b.mul(first, cos), b.mul(second, sin)), b.add(b.mul(first, sin), b.mul(second, cos))]
    parts = [merge_axes(b, stack(b, turned, 4), 3)] if interleaved else turned
    if size != 2 * pairs:
        parts.append(b.slice(wide, 3, 2 * pairs, size - 2 * pairs))
    return b.cast(b.concat(parts, 3), x.dtype)


def angles_at(b: Context, positions: Value, cos: Value, sin: Value) -> tuple[Value, Value]:
    check_rank("cos_cache", cos, 2)
    check_rank("sin_cache", sin, 2)
    return rows_at(b, cos, positions, "the position"), rows_at(b, sin, positions, "the position")


@converts("RotaryEmbedding")
def rotary_embedding(
    b: Context,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    check_rank("the input", x, 3, 4)
    heads = split_heads(b, "the input", x, num_heads) if x.rank == 3 else x
    if positions is not None:
        check_rank("position_ids", positions, 2)
        cos, sin = angles_at(b, positions, cos, sin)
    check_rank("cos_cache", cos, 3)
    pairs = quotient(b, b.length(rotary_embedding_dim or heads.shape[3]), 2, "the number of rotated elements")
    y = rotate(b, heads, shaped(b, "cos_cache", cos, (*cos.shape[:2], pairs)), sin, interleaved=bool(interleaved))
    return b.fit(join_heads(b, y) if x.rank == 3 else y, x.shape)
