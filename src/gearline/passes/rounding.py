"""Rounds a matrix of weights `[depth, columns]` to codes of 4 or 8 bits, in blocks along the depth.

Alone, each block gets the scale and the zero that suit it best. Given the *moments* `H = x.T @ x` of sample rows `x`,
the aim is the least error of `x @ w` instead, which is `trace(e.T @ H @ e)` for the weights' error `e`:

- Each row of weights is multiplied by a factor, and its input divided by it, so that inputs that are large meet finer
  levels (as in AWQ, arXiv 2306.00978).
- The rows are rounded in turn, the most important first, and each makes up for the errors before it (GPTQ, arXiv
  2210.17323). With `H = U D U.T` for a unit upper triangular `U`, the error is `sum(D * (U.T @ e) ** 2)`. Term `i` has
  only the rows up to `i`, and is least if row `i` is rounded from `w[i] + U[:i, i] @ e[:i]`. That needs no inverse.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from gearline.graph.dtypes import F32, F64, U8, U32, Array

BLOCK_LENGTHS = (128, 64, 32, 16)
_SHORTEST = 32  # of our own blocks. 4 bits need them this short.
_COLUMNS = 2048  # that are searched at a time, so that they stay in the cache
_SPANS = (15, 15.5, 16, 16.6, 17.4)  # in steps, of a block's range. More than 15 clips its ends.
_SCALE_BITS, _ZERO_UNIT = 5, 0.25  # so that a 4-bit block's scale and zero fit 16 bits together
_TINY = 2.0**-63
_DAMPING = 0.01
_COMPARED = 64  # columns on which calibrated rounding must beat plain rounding


class Coded(NamedTuple):
    """A matrix as `(codes - zeros) * scales`. Codes are `[blocks, length, columns]`; the others have length 1.

    Each row of the matrix may have a factor besides, by which a product multiplies its input.
    """

    codes: Array
    zeros: Array
    scales: Array
    factors: Array | None = None


class Moments(NamedTuple):
    """`x.T @ x` for so many sample rows `x`."""

    matrix: Array
    rows: int


def digest(w: Array) -> str:
    """Names a matrix by its contents, which stay the same from one compile to the next."""
    return f"{len(w)}-{hashlib.sha256(np.ascontiguousarray(w).data).hexdigest()}"


def in_blocks(matrix: Array, length: int, mode: str = "constant") -> Array:
    """Reshapes to `[blocks, length, columns]`, filling up the last block as `numpy.pad` does in this mode."""
    missing = -len(matrix) % length
    whole = np.pad(matrix, [(0, missing), (0, 0)], mode) if missing else matrix  # type: ignore[call-overload]
    return whole.reshape(-1, length, matrix.shape[1])


def rounded(w: Array, bits: int) -> Coded:
    """Rounds each block for itself."""
    if bits == 8:
        return _to_bytes(w)
    blocks = in_blocks(w, _SHORTEST)
    result, weights = _empty(blocks), np.ones(_SHORTEST, F32)
    for number, block in enumerate(blocks):
        result.zeros[number], result.scales[number] = zeros, scales = _search(block := block.copy(), weights)
        result.codes[number] = _codes(block, zeros, scales)
    return result


def _empty(blocks: Array) -> Coded:
    count, _, columns = blocks.shape
    return Coded(np.empty(blocks.shape, U8), *(np.empty((count, 1, columns), F32) for _ in range(2)))


def _codes(w: Array, zeros: Array, scales: Array, top: int = 15) -> Array:
    codes = w / scales
    codes += zeros
    return np.asarray(np.rint(codes, out=codes).clip(0, top, out=codes))


def _shortened(scales: Array, bits: int, *, up: bool = False) -> Array:
    """Rounds scales to so many significant bits. Those of blocks of zeros become positive."""
    dropped = 24 - bits
    words = np.where(scales > 0, np.maximum(scales, np.finfo(F32).tiny), _TINY).astype(F32).view(U32)
    return np.asarray((words + ((1 << dropped) - 1 if up else 1 << dropped - 1) >> dropped << dropped).view(F32))


def _to_bytes(w: Array) -> Coded:
    """With 8 bits no search pays: each block's levels span its least and greatest weight, and include 0."""
    blocks = in_blocks(w, max((n for n in BLOCK_LENGTHS if n >= _SHORTEST and len(w) % n == 0), default=_SHORTEST))
    low, high = blocks.min(1, keepdims=True, initial=0), blocks.max(1, keepdims=True, initial=0)
    scales = _shortened(high / 255 - low / 255, 8, up=True)  # to bfloat16, such that the levels still reach both ends
    zeros = np.rint(-low / scales)
    return Coded(_codes(blocks, zeros, scales, 255).astype(U8), zeros, scales)


def _search(block: Array, weights: Array) -> tuple[Array, Array]:
    """The 4-bit zeros and scales with the least squared error, in which each row counts by its weight."""
    parts = [_fit(block[:, i : i + _COLUMNS], weights / weights.sum()) for i in range(0, block.shape[1], _COLUMNS)]
    zeros, scales = map(np.concatenate, zip(*parts, strict=True))
    return zeros, scales


def _fit(block: Array, weights: Array) -> tuple[Array, Array]:
    """Tries a few spans. Each gives codes, to which a line is fitted, and that line's own error is measured."""
    low, high = block.min(0, initial=0), block.max(0, initial=0)
    unit = _shortened(high / 15 - low / 15, _SCALE_BITS, up=True)  # the work is in these, so that nothing overflows
    w, low, high = block / unit, low / unit, high / unit
    mean = weights @ w
    deviations = (w - mean) * weights[:, None]

    def error(zeros: Array, scales: Array) -> Array:
        gaps = _codes(w, zeros, scales)
        gaps -= zeros
        gaps *= scales
        gaps -= w
        return np.asarray(weights @ np.square(gaps, out=gaps))

    best_zeros, best_scales = np.rint(-low), unit
    least = error(best_zeros, np.ones_like(unit))
    for span in _SPANS:
        step = np.maximum(high - low, 1) / span
        codes = _codes(w, 7.5 - (low + high) / 2 / step, step)
        covariance, middle = np.einsum("kn,kn->n", codes, deviations), weights @ codes
        variance = weights @ np.square(codes, out=codes) - middle * middle
        scales = _shortened((covariance / np.maximum(variance, 1e-3)).clip(0.25, 2) * unit, _SCALE_BITS)
        zeros = np.rint((middle - mean * unit / scales).clip(0, 16 - _ZERO_UNIT) / _ZERO_UNIT) * _ZERO_UNIT
        better = (errors := error(zeros, scales / unit)) < least
        least = np.minimum(errors, least)
        best_zeros, best_scales = np.where(better, zeros, best_zeros), np.where(better, scales, best_scales)
    return best_zeros, best_scales


def calibrated(w: Array, bits: int, moments: Moments) -> Coded:
    """Rounds so that the products with rows like the samples change least."""
    depth, h = len(w), moments.matrix.astype(F64)
    if not (live := h.diagonal()[h.diagonal() > 0]).size or not np.isfinite(h).all():
        return rounded(w, bits)
    # The fewer the samples, the less their correlations and sizes are trusted. An input that stayed 0 counts a little.
    h /= np.median(live)
    doubt = _DAMPING + depth / moments.rows / 4
    h[np.diag_indices(depth)] += doubt * h.diagonal() + _DAMPING + (doubt / 2) ** 2 * (1 + doubt)
    gains = _gains(h.diagonal(), np.einsum("kn,kn->k", w, w, dtype=F64))
    scaled = np.multiply(w, gains[:, None], order="C")
    result = _to_bytes(scaled) if bits == 8 else _compensated(scaled, h / gains / gains[:, None])
    # Weights that lie on a grid already, as after training for 4 bits, lose more by the factors than they gain.
    some = np.s_[..., :: -(-w.shape[1] // _COMPARED)]
    fitted = Coded(result.codes[some], result.zeros[some], result.scales[some], 1 / gains)
    is_worse = _error(fitted, w[some], h) > _error(rounded(w[some], bits), w[some], h)
    return rounded(w, bits) if is_worse else result._replace(factors=fitted.factors)


def _error(coded: Coded, w: Array, h: Array) -> float:
    near = ((coded.codes - coded.zeros.astype(F64)) * coded.scales).reshape(-1, w.shape[1])[: len(w)]
    gaps = (near if coded.factors is None else near * coded.factors[:, None]) - w
    return float(np.vdot(gaps, h @ gaps))


def _gains(inputs: Array, weights: Array) -> Array:
    """The factor of each row, from the energies of its input and of its weights.

    The error is about `sum(inputs / gains**2) * sum(weights * gains**2)`, which is least for the fourth root of their
    ratio. A milder root does better in practice, since GPTQ takes off much of the error of large inputs.
    """
    gains = (inputs / (weights + weights.mean() / 16 + 1e-300)) ** (1 / 6)
    return np.asarray((gains / np.median(gains)).clip(1 / 64, 64), F32)


def _compensated(w: Array, h: Array) -> Coded:
    depth, blocks = len(w), in_blocks(w, _SHORTEST)
    h = np.pad(h, (0, -depth % _SHORTEST))
    h[np.diag_indices(len(h))] += 1e-6 * h.diagonal()[:depth].min()
    importance = h.diagonal().reshape(-1, _SHORTEST)
    numbers = np.argsort(-importance.sum(1), kind="stable")
    places = np.argsort(-importance, 1, kind="stable")
    order = (numbers[:, None] * _SHORTEST + places[numbers]).ravel()
    upper = np.linalg.cholesky(h[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    feedback = np.ascontiguousarray((upper / upper.diagonal()).T, F32)
    weights = (upper.diagonal() ** 2).astype(F32)
    result, errors = _empty(blocks), np.empty((len(h), w.shape[1]), F32)
    for start, number in zip(range(0, len(h), _SHORTEST), numbers, strict=True):
        rows, block = slice(start, start + _SHORTEST), blocks[number, places[number]]
        wanted = block + feedback[rows, :start] @ errors[:start]
        result.zeros[number], result.scales[number] = zeros, scales = _search(wanted, weights[rows])
        for i, place in enumerate(places[number]):
            row = wanted[i] + feedback[start + i, start : start + i] @ errors[start : start + i]
            result.codes[number, place] = codes = _codes(row, zeros, scales)
            errors[start + i] = block[i] - (codes - zeros) * scales
    return result
