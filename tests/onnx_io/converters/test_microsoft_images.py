import functools

import numpy as np
import pytest

import gearline
from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import floats, ints
from tests.support import one_node, run

agrees = functools.partial(neural.agrees, domain="com.microsoft")

IMAGE = floats(2, 3, 5, 6)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize(("padding_mode", "align_corners"), [("zeros", 0), ("border", 1), ("reflection", 0)])
def test_grid_sample(mode, padding_mode, align_corners):
    grid = floats(2, 3, 4, 2, scale=0.8)
    agrees("GridSample", IMAGE, grid, opset=12, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [(3, 4), (1, 1), (9, 2)])
def test_crop_and_resize(mode, size):
    boxes = np.float32([[0, 0, 1, 1], [0.9, 0.1, 0.2, 0.7], [-0.3, 0.5, 0.8, 1.4], [np.nan, 0, 1, 1]])
    inputs = IMAGE, boxes, np.int32([1, 0, 1, 0]), np.int32(size)
    agrees("CropAndResize", *inputs, mode=mode, extrapolation_value=7.0)


@pytest.mark.parametrize("index", [-1, 2])
def test_a_crop_of_no_image_is_an_error(index):
    inputs = IMAGE, np.float32([[0, 0, 1, 1]]), np.int32([index]), np.int32([2, 2])
    with pytest.raises(gearline.InvalidInput, match=f"'node'.*{index}"):
        run(*one_node("CropAndResize", *inputs, domain="com.microsoft"))


@pytest.mark.parametrize(
    "attributes",
    [{}, {"strides": [2, 3], "output_padding": [1, 1], "dilations": [1, 2]}, {"group": 3, "kernel_shape": [3, 2]}],
)
@pytest.mark.parametrize("constants", [[1], [1, 2]])
def test_conv_transpose_with_dynamic_pads(attributes, constants):
    inputs = IMAGE, floats(3, 2, 3, 2), ints(1, 0, 2, 1), floats(2 * attributes.get("group", 1))
    agrees("ConvTransposeWithDynamicPads", *inputs, constants=constants, symbolic=False, **attributes)
