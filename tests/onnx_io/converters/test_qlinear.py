import functools

import numpy as np
import pytest
from onnx.helper import make_attribute

from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import codes, floats
from tests.support import check, interpreted, one_node, onnxruntime_outputs, run

MICROSOFT = {"domain": "com.microsoft"}
agrees = functools.partial(neural.agrees, **MICROSOFT)
refused = functools.partial(neural.refused, **MICROSOFT)
each_type = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def grid(scale, zero, dtype=np.uint8):
    """A scale and a zero point, which is given as for uint8."""
    return np.float32(scale), None if zero is None else dtype(zero - 128 * (dtype is np.int8))


def nearly_agrees(op_type, *inputs, **node):
    """For results that can be within rounding of a tie: one code in 200 may be the neighbour of ONNX Runtime's."""
    model, feeds = one_node(op_type, *inputs, symbolic=True, **MICROSOFT, **node)
    (want,) = onnxruntime_outputs(model, feeds)
    for (got,) in (interpreted(model, feeds), run(model, feeds)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        distance = abs(got.astype(int) - want)
        assert distance.max() <= 1
        assert distance.mean() <= 1 / 200


@each_type
@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
@pytest.mark.parametrize("shapes", [((3, 700), (3, 700)), ((40, 1), (2, 1, 30)), ((), (256,)), ((256,), (1,))])
@pytest.mark.parametrize("zeros", [(120, 7, 131), (3, 200)])
def test_sums_and_products(op_type, shapes, zeros, dtype):
    x, y = codes(*shapes[0], dtype=dtype), np.flip(codes(*shapes[1], dtype=dtype)).copy()
    a, b = grid(0.0317, zeros[0], dtype), grid(0.0123, zeros[1], dtype)
    c = grid(0.0571, zeros[2], dtype) if zeros[2:] else [np.float32(0.0571)]
    nearly_agrees(op_type, x, *a, y, *b, *c, constants=[1, 2, 4, 5, 6, 7])


@each_type
@pytest.mark.parametrize("zero", [100, 101])
def test_ties_round_as_in_onnxruntime(zero, dtype):
    x, source, result = codes(1, 4, 64, dtype=dtype), grid(0.25, 9, dtype), grid(0.5, zero, dtype)
    small = codes(1, 4, 64, dtype=dtype) % 8
    agrees("QLinearAdd", x, *source, small, *source, *result)
    agrees("QLinearMul", x, *source, small, *grid(1, 128 * (dtype is np.int8), dtype), *result)
    agrees("QLinearLeakyRelu", x, *source, *result, alpha=0.5)
    agrees("QLinearAveragePool", x, *source, *result, kernel_shape=[2])
    agrees("QLinearAveragePool", x.reshape(1, 128, 2), *source, *result, kernel_shape=[2], symbolic=False)
    agrees("QLinearGlobalAveragePool", x.reshape(1, 128, 2), *source, *result)
    agrees("QLinearConcat", *result, x, *source, axis=0)


@each_type
@pytest.mark.parametrize("zeros", [(140, 30), (None, None)])
@pytest.mark.parametrize("constants", [(), (1, 2, 3, 4)])
def test_activations_of_every_code(dtype, zeros, constants):
    x, source = np.arange(256).astype(dtype), grid(0.0413, zeros[0], dtype)
    agrees("QLinearSigmoid", x, *source, *grid(1 / 256, zeros[1], dtype), constants=constants)
    agrees("QLinearLeakyRelu", x, *source, *grid(0.031, zeros[1], dtype), constants=constants)
    agrees("QLinearLeakyRelu", x, *source, *grid(0.031, zeros[1], dtype), constants=constants, alpha=-0.3)


@each_type
@pytest.mark.parametrize(
    "attributes", [{"opset": 13}, {"opset": 13, "axis": 1}, {"opset": 11}, {"opset": 11, "axis": -2}]
)
@pytest.mark.parametrize("scale", [1 / 256, 0.00391])
def test_softmax(dtype, attributes, scale):
    model_inputs = codes(6, 9, 11, dtype=dtype), *grid(0.05, 128, dtype), *grid(scale, 0, dtype)
    model, feeds = one_node("QLinearSoftmax", *model_inputs, symbolic=True, **MICROSOFT)
    model.graph.node[0].attribute.extend(make_attribute(*pair) for pair in attributes.items())
    check(model, feeds)


@each_type
@pytest.mark.parametrize("constants", [(), (0, 1, 3, 4, 6, 7)])
def test_concat(dtype, constants):
    result = grid(0.0731, 99, dtype)
    parts = codes(3, 70, dtype=dtype), *grid(0.11, 128, dtype), codes(3, 5, dtype=dtype), *result
    agrees("QLinearConcat", *result, *parts, axis=-1, constants=constants)


@each_type
@pytest.mark.parametrize("constants", [(), (2, 3, 5, 6, 7, 8)])
@pytest.mark.parametrize("other", [(0.0731, 99), (0.02, 3)])
def test_where(constants, other, dtype):
    x, y = (codes(5, 40, dtype=dtype), *grid(0.11, 128, dtype)), (codes(40, dtype=dtype), *grid(*other, dtype))
    agrees("QLinearWhere", floats(2, 5, 1) > 0, *x, *y, *grid(0.0731, 99, dtype), constants=constants)


@each_type
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 9, 8, 9), {"kernel_shape": [3, 2], "strides": [2, 1]}),
        ((2, 9, 8, 9), {"kernel_shape": [3, 3], "pads": [1, 0, 2, 1]}),
        ((2, 9, 8, 9), {"kernel_shape": [3, 3], "pads": [1, 0, 2, 1], "count_include_pad": 1}),
        ((2, 8, 8, 8), {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
        ((2, 8, 8, 8), {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}),
        ((2, 20, 20), {"kernel_shape": [4], "auto_pad": "SAME_LOWER"}),
        ((1, 5, 5, 5, 5), {"kernel_shape": [2, 2, 2], "auto_pad": "SAME_UPPER"}),
        ((9, 7, 7, 7), {"kernel_shape": [7, 7]}),
    ],
)
def test_average_pool(shape, attributes, channels_last, dtype):
    inputs = codes(*shape, dtype=dtype), *grid(0.0317, 120, dtype), *grid(0.0213, 101, dtype)
    nearly_agrees("QLinearAveragePool", *inputs, constants=range(1, 5), channels_last=channels_last, **attributes)


@each_type
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("shape", [(2, 19, 7, 7), (3, 4, 50)])
def test_global_average_pool(shape, channels_last, dtype):
    inputs = codes(*shape, dtype=dtype), *grid(0.0317, 120, dtype), *grid(0.0113, 101, dtype)
    agrees("QLinearGlobalAveragePool", *inputs, constants=range(1, 5), channels_last=channels_last)


@each_type
@pytest.mark.parametrize(
    "attributes", [{}, {"pads": [1, 0, 1, 1], "dilations": [2, 1]}, {"strides": [2, 2], "ceil_mode": 1}]
)
def test_max_pool_with_channels_last(attributes, dtype):
    agrees("NhwcMaxPool", codes(2, 8, 7, 5, dtype=dtype), kernel_shape=[3, 2], **attributes)


@each_type
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(
    ("depth", "attributes"),
    [(6, {"pads": [1, 1, 0, 1]}), (3, {"group": 2, "strides": [2, 1]}), (1, {"group": 6, "auto_pad": "SAME_UPPER"})],
)
def test_convolution(depth, attributes, channels_last, dtype):
    # Weights of 7 bits, because ONNX Runtime's sums of two products saturate on some processors.
    w = codes(6, depth, 3, 3, dtype=np.int8) // 2, abs(floats(6, scale=0.002)), np.zeros(6, np.int8)
    inputs = codes(2, 6, 6, 6, dtype=dtype), *grid(0.03, 120, dtype), *w, *grid(0.037, 101, dtype)
    for bias in (None, np.int32(floats(6, scale=999))):
        agrees("QLinearConv", *inputs, bias, constants=range(1, 9), channels_last=channels_last, **attributes)


@each_type
@pytest.mark.parametrize("attributes", [{}, {"transA": 1, "alpha": 0.7}, {"transB": 1}])
@pytest.mark.parametrize(("columns", "bias"), [((), None), ((12,), (12,)), ((1,), (12, 1))])
@pytest.mark.parametrize("floating", [False, True])
def test_gemm(attributes, columns, bias, floating, dtype):
    w = codes(12, 12, dtype=np.int8) // 4, abs(floats(*columns, scale=0.004)), codes(*columns, dtype=np.int8) % 5
    bias, result = bias and np.int32(floats(*bias, scale=999)), () if floating else grid(0.037, 101, dtype)
    inputs = codes(12, 12, dtype=dtype).T.copy(), *grid(0.03, 120, dtype), *w, bias, *result
    agrees("QGemm", *inputs, constants=range(1, 9), **attributes)


def test_bad_nodes():
    x, usual = codes(4), grid(0.1, 3)
    refused("must be uint8 or int8", "QLinearSigmoid", floats(4), *usual, *usual)
    refused("zero point must be uint8", "QLinearSigmoid", x, *usual, *grid(0.1, 3, np.int8))
    refused("one type", "QLinearAdd", x, *usual, x.view(np.int8), *usual, *usual)
    refused("cannot be reshaped", "QLinearMul", x, floats(4), None, x, *usual, *usual)
    refused("a scale and a zero point", "QLinearConcat", *usual, x, usual[0], axis=0)
