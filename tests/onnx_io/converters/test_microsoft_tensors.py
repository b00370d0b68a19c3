import functools

import numpy as np
import pytest

from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import floats, ints

agrees = functools.partial(neural.agrees, domain="com.microsoft")

X = floats(2, 3, 7)


@pytest.mark.parametrize("axis", [0, 3, -1, -4])
def test_expand_dims(axis):
    agrees("ExpandDims", X, np.int32(axis), constants=[1] if axis else [])


def test_operators_like_those_of_onnx():
    agrees("SampleOp", X)
    agrees("GatherND", X, ints([1, 2], [0, -1], dtype=np.int32), constants=[1])
    agrees("Trilu", X)
    agrees("Trilu", X, np.int64(2), upper=0)
    agrees("Unique", np.float32([2, 1, 1, 3, 4, 3, 2]), outputs=3)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_pad(mode):
    agrees("Pad", X, ints(0, 1, 2, 0, 2, -1), np.float32([1.5]), mode=mode, constants=[1])
    agrees("Pad", X, ints([0, 1, 2, 1, 0, 3]), mode=mode, symbolic=False)


@pytest.mark.parametrize("dtype", [np.int16, np.int64, np.float32])
def test_range(dtype):
    agrees("Range", dtype(2), dtype(7))
    agrees("Range", *np.array([[9], [-2], [-3]], dtype))


@pytest.mark.parametrize("attributes", [{"size": 3}, {"size": 2, "step": 3}, {"size": 2, "dim": 1}, {"size": 7}])
def test_unfold_tensor(attributes):
    agrees("UnfoldTensor", X, **attributes)
