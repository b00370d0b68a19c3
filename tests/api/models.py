"""Small models for the tests that go through the public interface from end to end."""

import numpy as np
from onnx import numpy_helper

from tests.support import parse

WEIGHTS = np.random.default_rng(0).standard_normal((32, 16), np.float32)


def dense():
    model = parse("""g (float[n, 32] x) => (float[n, 16] y) {
        [product] hidden = MatMul(x, w)
        [activation] y = Relu(hidden)
    }""")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return model


def rows(count):
    return {"x": np.random.default_rng(count).standard_normal((count, 32), np.float32)}


def assert_computes_dense(model, count=3):
    feeds = rows(count)
    np.testing.assert_allclose(model.run(feeds)["y"], np.maximum(feeds["x"] @ WEIGHTS, 0), rtol=1e-5, atol=1e-5)


def counting():
    """Adds 1 to `x` for each of `trips`, which can be made practically endless."""
    return parse("""g (int64 trips, float[4] x) => (float[4] y) {
        y = Loop(trips, , x) <body = b (int64 i, bool go, float[4] sum) => (bool again, float[4] next) {
            again = Identity(go)
            one = Constant<value_float = 1.0>()
            [step] next = Add(sum, one)
        }>
    }""")


def trips(count):
    return {"trips": np.array(count), "x": np.zeros(4, np.float32)}


def with_host_node():
    return parse("""g (string[n] a, float[n] x) => (twice, y) {
        [join] twice = StringConcat(a, a)
        [negate] y = Neg(x)
    }""")
