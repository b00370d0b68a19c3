import numpy as np
import pytest

import gearline
from tests.onnx_io.converters.neural import agrees, floats, ints, refused
from tests.support import one_node, run

IMAGE = floats(2, 3, 6, 7)


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    [("bilinear", "reflection", 0), ("bicubic", "zeros", 1), ("nearest", "border", 0), ("bicubic", "reflection", 1)],
)
def test_grid_sample(mode, padding, corners):
    grid = floats(2, 4, 5, 2, scale=1.5)
    agrees("GridSample", IMAGE, grid, mode=mode, padding_mode=padding, align_corners=corners, opset=16, tolerance=1e-4)


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("shape", [(2, 3, 6, 7), (1, 1, 1, 19), (2, 2, 3, 4, 5), (1, 8, 6, 7)])
def test_linear_sampling_of_few_channels_needs_no_tables(shape, padding):
    x, grid = floats(*shape), floats(shape[0], *[21] * (len(shape) - 2), len(shape) - 2, scale=0.8)
    agrees("GridSample", x, grid, padding_mode=padding, tolerance=1e-4)
    tasks = gearline.compile(one_node("GridSample", x, grid, padding_mode=padding)[0]).program.tasks
    assert (len(tasks) < len(shape)) == (shape[1] < 8)


def test_points_far_outside_give_zeros_even_next_to_infinities():
    x, grid = np.full((1, 1, 2), np.inf, np.float32), np.float32([[[np.inf], [-1e30], [9]]])
    agrees("GridSample", x, grid, expected=[np.zeros((1, 1, 3), np.float32)])


def test_affine_grid():
    agrees("AffineGrid", floats(2, 2, 3), ints(2, 1, 3, 4), symbolic=False, align_corners=1)


def test_deform_conv():
    inputs = floats(2, 4, 5, 6), floats(6, 2, 2, 3), floats(2, 24, 3, 4), floats(6), floats(2, 12, 3, 4)
    agrees(
        "DeformConv", *inputs, constants=[1, 3], group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 0, 0], opset=22
    )


REGIONS = np.float32([[0, 0, 12, 10], [3.2, 1.1, 4, 9], [-6, -4, 20, 3]])


@pytest.mark.parametrize("attributes", [{"opset": 10, "mode": "max"}, {}, {"sampling_ratio": 2}])
def test_roi_align(attributes):
    agrees("RoiAlign", IMAGE, REGIONS, ints(1, 0, 1), output_height=2, output_width=3, spatial_scale=0.5, **attributes)


def test_no_regions():
    agrees("RoiAlign", IMAGE, REGIONS[:0], ints(), expected=[np.zeros((0, 3, 1, 1), np.float32)])


def test_a_region_of_a_missing_image_is_an_error():
    with pytest.raises(gearline.InvalidInput, match="index 2 is out of range"):
        run(*one_node("RoiAlign", IMAGE, REGIONS, ints(1, 2, 1), symbolic=True))


def test_max_roi_pool():
    agrees("MaxRoiPool", IMAGE, np.insert(REGIONS, 0, [1, 0, 1], 1), pooled_shape=[2, 3], spatial_scale=0.5)


def test_a_grid_of_the_wrong_shape():
    refused("a length of the grid", "GridSample", IMAGE, floats(2, 4, 5, 3))
