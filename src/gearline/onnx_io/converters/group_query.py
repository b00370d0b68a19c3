"""GroupQueryAttention and SparseAttention: each sequence writes its new keys into a cache at a place of its own.

Where their documents are silent, they do as ONNX Runtime does on CPUs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BOOL, F32, I8, I64, U8
from gearline.onnx_io.converters.attention import angles_at, attend, join_heads, rotate, split_heads, visible_keys
from gearline.onnx_io.converters.operands import (
    check_positive,
    check_rank,
    one_length,
    pad_axis,
    part,
    quotient,
    resized_axis,
    rows_at,
    shaped,
    split_axis,
    wide_floats,
)
from gearline.onnx_io.converters.packing import unpack_bits
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.registry import Context, NotNative, converts
from gearline.ops.reduce import Norm
from gearline.ops.scatter import Scatter


def _in_heads(b: Context, q: Value, k: Value | None, v: Value | None, heads: int, shared: int) -> list[Value]:
    """Each as `[batch, heads, sequence, size]`. There is a new key for each query, or there is none."""
    check_positive(num_heads=heads, kv_num_heads=shared)
    if k is None and v is None:
        return b.split(split_heads(b, "the packed query", q, heads + 2 * shared), 1, [heads, shared, shared])
    if k is None or v is None:
        raise ShapeError("the key and the value must be given together")
    q, k, v = split_heads(b, "the query", q, heads), *(split_heads(b, "the key or value", x, shared) for x in (k, v))
    (batch, _, queries, size), new = q.shape, k.shape[2]
    either = dims.maximum(dims.equality(new, queries), dims.equality(new, 0))
    b.require(either, "there must be as many new keys as queries, or none, but there are ", new, " and ", queries)
    return [q, *(shaped(b, "the key or value", x, (batch, shared, new, size)) for x in (k, v))]


def _head_norm(b: Context, x: Value, weight: Value | None, epsilon: float) -> Value:
    if weight is None:
        return x
    normalised = b.emit(Norm(epsilon, centred=False), wide_floats(b, x))
    return b.cast(b.mul(normalised, wide_floats(b, shaped(b, "a norm's weight", weight, x.shape[3:]))), x.dtype)


def _rotated(
    b: Context, q: Value, k: Value, positions: Value, cos: Value | None, sin: Value | None, *, interleaved: bool
) -> list[Value]:
    if cos is None or sin is None:
        raise ShapeError("do_rotary needs cos_cache and sin_cache")
    angles = angles_at(b, positions, cos, sin)
    return [rotate(b, x, *(resized_axis(b, y, 1, x.shape[2]) for y in angles), interleaved=interleaved) for x in (q, k)]


def _cache(b: Context, past: Value | None, new: Value, starts: Value, ends: Value, capacity: Dim) -> Value:
    """For each sequence the past up to its start, then the new rows, then zeros."""
    batch, heads, _, size = new.shape
    place = b.iota(capacity, 2, 4)
    row = b.where(b.less(place, ends), b.map("max", b.sub(place, starts), 0), new.shape[2])
    cache = _rows(b, pad_axis(b, new, 2, 0, 1), row)
    if past is None:
        return cache
    if past.dtype != new.dtype:
        raise ShapeError(f"the past must be {new.dtype.name}, but is {past.type}")
    past = resized_axis(b, shaped(b, "the past", past, (batch, heads, past.shape[2], size)), 2, capacity)
    return b.where(b.less(place, starts), past, cache)


def _rows(b: Context, x: Value, rows: Value) -> Value:
    """For each sequence the `rows`, which are `[batch, 1, count, 1]`, of all heads."""
    return b.pick(x, b.iota(x.shape[0], 0, 3), b.iota(x.shape[1], 1, 3), part(b, rows, 3, 0))


@dataclass(frozen=True)
class _Coding:
    """How a cache holds its numbers: as they are if there is no scale, else as signed codes of 8 or 4 bits."""

    scale: Value | None = None
    bits: int = 8

    def encode(self, b: Context, x: Value) -> Value:
        if self.scale is None:
            return x
        half = 1 << (self.bits - 1)
        codes = b.map("round", b.mul(b.cast(x, F32), b.where(b.equal(self.scale, 0), 0, b.div(1, self.scale))))
        codes = b.clip(codes, -half, half - 1)
        if self.bits == 8:
            return b.cast(codes, I8)
        pairs = split_axis(b, b.cast(b.add(codes, half), U8), 3, quotient(b, x.shape[3], 2, "the size of a head"), 2)
        return b.map("or", part(b, pairs, 4, 0), b.map("shift_left", part(b, pairs, 4, 1), 4))

    def decode(self, b: Context, x: Value) -> Value:
        if self.scale is None:
            return x
        codes = b.cast(x, F32) if self.bits == 8 else b.sub(b.cast(unpack_bits(b, x, 4, 2 * x.shape[3]), F32), 8)
        return b.mul(codes, self.scale)


def _coding(b: Context, kind: str, scale: Value | None, bits: int, new: Value) -> _Coding:
    if kind == "NONE":
        return _Coding()
    if scale is None or not bits:
        raise ShapeError("a quantised cache needs its scale and kv_cache_bit_width")
    shape = () if kind == "PER_TENSOR" else (new.shape[1], 1, new.shape[3])
    return _Coding(b.reshape(b.cast(scale, F32), shape), bits)


def _evicted(b: Context, length: Value, capacity: Dim, window: int) -> Value:
    """How many of a sequence's first positions have left a sliding cache. Its spare rows are freed all at once."""
    step = dims.maximum(capacity - window + 1, 1)
    return b.mul(b.div(b.add(b.map("max", b.sub(length, capacity), 0), step - 1), step), step)


def _masks(
    b: Context, queries: Dim, keys: Dim, starts: Value, ends: Value, window: int, *, causal: bool
) -> list[Value]:
    """Which keys each query sees. A `window` counts the query's own key, and -1 is no window."""
    visible = visible_keys(b, queries, keys, starts, max(window - 1, -1), 0 if causal else -1)
    return [b.less(b.iota(keys), ends if window else 0), *visible]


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
    k_quant_type: Literal["NONE", "PER_TENSOR", "PER_CHANNEL"] = "NONE",
    kv_cache_bit_width: Literal[0, 4, 8] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
    v_quant_type: Literal["NONE", "PER_TENSOR", "PER_CHANNEL"] = "NONE",
) -> list[Value]:
    """A layer without new keys reads the cache of another layer, which has this step's rows already."""
    q, k, v = _in_heads(b, q, k, v, num_heads, kv_num_heads)
    (batch, _, queries, _), new = q.shape, k.shape[2]
    q = _head_norm(b, q, q_norm, q_norm_epsilon or qk_norm_epsilon)
    k = _head_norm(b, k, k_norm, k_norm_epsilon or qk_norm_epsilon)
    total = one_length(b, "total_sequence_length", total_length)
    for given in filter(None, (past_key, past_value)):
        check_rank("the past", given, 4)
    room = 0 if past_key is None else past_key.shape[2]

    # Looking the last positions up checks that they lie within the total length.
    ends = b.add(rows_at(b, b.iota(total), b.reshape(last_positions, (batch, 1, 1, 1)), "seqlens_k"), 1)
    counted = queries if query_lengths is None else _query_counts(b, query_lengths, queries, ends)
    starts = b.map("max", b.sub(ends, counted), 0)  # a first prompt may be padded on the right
    if do_rotary == 1:
        rows = _positions(b, positions, starts, queries, total if query_lengths is None else None)
        if query_lengths is not None:  # padding may lie beyond the angles' tables
            rows = b.where(b.less(b.iota(queries), b.reshape(b.value(counted, I64), (batch, 1))), rows, 0)
        q, k = _rotated(b, q, k, rows, cos, sin, interleaved=rotary_interleaved == 1)
    kept, written = starts, b.add(starts, counted)
    if new != queries:
        kept, written = (b.where(b.equal(new, 0), ends, x) for x in (kept, written))

    # The keys that are read begin at the position `first`: the cache's oldest before this step.
    keys, capacity, first = total, dims.maximum(total, room), None
    if sliding_window_cache:
        if b.wants(3):
            raise NotNative("qk_output is not supported with sliding_window_cache")
        check_positive(local_window_size=local_window_size)
        b.require(room - local_window_size, f"the cache must hold the window of {local_window_size}, but holds ", room)
        keys = capacity = room + new
        first = _evicted(b, kept, room, local_window_size)
        staying = b.add(b.iota(room, 2, 4), b.sub(_evicted(b, ends, room, local_window_size), first))
        starts, ends, kept, written = (b.sub(x, first) for x in (starts, ends, kept, written))
    kept = b.checked(kept, b.map("less_equal", kept, room), "the past must have ", None, " rows, but has ", room)
    presents, used = [], []
    for past, x, kind, factor in ((past_key, k, k_quant_type, k_scale), (past_value, v, v_quant_type, v_scale)):
        coding = _coding(b, kind, factor, kv_cache_bit_width, x)
        cache = _cache(b, past, coding.encode(b, x), kept, written, capacity)
        used.append(coding.decode(b, b.slice(cache, 2, 0, keys)))
        if sliding_window_cache:
            cache = _rows(b, pad_axis(b, cache, 2, 0, 1), b.where(b.less(staying, ends), staying, capacity))
        presents.append(cache)

    masks = _masks(b, queries, keys, starts, ends, local_window_size, causal=bool(causal))
    biases = [] if score_bias is None else [_bias_columns(b, score_bias, batch, total, keys, first)]
    if sinks is None and smooth_softmax == 1:
        sinks = b.constant(0, F32)
    result = attend(
        b, q, used[0], used[1], masks + biases,
        scale=scale or None, softcap=softcap, sinks=sinks, may_be_blind=local_window_size >= 0,
    )  # fmt: skip
    shown = result.weights if qk_output == 2 else result.biased
    for mask in masks if b.wants(3) else ():
        shown = b.where(mask, shown, 0)
    return [b.cast(join_heads(b, result.output), q.dtype), *presents, b.cast(shown, q.dtype)]


def _query_counts(b: Context, counts: Value, queries: Dim, ends: Value) -> Value:
    counts = b.cast(b.reshape(counts, ends.shape), I64)
    possible = b.equal(counts, b.clip(counts, 0, b.map("min", ends, queries)))
    return b.checked(counts, possible, "query_seqlens has ", None, ", which is negative or more than there are tokens")


def _positions(b: Context, given: Value | None, starts: Value, queries: Dim, total: Dim | None) -> Value:
    """Each query's position. In a first prompt, whose `total` is its own length, only the first given one counts."""
    batch, steps = starts.shape[0], b.iota(queries)
    if given is None:
        return b.add(b.reshape(starts, (batch, 1)), steps)
    check_rank("position_ids", given, 2)
    b.require(given.shape[1] - queries, "position_ids must have ", queries, " columns, but has ", given.shape[1])
    given = b.slice(shaped(b, "position_ids", given, (batch, given.shape[1])), 1, 0, queries)
    if total is None:
        return given
    first = resized_axis(b, b.reshape(given, [given.size]), 0, 1)
    return b.where(b.equal(total, queries), b.add(first, steps), given)


def _bias_columns(b: Context, bias: Value, batch: Dim, total: Dim, keys: Dim, first: Value | None) -> Value:
    """The columns of `attention_bias`, which has one for each position, for the keys from position `first` on."""
    check_rank("attention_bias", bias, 4)
    if first is None:
        return resized_axis(b, bias, 3, total)
    bias = b.expand(resized_axis(b, bias, 3, total), (batch, *bias.shape[1:3], total))
    columns = b.map("min", b.add(first, b.iota(keys)), total - 1)
    return b.pick(bias, *(b.iota(bias.shape[axis], axis, 4) for axis in range(3)), columns)


def _dense_layouts(b: Context, offsets: Value, columns: Value) -> Value:
    """Patterns of blocks, from compressed sparse rows to bool `[layouts, blocks + 1, blocks]`, with a spare row."""
    check_rank("block_row_indices", offsets, 2)
    check_rank("block_col_indices", columns, 2)
    layouts, blocks = offsets.shape[0], b.length(offsets.shape[1] - 1)
    columns = shaped(b, "block_col_indices", columns, (layouts, columns.shape[1]))
    ends = b.unsqueeze(b.cast(b.slice(offsets, 1, 1, blocks), I64), 1)
    rows = b.reduce("add", b.cast(b.map("less_equal", ends, b.iota(columns.shape[1], 0, 2)), I64), [2], keep=False)
    nothing, marks = b.full((layouts, blocks + 1, blocks), False, BOOL), b.full(columns.shape, True, BOOL)
    return b.emit(Scatter(None, 1), nothing, marks, rows, b.where(b.less(rows, blocks), b.cast(columns, I64), 0))


@converts("SparseAttention", domain=MICROSOFT)
def sparse_attention(
    b: Context,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value,
    past_value: Value,
    block_offsets: Value,
    block_columns: Value,
    total_length: Value,
    lengths: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
) -> list[Value]:
    """Causal attention in which each head sees only some blocks of keys. The others are masked, not skipped."""
    check_positive(sparse_block_size=sparse_block_size)
    q, k, v = _in_heads(b, q, k, v, num_heads, kv_num_heads)
    batch, _, queries, _ = q.shape
    check_rank("past_key", past_key, 4)
    total, room = one_length(b, "total_sequence_length", total_length), past_key.shape[2]
    b.require(room - total, "the cache must hold ", total, " rows, but holds ", room)
    ends = rows_at(b, b.iota(total + 1), b.reshape(lengths, (batch, 1, 1, 1)), "key_total_sequence_lengths")
    starts = b.map("max", b.sub(ends, queries), 0)
    if do_rotary == 1:
        rows = _positions(b, None, starts, queries, None)
        q, k = _rotated(b, q, k, rows, cos, sin, interleaved=rotary_interleaved == 1)
    written, place = b.add(starts, queries), b.iota(room, 2, 4)
    k, v = (
        b.where(b.less(place, written), _cache(b, past, x, starts, written, room), past)
        for past, x in ((past_key, k), (past_value, v))
    )
    layouts = _dense_layouts(b, block_offsets, block_columns)
    layout = b.map("mod", b.iota(num_heads, 1, 4), layouts.shape[0])
    blocks = (b.div(x, sparse_block_size) for x in (b.add(starts, b.iota(queries, 0, 2)), b.iota(total)))
    masks = [*_masks(b, queries, total, starts, ends, -1, causal=True), b.pick(layouts, layout, *blocks)]
    y = attend(b, q, b.slice(k, 2, 0, total), b.slice(v, 2, 0, total), masks, scale=scale or None, may_be_blind=True)
    return [b.cast(join_heads(b, y.output), q.dtype), k, v]
