"""Rounding weights to blocks of codes."""

import numpy as np
import pytest

from gearline.passes.rounding import Moments, calibrated, rounded

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def decoded(coded, depth):
    w = ((coded.codes - coded.zeros) * coded.scales).reshape(-1, coded.codes.shape[-1])[:depth]
    return w if coded.factors is None else w * coded.factors[:, None]


def correlated(rows, depth):
    mixing = np.random.default_rng(1).standard_normal((depth, depth), np.float32) / np.arange(1, depth + 1)[:, None]
    return (floats(rows, depth) @ mixing * np.geomspace(0.3, 3, depth)).astype(np.float32)


def test_the_search_beats_levels_that_span_each_block():
    blocks = floats(4, 32, 500)
    step = np.ptp(blocks, axis=1, keepdims=True) / 15
    zero = np.rint(-blocks.min(1, keepdims=True) / step)
    plain = ((np.rint(blocks / step) + zero).clip(0, 15) - zero) * step
    w = blocks.reshape(128, 500)
    assert np.square(decoded(rounded(w, 4), 128) - w).sum() < 0.9 * np.square(plain - blocks).sum()


@pytest.mark.parametrize(("bits", "most"), [(4, 0.1), (8, 0.005)])
@pytest.mark.parametrize("size", [1e-30, 1, 1e37])
def test_odd_blocks_of_any_size(bits, most, size):
    w = floats(70, 6)
    w[:, 0], w[:, 1], w[:, 2], w[:, 3], w[1:, 4] = 0, 0.3, abs(w[:, 2]), -abs(w[:, 3]), 0
    w *= np.float32(size)
    assert (abs(decoded(rounded(w, bits), 70) - w) <= most * abs(w).max(0)).all()


@pytest.mark.parametrize("depth", [128, 100])
def test_compensation_lowers_the_error_on_rows_that_it_has_not_seen(depth):
    w, seen, new = floats(depth, 64), correlated(2000, depth), correlated(200, depth)
    seen[:, 5] = 0  # an input that the samples never use
    coded = rounded(w, 4), calibrated(w, 4, Moments(seen.T @ seen, len(seen)))
    plain, compensated = (np.square(new @ (decoded(each, depth) - w)).sum() for each in coded)
    assert compensated < 0.4 * plain


def test_weights_on_a_grid_stay_exact_with_calibration():
    w, seen = RNG.integers(-8, 8, (128, 100)).astype(np.float32) / 64, correlated(2000, 128)
    w[0::32], w[1::32] = -8 / 64, 7 / 64
    np.testing.assert_array_equal(decoded(calibrated(w, 4, Moments(seen.T @ seen, len(seen))), 128), w)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("seen", [floats(1, 128), floats(8, 128) * 0, floats(8, 128) * 1e25], ids=["one", "0", "huge"])
def test_poor_samples_do_little_harm(bits, seen):
    w = floats(128, 64)
    with np.errstate(over="ignore", invalid="ignore"):
        moments = Moments(seen.T @ seen, len(seen))
    plain, fitted = (np.square(decoded(c, 128) - w).sum() for c in (rounded(w, bits), calibrated(w, bits, moments)))
    assert fitted < 1.3 * plain
