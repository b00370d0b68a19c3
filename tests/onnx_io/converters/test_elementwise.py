import numpy as np
import pytest

import gearline
from gearline.ops.elementwise import Map
from tests.support import check, imported, one_node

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


def test_a_slope_does_not_enlarge_the_input():
    with pytest.raises(gearline.InvalidModel, match="broadcast"):
        imported(one_node("PRelu", np.float32([1]), np.float32([[1], [2]]))[0])
