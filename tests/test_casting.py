import ml_dtypes
import numpy as np
import pytest

from gearline.casting import astype

FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float6_e2m3fn", "float4_e2m1fn"]
BF16 = np.dtype(ml_dtypes.bfloat16)


@pytest.mark.parametrize("name", FLOATS)
def test_float64_beside_each_tie_goes_to_the_nearer_number(name):
    dtype = np.dtype(name)
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=f"u{dtype.itemsize}").view(dtype).astype(float)
    values = np.unique(values[np.isfinite(values)])
    ties = (values[:-1] + values[1:]) / 2
    for side in (values[:-1], values[1:]):
        np.testing.assert_array_equal(astype(np.nextafter(ties, side), dtype).astype(float), side)
    assert not (astype(ties, dtype).view(f"u{dtype.itemsize}") & 1).any()


@pytest.mark.parametrize(("dtype", "power"), [("int32", 30), ("int64", 40), ("int64", 62), ("uint64", 63)])
def test_wide_integers_are_rounded_once(dtype, power):
    below, step = 1 << power, 1 << (power - 7)
    for sign in (1,) if dtype == "uint64" else (1, -1):
        x = np.array([sign * (below + step // 2 + offset) for offset in (-1, 0, 1)], dtype)
        assert astype(x, BF16).astype(float).tolist() == [sign * below, sign * below, sign * (below + step)]


def test_extremes_and_scalars():
    got = astype(np.array([np.inf, -1e300, np.nan, 1e-300, -0.0]), BF16).astype(float)
    np.testing.assert_array_equal(got, [np.inf, -np.inf, np.nan, 0, 0])
    assert np.signbit(got[-1])
    assert astype(np.float64(1 + 2**-8 + 2**-40), BF16).astype(float) == 1 + 2**-7


def test_narrow_integers():
    int4 = np.dtype(ml_dtypes.int4)
    assert astype(np.array([7.9, -8.9, 8, -9, 1e30, np.nan]), int4).astype(int).tolist() == [7, -8, -8, 7, 0, 0]
    assert astype(np.array([7, 8, -9]), int4).astype(int).tolist() == [7, -8, 7]
    assert astype(np.array([-1, 3], int4), np.dtype(ml_dtypes.uint4)).astype(int).tolist() == [15, 3]
