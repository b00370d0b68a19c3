import numpy as np
import pytest

import gearline
from gearline.ops.elementwise import Map
from tests.support import check, imported, one_node, parse, run

X = np.array([-np.inf, -1000, -20, -1, -1e-9, 0, 1e-9, 0.3, 20, 1000, np.nan])


@pytest.mark.parametrize(("dtype", "rtol"), [("float16", 1e-3), ("float32", 1e-6), ("float64", 1e-14)])
@pytest.mark.parametrize(
    ("op_type", "formula"),
    [
        ("Softplus", lambda x: np.logaddexp(x, 0)),
        ("Elu", lambda x: np.where(x < 0, np.expm1(x), x)),
        ("Relu", lambda x: np.maximum(x, 0)),
    ],
)
def test_activations_neither_overflow_nor_cancel(op_type, formula, dtype, rtol):
    x = X.astype(dtype)
    with np.errstate(all="ignore"):
        want = formula(x.astype(np.float64)).astype(dtype)
    check(*one_node(op_type, x), [want], rtol=rtol, atol=0)


def test_clip_takes_attributes_in_old_opsets():
    check(*one_node("Clip", X[1:-1].astype(np.float32), opset=7, min=-2.0, max=0.1))


def test_clip_with_crossed_limits_gives_the_upper_one():
    check(*one_node("Clip", np.array([-5, 1, 9]), np.array(3), np.array(2)), [np.array([2, 2, 2])])


def test_an_exponent_is_not_rounded_to_the_type_of_the_base():
    check(*one_node("Pow", np.float16([-1, -1]), np.array([4097, 4098])), [np.float16([-1, 1])])
    check(*one_node("Pow", np.int32([9, 2]), np.float32([0.5, 3])), [np.int32([3, 8])])


def test_a_constant_exponent_keeps_the_type_of_the_base():
    model, _ = one_node("Pow", np.float32([1, 2]), np.array(2), constants=[1])
    assert [node.op for node in imported(model).nodes] == [Map("pow", np.dtype(np.float32))]


def test_the_mean_of_halves_does_not_overflow():
    x = np.float16([60000, -60000])
    check(*one_node("Mean", x, x, x), [x])


def test_a_slope_must_broadcast_with_the_input():
    with pytest.raises(gearline.InvalidModel, match="broadcast"):
        imported(one_node("PRelu", np.float32([1, 2]), np.float32([1, 2, 3]))[0])


@pytest.mark.parametrize("engine", ["native", "host"])
@pytest.mark.parametrize(
    ("op_type", "dtype", "attributes"), [("Div", "int64", {}), ("Mod", "uint8", {}), ("Mod", "int32", {"fmod": 1})]
)
def test_integer_division_by_zero_names_the_node(op_type, dtype, attributes, engine):
    x, y = np.full((3, 21), 7, dtype), np.arange(1, 22, dtype=dtype)
    model, feeds = one_node(op_type, x, y, symbolic=True, **attributes)
    with gearline.compile(model, engines=[engine]) as compiled:
        np.testing.assert_array_equal(compiled.run(feeds)["y0"], x // y if op_type == "Div" else x % y)
        y[-1] = 0
        with pytest.raises(gearline.InvalidInput, match=r"'node'.*divided by zero"):
            compiled.run(feeds)
        assert compiled.run({"x0": x[:0], "x1": y})["y0"].shape == (0, 21)
    with pytest.raises(gearline.InvalidInput, match=r"'node'.*divided by zero"):
        run(*one_node(op_type, x, y, constants=[0, 1], **attributes), engines=[engine])


def test_division_by_an_empty_length_is_an_error():
    model = parse("""g (float[n] x) => (y) <int64[1] c = {12}> {
        s = Shape(x)  [ratio] q = Div(c, s)  y = ConstantOfShape(q) }""")
    check(model, {"x": np.zeros(5, np.float32)})
    with pytest.raises(gearline.InvalidInput, match=r"'ratio'.*divided by zero"):
        run(model, {"x": np.zeros(0, np.float32)})


def test_division_by_zero_in_a_branch_that_is_not_taken_does_no_harm():
    model = parse("""g (bool c, int64[2] x) => (y) <int64 zero = {0}> {
        y = If(c) <then_branch = a () => (q) { q = Div(x, zero) }, else_branch = b () => (r) { r = Neg(x) }> }""")
    x = np.array([1, 2])
    check(model, {"c": np.array(False), "x": x}, [-x])
