import numpy as np
import pytest

from gearline.passes.fold_constants import fold_constants
from gearline.passes.rewrite import Settings
from gearline.target import find_target
from tests.onnx_io.converters.neural import agrees, codes, floats, refused
from tests.support import imported, one_node

SCALES = np.float32([0.01, 0.02, 0.04])


def test_ties_round_to_even_before_the_zero_point_is_added():
    x = np.float32([0.5, 1.5, -2.5, np.inf, -1e9])
    agrees("QuantizeLinear", x, np.float32(1), np.int8(1), opset=10, expected=[np.int8([1, 3, -1, 127, -128])])


def test_per_axis():
    agrees("QuantizeLinear", floats(3, 4), SCALES, codes(3), axis=0, opset=13)
    agrees("DequantizeLinear", codes(2, 3, 2), SCALES, codes(3), opset=13)


def test_a_last_block_may_be_short():
    agrees("DequantizeLinear", codes(2, 7), abs(floats(2, 3)), codes(2, 3), block_size=3)


@pytest.mark.parametrize("x", [floats(3, 50), -abs(floats(5, 1)), np.zeros((2, 2), np.float32)])
def test_dynamic_quantisation(x):
    agrees("DynamicQuantizeLinear", x, outputs=3)


def test_integer_products_do_not_saturate():
    x, y = np.full((2, 300), 255, np.uint8), np.full((300, 3), -128, np.int8)
    x_zero, y_zero = np.uint8([0, 7]), np.int8([127, 0, -3])
    expected = (x.astype(np.int32) - x_zero[:, None]) @ (y.astype(np.int32) - y_zero)
    agrees("MatMulInteger", x, y, x_zero, y_zero, constants=[1, 3], expected=[expected])


def test_padding_stands_for_the_zero_point():
    agrees("ConvInteger", codes(1, 2, 4, 5), codes(3, 2, 3, 3), np.uint8(90), np.uint8(7), constants=[1], pads=[1] * 4)


def test_requantised_products():
    x_scale, result = (np.float32(0.03), np.uint8(120)), (np.float32(0.37), np.uint8(101))
    agrees("QLinearMatMul", codes(2, 4, 5), *x_scale, codes(5, 3), SCALES, codes(3), *result, constants=range(1, 8))
    inputs = codes(1, 2, 6), *x_scale, codes(3, 2, 3), SCALES, np.uint8([128] * 3), *result, np.int32([900, -70, 0])
    agrees("QLinearConv", *inputs, constants=range(1, 9), pads=[1, 1])


def test_products_that_give_floats():
    w, node = codes(5, 3, dtype=np.int8) // 2, {"domain": "com.microsoft", "constants": [1]}
    agrees("DynamicQuantizeMatMul", floats(2, 4, 5), w, SCALES, np.int8([0, 1, 2]), floats(3), **node)
    agrees("MatMulIntegerToFloat", codes(4, 5), w, np.float32(0.1), SCALES, np.uint8(9), **node)


def test_bad_quantisation():
    refused("broadcast", "QuantizeLinear", floats(2, 4), SCALES)
    refused("a length of a scale", "DequantizeLinear", codes(2, 7), floats(2, 2), block_size=3)
    refused("output_dtype is int8", "QuantizeLinear", floats(2), np.float32(1), np.uint8(0), output_dtype=3)


def test_large_blocked_weights_are_dequantised_at_compile_time():
    x, scales = codes(1100, 1024), floats(1100, 32)
    graph = imported(one_node("DequantizeLinear", x, scales, block_size=32, constants=[0, 1])[0])
    fold_constants(graph, Settings(find_target("host")))
    assert not graph.nodes
    np.testing.assert_array_equal(graph.outputs[0].data, x * scales.repeat(32, 1))


@pytest.mark.parametrize(
    "scales", [(SCALES, np.float32(0.1)), (np.float32(0.1), SCALES[:, None]), (SCALES[:, None], SCALES)]
)
def test_the_scales_of_an_integer_product_broadcast_in_either_order(scales):
    agrees("MatMulIntegerToFloat", codes(3, 5), codes(5, 3), *scales, domain="com.microsoft", symbolic=False)


@pytest.mark.parametrize("w", [codes(5, 3), codes(2, 5, 3, dtype=np.int8) // 2])
@pytest.mark.parametrize("optional", [False, True])
def test_dynamic_products_with_one_scale(w, optional):
    rest = (w.dtype.type(7), floats(3)) * optional
    agrees("DynamicQuantizeMatMul", floats(2, 4, 5), w, np.float32(0.01), *rest, domain="com.microsoft", constants=[1])


@pytest.mark.parametrize("constants", [(), (1,)])
def test_products_of_int16_wrap_around(constants):
    x, y = codes(2, 3, 18).view(np.int16), codes(9, 10).view(np.int16)
    agrees("MatMulInteger16", x, y, domain="com.microsoft", constants=constants)
