"""Each rule, on a graph where it must fire and on a near miss where it must not."""

import numpy as np
import pytest

from gearline.compiler.options import SWITCHES
from gearline.cpu.pipeline import PIPELINE
from gearline.fallback.interpreter import interpret
from gearline.passes.pipeline import optimise
from gearline.passes.rewrite import Settings
from gearline.target import find_target
from tests.support import assert_same, check, imported, onnxruntime_outputs, parse

X = {"x": np.random.default_rng(0).standard_normal((2, 2, 4, 4), np.float32)}
CONSTANTS = f"""float zero = {{0}}, float half = {{0.5}}, float one = {{1}}, float two = {{2}},
    float root = {{1.4142135}}, int64[1] last = {{-1}}, int64[1] rows = {{2}}, int64[2] flat = {{-1, 4}},
    int64[1] big = {{1000}}, int64[1] huge = {{2000000}},
    int64[2] wide = {{-1, 8}}, float[2, 2, 1, 1] w = {{1, 2, 3, 4}}, float[2, 1, 1] scale = {{2, 3}},
    float[4] columns = {{1, 2, 3, 4}}, float[4, 16] p = {{{str([*range(64)])[1:-1]}}},
    float[4, 16] q = {{{str([*range(1, 65)])[1:-1]}}}"""
NORM = """m = ReduceMean(x, {0}) d = Sub(x, m) s = Pow(d, two) v = ReduceMean(s, {0})
    e = Add(v, half) r = Sqrt(e) y = Div(d, r)"""
GELU = "a = Div(x, {}) e = Erf(a) s = Add(e, one) m = Mul(x, s) y = Mul(m, half)"
ATTENTION = "s = MatMul(x, x) t = Mul(s, half) a = Softmax(t) {}"
TURN = "Transpose<perm = [0, 2, 3, 1]>"

# The pass, a graph, a kind of operator, and how many of that kind are left with the pass and without it.
CASES = [
    ("arithmetic", "a = Mul(x, one) y = Neg(a)", "mul", 0, 1),
    ("arithmetic", "y = Add(x, zero)", "add", 1, 1),  # -0 + 0 is 0
    ("arithmetic", "a = Cast<to = 11>(x) y = Cast<to = 1>(a)", "cast", 0, 2),
    ("arithmetic", "a = Cast<to = 6>(x) y = Cast<to = 1>(a)", "cast", 2, 2),
    ("common_subexpressions", "a = Neg(x) b = Neg(x) y = Add(a, b)", "neg", 1, 2),
    ("common_subexpressions", "a = Mul(x, two) b = Mul(x, half) y = Add(a, b)", "mul", 2, 2),
    ("equal_constants", "c = Add(one, one) a = Mul(x, two) b = Mul(x, c) y = Add(a, b)", "mul", 1, 2),
    ("movements", "a = Reshape(x, flat) y = Reshape(a, wide)", "reshape", 1, 2),
    ("layout", f"a = {TURN}(x) b = Neg(a) y = Transpose<perm = [0, 3, 1, 2]>(b)", "transpose", 0, 2),
    ("layout", f"a = {TURN}(x) y = Reshape(a, flat)", "transpose", 1, 1),
    ("batch_norm", "a = Conv(x, w) y = Mul(a, scale)", "mul", 0, 1),
    ("batch_norm", "a = Conv(x, w) y = Mul(a, columns)", "mul", 1, 1),
    ("batch_norm", "a = Conv(x, w) b = Mul(a, scale) y = Add(a, b)", "mul", 1, 1),
    ("norms", NORM.format("last"), "norm", 1, 0),
    ("norms", NORM.format("rows"), "norm", 0, 0),
    ("gelu", GELU.format("root"), "gelu", 1, 0),
    ("gelu", GELU.format("two"), "gelu", 0, 0),
    ("attention", ATTENTION.format("y = MatMul(a, x)"), "attention", 1, 0),
    ("attention", ATTENTION.format("b = MatMul(a, x) y = Add(a, b)"), "attention", 0, 0),
    ("merge_products", "a = MatMul(x, p) b = MatMul(x, q) y = Add(a, b)", "matmul", 1, 2),
    ("merge_products", "n = Neg(x) a = MatMul(x, p) b = MatMul(n, q) y = Add(a, b)", "matmul", 2, 2),
    ("fold_constants", "c = Expand(one, big) y = ReduceSum(c)", "reduce", 0, 1),
    ("fold_constants", "c = Expand(one, huge) y = ReduceSum(c)", "reduce", 2, 2),
]


def model_of(body):
    return parse(f"g (float[n, 2, 4, 4] x) => (float[] y) <{CONSTANTS}> {{ {body} }}")


@pytest.mark.parametrize(("name", "body", "kind", "with_pass", "without"), CASES)
def test_a_rule_fires_only_where_it_may(name, body, kind, with_pass, without):
    model = model_of(body)
    for disabled, count in (((), with_pass), ((name,), without)):
        graph = imported(model)
        optimise(graph, Settings(find_target("host"), frozenset(disabled)), PIPELINE)
        assert [node.op.kind for node in graph.nodes].count(kind) == count
        assert_same(interpret(graph, [X["x"]]), onnxruntime_outputs(model, X), 1e-4, 1e-4)


@pytest.mark.parametrize("name", list(SWITCHES))
def test_results_stay_the_same_with_anything_disabled(name):
    model = model_of("c = Conv(x, w) d = Mul(c, scale) s = MatMul(d, x) a = Softmax(s) y = MatMul(a, x)")
    check(model, X, rtol=1e-4, atol=1e-4, disable=[name])
