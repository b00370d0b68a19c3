"""Models and feeds that bend the specification, and that ONNX Runtime accepts."""

import numpy as np
import pytest

import gearline
from tests.support import assert_same, check, one_node, onnxruntime_outputs, parse, run

X = np.float32([1, -2, 3])


def test_a_domain_need_not_be_imported():
    check(parse("g (float[n] x) => (y) { a = com.microsoft.Gelu(x)  y = ai.onnx.ml.Binarizer(a) }"), {"x": X})


@pytest.mark.parametrize(("type_", "step", "x"), [("float", "Add(old, k)", X), ("string", "Identity(old)", ["a"])])
def test_a_body_may_list_its_initializers_among_its_inputs(type_, step, x):
    model = parse(f"""g (int64 trips, {type_}[n] x) => ({type_}[n] y) {{
        y = Loop(trips, , x) <body = b (int64 i, bool go, {type_}[n] old, float[1] k) => (bool on, {type_}[n] new)
            <float[1] k = {{2}}> {{ on = Identity(go)  new = {step} }}> }}""")
    model.ir_version = 3
    feeds = {"trips": np.array(3), "x": np.asarray(x, object if type_ == "string" else None)}
    check(model, feeds, engines=["native", "host"])


def test_a_scalar_may_be_fed_as_a_vector_of_one():
    model = parse("g (float[n] x, float k) => (y) { y = Mul(x, k) }")
    assert_same(run(model, {"x": X, "k": X[2:]}), [3 * X])
    with pytest.raises(gearline.InvalidInput, match="'k' must have shape"):
        run(model, {"x": X, "k": X})


@pytest.mark.parametrize("order", ["past, new", "new, past", "past, computed", "computed, past"])
@pytest.mark.parametrize("declared", ["a, p, c", "1, p, 4", "1, 0, 4"])
def test_an_empty_part_of_a_concatenation_may_have_other_lengths(declared, order):
    model = parse(f"""g (float[{declared}] past, float[b, s, 4] new) => (y) {{
        computed = Neg(new)  y = Concat<axis = 1>({order}) }}""")
    feeds = {"past": np.zeros((1, 0, 4), np.float32), "new": np.arange(24, dtype=np.float32).reshape(3, 2, 4)}
    check(model, feeds, [-feeds["new"] if "computed" in order else feeds["new"]])
    with pytest.raises(gearline.InvalidInput):
        run(model, feeds | {"past": np.zeros((1, 1, 4), np.float32)})


def test_squeeze_takes_no_axes_for_all():
    check(*one_node("Squeeze", X[None, :, None], np.int64([]), constants=[1]))


def test_a_slope_may_have_more_axes_than_the_input():
    check(*one_node("PRelu", X, X[None, None]))


def test_a_gap_among_strings_is_read_as_its_text():
    model, feeds = one_node("Identity", np.array([["a", np.nan], [None, 1]], object).T)
    assert_same(run(model, feeds, engines=["native", "host"]), onnxruntime_outputs(model, feeds))
