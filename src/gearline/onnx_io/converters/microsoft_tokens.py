"""The operators of com.microsoft that look for n-grams among tokens, or embed them."""

from __future__ import annotations

import math

from gearline.graph import dims
from gearline.graph.core import ShapeError, Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I32, I64
from gearline.onnx_io.converters.operands import (
    check_positive,
    check_rank,
    merge_axes,
    one_length,
    pad_axis,
    rows_at,
    shaped,
    swap_last,
    wide_floats,
)
from gearline.onnx_io.converters.quantisation import MICROSOFT
from gearline.onnx_io.registry import Context, converts
from gearline.ops.movement import Windows
from gearline.ops.scatter import Scatter


def _ends_like(b: Context, tokens: Value, other: Value, size: int) -> Value:
    """For each position of the last axis, whether the `size` tokens before it are the last ones of `other`."""
    length = tokens.shape[-1]
    windows = b.emit(Windows(tokens.rank - 1, length + 1, size, 1), pad_axis(b, tokens, -1, size, 0))
    suffix = b.slice(pad_axis(b, other, -1, size, 0), -1, other.shape[-1], size)
    same = b.reduce("min", b.equal(windows, b.unsqueeze(suffix, -2)), [-1], keep=False)
    enough = b.map("less_equal", size, b.map("min", b.iota(length + 1), other.shape[-1]))
    return b.map("and", same, enough)


@converts("NGramRepeatBlock", domain=MICROSOFT)
def ngram_repeat_block(b: Context, ids: Value, scores: Value, *, ngram_size: int) -> Value:
    """Gives the score -inf to each token that would complete an n-gram which `ids` has already."""
    check_positive(ngram_size=ngram_size)
    check_rank("input_ids", ids, 2)
    check_rank("the scores", scores, 2)
    batch, length = ids.shape
    scores = shaped(b, "the scores", scores, (batch, scores.shape[1]))
    banned = b.slice(_ends_like(b, ids, ids, ngram_size - 1), 1, 0, length)
    tokens = b.where(banned, ids, 0)
    tokens = b.checked(tokens, b.map("less_equal", 0, tokens), "the id ", None, " is negative")
    ceilings = b.where(banned, b.value(-math.inf, scores.dtype), math.inf)
    return b.emit(Scatter("min", 1), scores, ceilings, tokens)


def _first(b: Context, found: Value, otherwise: Dim) -> Value:
    """The position of the first true element of a vector. `otherwise` is at least its length."""
    return b.map("min", b.reduce("min", b.where(found, b.iota(found.size), otherwise), [0], keep=False), otherwise)


@converts("BifurcationDetector", domain=MICROSOFT)
def bifurcation_detector(
    b: Context,
    source: Value,
    tokens: Value,
    matched: Value,
    predicted: Value | None = None,
    *,
    max_ngram_size: int = 3,
    min_ngram_size: int = 1,
) -> list[Value]:
    """Appends the predicted tokens up to the first that differs from the source, and finds the result's end there."""
    check_positive(min_ngram_size=min_ngram_size)
    if max_ngram_size < min_ngram_size:
        raise ShapeError(f"max_ngram_size must be at least {min_ngram_size}, but is {max_ngram_size}")
    check_rank("src_tokens", source, 1)
    check_rank("cur_tokens", tokens, 1)
    (length,) = source.shape
    if predicted is not None:
        start = one_length(b, "prev_suffix_match_idx", matched)
        rest = b.length(length - start, "the number of source tokens after prev_suffix_match_idx")
        predicted = shaped(b, "pred_tokens", predicted, [rest + 1])
        differs = b.map("not", b.equal(b.slice(predicted, 0, 0, rest), b.slice(source, 0, start, rest)))
        (agreed,) = b.dims(_first(b, differs, rest), low=0)
        tokens = b.concat([tokens, b.slice(predicted, 0, 0, dims.minimum(agreed, rest) + 1)], 0)
    # Longer suffixes are tried until one is not found, or is found first at the source's end.
    index, searching = b.constant(-1, I64), b.constant(True)
    for size in range(min_ngram_size, max_ngram_size + 1):
        found = _ends_like(b, source, tokens, size)
        end, count = _first(b, found, length + 1), b.reduce("add", b.cast(found, I64), [0], keep=False)
        index = b.where(b.map("and", searching, b.less(0, count)), b.where(b.equal(count, 1), end, -1), index)
        searching = b.map("and", searching, b.less(end, length))
    return [tokens, b.reshape(index, matched.shape)]


@converts("WordConvEmbedding", domain=MICROSOFT)
def word_conv_embedding(
    b: Context,
    words: Value,
    w: Value,
    bias: Value,
    table: Value,
    *,
    char_embedding_size: int | None = None,
    conv_window_size: int | None = None,
    embedding_size: int | None = None,
) -> Value:
    """Convolves the embedded characters of each word, and takes each filter's largest result. 0 is no character."""
    check_rank("the words", words, 2)
    check_rank("W", w, 4)
    check_rank("C", table, 2)
    filters, size, depth = embedding_size or w.shape[0], conv_window_size or w.shape[2], table.shape[1]
    b.same(char_embedding_size or depth, depth, "char_embedding_size and the width of C")
    w = b.reshape(wide_floats(b, shaped(b, "W", w, (filters, 1, size, depth))), (filters, size * depth))
    count = b.length(words.shape[1] - size, "the length of the words less that of the window") + 1
    characters = b.cast(b.less(0, words), I32)
    lengths = b.cast(b.mul(b.reduce("add", characters, [1]), b.slice(characters, 1, 0, 1)), I64)
    read = b.where(b.less(0, lengths), b.map("max", lengths, size), 0)  # a short word fills one window
    embedded = wide_floats(b, rows_at(b, table, b.where(b.less(b.iota(words.shape[1]), read), words, 0), "the id"))
    sums = b.matmul(merge_axes(b, b.emit(Windows(1, count, size, 1), embedded), 2), swap_last(b, w))
    counted = b.unsqueeze(b.map("less_equal", b.add(b.iota(count), size), read), 2)
    largest = b.reduce("max", b.where(counted, sums, -math.inf), [1], keep=False)
    y = b.map("tanh", b.add(largest, wide_floats(b, shaped(b, "B", bias, [filters]))))
    return b.cast(b.where(b.less(0, lengths), y, 0), table.dtype)
