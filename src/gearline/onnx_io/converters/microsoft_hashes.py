"""The operators of com.microsoft that hash numbers, or n-grams of tokens."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from gearline.graph.core import ShapeError, Value
from gearline.graph.dtypes import I32, U32, U64
from gearline.onnx_io.converters.operands import check_positive, check_rank, repeat, shaped
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.converters.ragged import Ragged, from_offsets, uniform
from gearline.onnx_io.registry import Context, converts


def _rotated(b: Context, x: Value, bits: int) -> Value:
    return b.map("or", b.map("shift_left", x, bits), b.map("shift_right", x, 32 - bits))


@converts("MurmurHash3", domain=MICROSOFT)
def murmur_hash(b: Context, x: Value, *, positive: int = 1, seed: int = 0) -> Value:
    """Austin Appleby's MurmurHash3_x86_32 of each element's bytes."""
    if (size := x.dtype.itemsize) not in (4, 8):
        raise ShapeError(f"the elements must have 32 or 64 bits, but the input is {x.type}")
    bits = b.bitcast(x, U32 if size == 4 else U64)
    words = [bits] if size == 4 else [b.cast(bits, U32), b.cast(b.map("shift_right", bits, 32), U32)]
    state = b.constant(seed % (1 << 32), U32)
    for word in words:
        mixed = b.mul(_rotated(b, b.mul(word, 0xCC9E2D51), 15), 0x1B873593)
        state = b.add(b.mul(_rotated(b, b.map("xor", state, mixed), 13), 5), 0xE6546B64)
    state = b.map("xor", state, size)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = b.mul(b.map("xor", state, b.map("shift_right", state, shift)), factor)
    return state if positive == 1 else b.bitcast(state, I32)


def _history(b: Context, ragged: Ragged, past: Value, x: Value) -> list[Value]:
    """Columns: each token, the one before it, and so on for as many as `past` has."""
    shifts = range(int(past.shape[1]) + 1)  # type: ignore[arg-type]
    return [ragged.read(b, past, x, ragged.owners, b.sub(ragged.places, shift)) for shift in shifts]


def _hashes(
    b: Context, history: Sequence[Value], heads: int, multipliers: Value, sizes: Value, offsets: Value | None
) -> Value:
    """`[tokens, orders * heads]`, for the n-grams from 2 tokens up to the whole history."""
    check_rank("the multipliers", multipliers, 1)
    b.require(multipliers.size - len(history), f"there must be {len(history)} multipliers, not ", multipliers.size)
    terms = [b.mul(ids, b.slice(multipliers, 0, shift, 1)) for shift, ids in enumerate(history)]
    mixes = repeat(b, b.concat(list(itertools.accumulate(terms, lambda x, y: b.map("xor", x, y)))[1:], 1), 1, heads)
    sizes = shaped(b, "vocab_sizes", sizes, mixes.shape[1:])
    hashes = b.map("mod", mixes, b.checked(sizes, b.less(0, sizes), "the vocabulary size ", None, " is not positive"))
    return hashes if offsets is None else b.add(hashes, shaped(b, "head_offsets", offsets, sizes.shape))


def _cut(b: Context, history: list[Value], segments: Sequence[Value], filler: Value, *, at_filler: bool) -> list[Value]:
    """Replaces all that lies before a change of segment. With `at_filler`, the filler's own id ends a history too."""
    result, gone = history[:1], b.constant(False)
    for shift, ids in enumerate(history[1:], 1):
        if at_filler:
            gone = b.map("or", gone, b.equal(ids, filler))
        if segments:
            gone = b.map("or", gone, b.map("not", b.equal(segments[shift], segments[0])))
        result.append(b.where(gone, filler, ids))
    return result


def _hash_ngrams(
    b: Context,
    ragged: Ragged,
    ids: Value,
    tables: tuple[Value, Value, Value | None],
    past: Value | None,
    eos: Value | None,
    segments: Value | None,
    past_segments: Value | None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int,
) -> tuple[Value, Value, Value | None]:
    """The hashes, and the past ids and segments with their defaults filled in."""
    check_positive(n_head_per_ngram=n_head_per_ngram)
    if max_ngram_size < 2:
        raise ShapeError(f"max_ngram_size must be at least 2, but is {max_ngram_size}")
    shape = ragged.batch, max_ngram_size - 1
    filler = b.constant(pad_id, ids.dtype) if eos is None else b.scalar(eos)
    past = b.expand(filler, shape) if past is None else shaped(b, "past_ids", past, shape)
    owned: list[Value] = []
    if segments is not None:
        segments = shaped(b, "segment_ids", segments, ids.shape)
        if past_segments is None:
            past_segments = b.expand(b.gather(b.pad(segments, [0], [1]), ragged.starts, 0), shape)
        past_segments = shaped(b, "past_segment_ids", past_segments, shape)
        owned = _history(b, ragged, past_segments, segments)
    history = _cut(b, _history(b, ragged, past, ids), owned, filler, at_filler=bool(reset_on_eos) and eos is not None)
    return _hashes(b, history, n_head_per_ngram, *tables), past, past_segments


@converts("NGramHashMapping", domain=MICROSOFT)
def ngram_hash_mapping(
    b: Context,
    ids: Value,
    multipliers: Value,
    sizes: Value,
    past: Value | None = None,
    offsets: Value | None = None,
    eos: Value | None = None,
    segments: Value | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
) -> list[Value]:
    check_rank("input_ids", ids, 2)
    ragged, tokens = uniform(b, *ids.shape), b.reshape(ids, [ids.size])
    if segments is not None:
        segments = b.reshape(shaped(b, "segment_ids", segments, ids.shape), tokens.shape)
    hashes, past, _ = _hash_ngrams(
        b, ragged, tokens, (multipliers, sizes, offsets), past, eos, segments, None,
        max_ngram_size=max_ngram_size, n_head_per_ngram=n_head_per_ngram, pad_id=pad_id, reset_on_eos=reset_on_eos,
    )  # fmt: skip
    return [b.reshape(hashes, (*ids.shape, hashes.shape[1])), ragged.latest(b, past, tokens)]


@converts("VarlenNGramHashMapping", domain=MICROSOFT)
def varlen_ngram_hash_mapping(
    b: Context,
    ids: Value,
    multipliers: Value,
    sizes: Value,
    sequence_offsets: Value,
    past: Value | None = None,
    offsets: Value | None = None,
    eos: Value | None = None,
    segments: Value | None = None,
    past_segments: Value | None = None,
    capture_counts: Value | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
    state_update_capacity: int = 0,
) -> list[Value | None]:
    check_rank("input_ids", ids, 1)
    if segments is None and (past_segments is not None or b.wants(2)):
        raise ShapeError("past_segment_ids and present_segment_ids need segment_ids")
    ragged = from_offsets(b, sequence_offsets, ids.size)
    hashes, past, past_segments = _hash_ngrams(
        b, ragged, ids, (multipliers, sizes, offsets), past, eos, segments, past_segments,
        max_ngram_size=max_ngram_size, n_head_per_ngram=n_head_per_ngram, pad_id=pad_id, reset_on_eos=reset_on_eos,
    )  # fmt: skip
    captured = b.unsqueeze(ragged.captured(b, capture_counts, state_update_capacity), 2)
    places = b.sub(b.add(b.iota(state_update_capacity, 0, 2), b.iota(max_ngram_size - 1)), max_ngram_size - 2)
    states = ragged.read(b, past, ids, b.unsqueeze(ragged.sequences, 2), b.where(captured, places, -1))
    last_segments = None if segments is None or past_segments is None else ragged.latest(b, past_segments, segments)
    return [hashes, ragged.latest(b, past, ids), last_segments, b.where(captured, states, pad_id)]
