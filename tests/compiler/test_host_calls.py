import numpy as np
import pytest
from onnx import numpy_helper

import gearline
from tests.support import parse

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((2, 4, 64), np.float32), RNG.standard_normal((64, 32), np.float32)
FEEDS = {"x": X, "axes": np.array([1])}


def error_of(**options):
    """The rank of the product's input depends on data, so the product is compiled on first use."""
    source = parse("""g (float[2, 4, 64] x, int64[k] axes) => (y) {
        sums = ReduceSum<keepdims = 0>(x, axes)
        [product] y = MatMul(sums, w)
    }""")
    source.graph.initializer.append(numpy_helper.from_array(W, "w"))
    model = gearline.compile(source, threads=1, **options)
    assert any("product" in call.nodes for call in model.program.host_calls)
    want = X.sum(1, float) @ W
    return abs(model.run(FEEDS)["y"] - want).max() / abs(want).max()


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"precision": "int8"}, {"weights": "int8"}], ids=str)
def test_parts_compiled_on_first_use_follow_the_precision(options):
    assert 1e-4 < error_of(**options) < 0.03
    assert error_of(**options, keep_precision=["product"]) < 1e-6


def test_parts_that_calibration_cannot_measure_stay_in_float32():
    assert error_of(precision="int8", calibration=[FEEDS], tolerance=1e-5) < 1e-6
