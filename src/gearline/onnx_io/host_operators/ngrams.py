"""TfIdfVectorizer, which counts the n-grams of strings or integers that are in its pool."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from gearline.graph.core import ShapeError
from gearline.graph.dtypes import F32, I64, Array
from gearline.onnx_io.attributes import check_choice
from gearline.onnx_io.boundary import element_type
from gearline.onnx_io.host_operators.table import STRING, Prepared, prepares

_WRONG_POOL = "an input of strings needs pool_strings, and one of integers pool_int64s"


@dataclass(frozen=True)
class Ngrams:
    """What a TfIdfVectorizer counts."""

    pools: list[dict[Any, int]]  # for each n, the number of each n-gram
    lengths: range
    skips: int
    columns: Array  # by that number
    scales: Array
    width: int
    adds: bool


def ngrams(
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_strings: Sequence[str] = (),
    pool_int64s: Sequence[int] = (),
    weights: Sequence[float] = (),
) -> Ngrams:
    check_choice("mode", mode, "TF", "IDF", "TFIDF")
    if not 1 <= min_gram_length <= max_gram_length <= len(ngram_counts) or max_skip_count < 0:
        raise ShapeError(
            f"the gram lengths, {min_gram_length} to {max_gram_length}, must lie from 1 to the {len(ngram_counts)} "
            f"of ngram_counts, and max_skip_count, {max_skip_count}, may not be negative"
        )
    if not (pool_strings or pool_int64s):
        raise ShapeError(_WRONG_POOL)
    pools = _numbered(pool_strings or pool_int64s, ngram_counts)
    count, columns = sum(len(pool) for pool in pools), np.array(ngram_indexes, I64)
    if not columns.size or columns.min() < 0 or count > columns.size or len(weights) not in (0, columns.size):
        raise ShapeError(f"each of the {count} n-grams needs a column in ngram_indexes, and a weight if any has one")
    scales = np.array(weights, F32) if weights and mode != "TF" else np.ones(columns.size, F32)
    lengths = range(min_gram_length, max_gram_length + 1)
    return Ngrams(pools, lengths, max_skip_count, columns, scales, int(columns.max()) + 1, mode != "IDF")


@prepares("TfIdfVectorizer")
def tf_idf_vectorizer(x: onnx.TypeProto, **attributes: Any) -> Prepared:
    if (dtype := element_type(x)) and (dtype == STRING) != bool(attributes.get("pool_strings")):
        raise ShapeError(_WRONG_POOL)
    counted = ngrams(**attributes)
    pools, columns, scales, width = counted.pools, counted.columns, counted.scales, counted.width

    def found(row: list[Any]) -> list[int]:
        numbers: list[int | None] = []
        for n in counted.lengths:
            for step in range(1, 2 if n == 1 else min(counted.skips + 2, len(row))):
                grams = row if n == 1 else zip(*(row[i * step :] for i in range(n)), strict=False)
                numbers += map(pools[n - 1].get, grams)
        return [number for number in numbers if number is not None]

    @np.errstate(all="ignore")
    def run(tokens: Array) -> Any:
        if tokens.ndim > 2:
            raise ValueError("the input must have at most 2 axes")
        rows = list(map(found, np.atleast_2d(tokens).tolist()))
        numbers = np.fromiter(itertools.chain.from_iterable(rows), I64)
        places = np.repeat(np.arange(len(rows)) * width, list(map(len, rows))) + columns[numbers]
        result = np.zeros(len(rows) * width, F32)
        if not counted.adds:
            result[places] = scales[numbers]
        else:
            np.add.at(result, places, scales[numbers])
        return result.reshape(*tokens.shape[:-1], width)

    return Prepared(run)


def _numbered(pool: Sequence[Any], starts: Sequence[int]) -> list[dict[Any, int]]:
    """For each n, the place in the whole pool of each n-gram. A 1-gram is its token, and any other a tuple."""
    pools, first = [], 0
    for n, (start, end) in enumerate(itertools.pairwise([*starts, len(pool)]), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % n:
            raise ShapeError(f"ngram_counts must cut the pool into whole n-grams, but is {list(starts)}")
        grams = pool[start:end] if n == 1 else list(zip(*[iter(pool[start:end])] * n, strict=True))
        pools.append(dict(zip(grams, itertools.count(first), strict=False)))
        if len(pools[-1]) < len(grams):
            raise ShapeError(f"the pool has a {n}-gram twice")
        first += len(grams)
    return pools
