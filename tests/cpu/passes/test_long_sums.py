"""Heavy tasks have chunks for 64 threads, and the right results."""

import numpy as np
import pytest

import gearline
from benchmarks.replay import Recorder
from tests.cpu.kernels.comparing import RNG, assert_same_bits, floats
from tests.support import assert_same, interpreted, one_node, with_weights


def shared(model, feeds, kind):
    """The result, after a check that some task of this kind has 64 chunks, and that those change no bit."""
    with gearline.compile(model, threads=1) as compiled:
        recorder, (alone,) = Recorder(compiled, 64), compiled.run(feeds).values()
        assert_same_bits(*recorder.record(feeds).values(), alone)
        assert max(len(call.chunks) for call in recorder.calls() if call.kind == kind) >= 64
        return alone


@pytest.mark.parametrize(
    ("operator", "shape", "axes", "symbolic"),
    [
        ("ReduceSum", (1_100_003,), [0], False),
        ("ReduceSum", (1_100_003,), [0], True),
        ("ReduceMax", (9, 130_001), [1], False),
        ("ReduceMean", (2, 600_000), [0, 1], False),
        ("ReduceSum", (130_001, 20), [0], False),
        ("ReduceMin", (1, 8200, 300), [1], False),
    ],
)
def test_reductions(operator, shape, axes, symbolic):
    model, feeds = one_node(operator, floats(*shape) + 1, np.array(axes), constants=[1], symbolic=symbolic)
    assert_same(shared(model, feeds, "reduce"), interpreted(model, feeds)[0], rtol=1e-6)


@pytest.mark.parametrize("length", [0, 1, 1023, 1024, 5000])
def test_a_sum_that_may_be_long_may_also_be_short(length):
    model, feeds = one_node("ReduceSum", np.ones(length, np.float32), symbolic=True)
    assert gearline.compile(model).run(feeds)["y0"] == length


@pytest.mark.parametrize(("operator", "rtol"), [("Softmax", 1e-5), ("LogSoftmax", 1e-6)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_softmax(operator, rtol, dtype):
    x = floats(8, 66_001).astype(dtype)
    x[1, :50_000], x[2], x[3, 7], x[4, -1] = -np.inf, -np.inf, np.nan, np.inf
    x[5, 9000], x[6, [1, 60_000]], x[7] = 30, 75, np.finfo(dtype).min  # small terms beside one peak, and ties
    model, feeds = one_node(operator, x)
    assert_same(shared(model, feeds, "softmax"), interpreted(model, feeds)[0], rtol=rtol, atol=0)


@pytest.mark.parametrize(
    ("rows", "depth", "constants"), [((1,), 131_072, [1]), ((2, 3), 70_001, [1]), ((5,), 80_000, [])]
)
def test_deep_products(rows, depth, constants):
    x, w = (RNG.integers(-3, 4, shape).astype(np.float32) for shape in ((*rows, depth), (depth, 20)))
    np.testing.assert_array_equal(shared(*one_node("MatMul", x, w, constants=constants), "matmul"), x @ w)


def test_winograd():
    text = "g (float[1, 128, 40, 40] x) => (y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"
    model, feeds = with_weights(text, w=floats(256, 128, 3, 3)), {"x": floats(1, 128, 40, 40)}
    assert_same(shared(model, feeds, "winograd"), interpreted(model, feeds)[0], atol=2e-3)


def test_attention_for_one_query():
    model, feeds = one_node("Attention", floats(1, 4, 1, 16), *floats(2, 1, 2, 8200, 16), opset=23)
    assert_same(shared(model, feeds, "attention"), interpreted(model, feeds)[0])
