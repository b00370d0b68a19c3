import numpy as np
import pytest

from gearline.ops.movement import Windows
from tests.onnx_io.converters.neural import agrees, floats, ints, refused
from tests.support import imported, one_node


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1},
        {"dilations": [2, 1], "storage_order": 1},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER", "opset": 8},
    ],
)
def test_max_pool_with_indices(attributes):
    ties = np.round(floats(2, 3, 7, 6)) - 5  # negative, so that padding with zeros would show
    agrees("MaxPool", ties, outputs=2, kernel_shape=[3, 2], **attributes)


def test_max_pool_points_at_a_nan():
    x = np.array([[[1, np.nan, 3, 2]]], np.float32)
    expected = [x[..., 1:3], ints([[1, 2]])]
    agrees("MaxPool", x, outputs=2, kernel_shape=[2], strides=[2], expected=expected)


@pytest.mark.parametrize(("count_include_pad", "means"), [(0, [1.5, 3, 4]), (1, [1, 3, 2])])
def test_average_pool_never_counts_the_overhang(count_include_pad, means):
    attributes = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    x, expected = np.array([[[1, 2, 3, 4]]], np.float32), [np.array([[means]], np.float32)]
    agrees("AveragePool", x, count_include_pad=count_include_pad, expected=expected, **attributes)


def test_a_window_that_starts_in_the_padding_is_dropped():
    (y,) = agrees("AveragePool", floats(1, 2, 2), kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1)
    assert y.shape == (1, 2, 1)


def test_half_floats_are_summed_in_float32():
    x = np.full((1, 2, 4, 4), 60000, np.float16)
    agrees("GlobalAveragePool", x, expected=[x[..., :1, :1]])


def test_lp_pools():
    agrees("LpPool", floats(1, 2, 6, 5), kernel_shape=[2, 2], p=3, pads=[1, 0, 0, 1])
    agrees("GlobalLpPool", floats(2, 3, 4), p=1)


def test_max_unpool():
    expected = [np.array([[[0, 5, 0, 0, 7]]], np.float32)]
    inputs = np.array([[[5, 7]]], np.float32), ints([[1, 4]]), ints(1, 1, 5)
    agrees("MaxUnpool", *inputs, kernel_shape=[2], strides=[2], expected=expected)


def test_bad_pools():
    refused("as many axes", "MaxPool", floats(1, 1, 4, 4), kernel_shape=[2])
    refused("must be positive", "AveragePool", floats(1, 1, 4), kernel_shape=[0])
    refused("does not fit", "MaxPool", floats(1, 1, 2), kernel_shape=[5])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("MaxPool", {"outputs": 2}),
        ("LpPool", {}),
        ("AveragePool", {"pads": [0, 1, 0, 0]}),
        ("AveragePool", {"count_include_pad": 1, "opset": 11}),
        ("AveragePool", {"count_include_pad": 1, "auto_pad": "VALID"}),
    ],
)
def test_an_image_shorter_than_the_window_gets_one(op_type, attributes, symbolic):
    y, *_ = agrees(op_type, floats(1, 4, 2, 8), kernel_shape=[3, 2], strides=[3, 2], symbolic=symbolic, **attributes)
    assert y.shape == (1, 4, 1, 4)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("MaxPool", {"outputs": 2}), ("LpPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
def test_a_huge_window_reads_only_the_image(op_type, attributes, symbolic):
    node = {"kernel_shape": [1000, 9], "strides": [1000, 9], "pads": [1, 0, 2, 0], "ceil_mode": 1, **attributes}
    agrees(op_type, floats(1, 4, 7, 20), symbolic=symbolic, **node)
    graph = imported(one_node(op_type, floats(1, 4, 7, 20), **node)[0])
    assert {node.op.size for node in graph.nodes if isinstance(node.op, Windows)} == {10, 9}


def test_an_image_that_falls_short_by_a_whole_stride_gets_no_window():
    (y,) = agrees("MaxPool", floats(1, 4, 2, 8), kernel_shape=[5, 2], strides=[3, 2])
    assert y.shape == (1, 4, 0, 4)
