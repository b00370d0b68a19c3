import functools

import numpy as np
import pytest

from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import floats
from tests.support import one_node, run

agrees = functools.partial(neural.agrees, domain="com.microsoft")


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distances(metric, dtype):
    agrees("CDist", floats(4, 5).astype(dtype), floats(19, 5).astype(dtype), metric=metric)


def test_close_points_keep_their_distance():
    x = np.float32([[1000, 2000]])
    agrees("CDist", x, x + np.float32([[0, 0], [0.25, 0]]), metric="euclidean", expected=[np.float32([[0, 0.25]])])


@pytest.mark.parametrize("x", [floats(2, 3, 5, 5), np.float64([[0, 2], [4, 0]]), floats(1, 1)])
def test_inverse(x):
    agrees("Inverse", x, tolerance=1e-4)


def test_a_singular_matrix_has_no_finite_inverse():
    (y,) = run(*one_node("Inverse", np.float32([[1, 2], [2, 4]]), domain="com.microsoft"))
    assert not np.isfinite(y).any()


@pytest.mark.parametrize("costs", [floats(6, 11), floats(1, 9, 4), floats(1, 5), floats(4, 1), floats(7, 7).round()])
def test_dynamic_time_warping(costs):
    agrees("DynamicTimeWarping", costs)
