import numpy as np
import pytest

from tests.support import check, one_node


@pytest.mark.parametrize(
    ("op_type", "result"),
    [
        ("ReduceSum", 0),
        ("ReduceProd", 1),
        ("ReduceMax", -np.inf),
        ("ReduceMin", np.inf),
        ("ReduceL2", 0),
        ("ReduceLogSumExp", -np.inf),
    ],
)
def test_reducing_nothing(op_type, result):
    model = one_node(op_type, np.zeros((2, 0), np.float32), axes=[1], keepdims=0, opset=11, symbolic=True)
    check(*model, [np.float32([result] * 2)])


def test_log_sum_exp_does_not_overflow():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 1]])
    want = np.float32([1000 + np.log(2), -np.inf, np.inf])
    check(*one_node("ReduceLogSumExp", x, [1], keepdims=0, constants=[1]), [want])


@pytest.mark.parametrize(
    ("op_type", "x", "result"),
    [
        ("ReduceMean", np.float16([60000, 60000]), 60000),
        ("ReduceMean", np.int32([2**31 - 1] * 2), 2**31 - 1),
        ("ReduceL2", np.float16([3000, 4000]), 5000),
    ],
)
def test_only_the_result_must_fit_the_type(op_type, x, result):
    check(*one_node(op_type, x, keepdims=0), [x.dtype.type(result)], rtol=0)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_cumulative_sum_of_int64_is_exact(axis, exclusive, reverse):
    for shape in [(5, 21), (0, 0)]:
        x = np.random.default_rng(0).integers(0, 1 << 57, shape)
        sums = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
        model = one_node("CumSum", x, axis, exclusive=exclusive, reverse=reverse, constants=[1], symbolic=True)
        check(*model, [sums - x * exclusive])


def test_cumulative_sum_of_halves_does_not_stall():
    check(*one_node("CumSum", np.ones(5000, np.float16), 0, constants=[1]), [np.arange(1, 5001).astype(np.float16)])


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize(("opset", "axis"), [(11, None), (13, None), (13, 1)])
def test_softmax_axes(op_type, opset, axis):
    x = np.random.default_rng(0).standard_normal((2, 3, 19), np.float32) + 500
    check(*one_node(op_type, x, opset=opset, axis=axis, symbolic=True))


@pytest.mark.parametrize("axis", [0, 1])
def test_log_softmax_keeps_small_results(axis):
    small = np.log1p(np.exp(-30))
    want = np.float32([[-small, -30 - small], [-30 - small, -small]])
    check(*one_node("LogSoftmax", np.float32([[30, 0], [0, 30]]), axis=axis), [want], atol=0)
