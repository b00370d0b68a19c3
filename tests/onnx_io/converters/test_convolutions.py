import numpy as np
import pytest

import gearline
from gearline.ops.products import Conv
from tests.onnx_io.converters.neural import agrees, floats, ints, refused
from tests.support import imported, one_node, run


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 4, 9), (6, 2, 3), {"group": 2, "dilations": [2], "pads": [3, 0]}),
        ((1, 3, 7, 8), (5, 3, 3, 2), {"auto_pad": "SAME_LOWER", "strides": [2, 3], "opset": 7}),
        ((1, 2, 4, 5, 3), (2, 1, 2, 2, 2), {"auto_pad": "SAME_UPPER", "group": 2}),
        ((0, 3, 4, 4), (2, 3, 3, 3), {"auto_pad": "VALID"}),
    ],
)
def test_conv(x, w, attributes):
    agrees("Conv", floats(*x), floats(*w), floats(w[0]), constants=[1, 2], **attributes)


def test_an_image_smaller_than_the_kernel_fails_at_run_time():
    model, feeds = one_node("Conv", floats(1, 1, 2), floats(1, 1, 5), constants=[1], symbolic=True)
    with pytest.raises(gearline.InvalidInput, match="covers 5 does not fit in a padded length of 2"):
        run(model, feeds)


@pytest.mark.parametrize(
    ("message", "attributes"),
    [
        ("strides must be 1 numbers", {"strides": [0]}),
        ("pads must be 2 numbers", {"pads": [1]}),
        ("auto_pad must be one of", {"auto_pad": "SAME"}),
        ("multiple of 3", {"group": 3}),
        ("channels of the input", {"group": 2}),
        ("a length of the weights", {"kernel_shape": [2]}),
    ],
)
def test_bad_conv(message, attributes):
    refused(message, "Conv", floats(1, 2, 8), floats(4, 2, 3), **attributes)


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 3, 5), (3, 4, 16), {"strides": [8], "pads": [4, 4]}),
        ((1, 4, 5), (4, 1, 3), {"strides": [2], "pads": [1, 1], "output_padding": [1], "group": 4}),
        ((1, 2, 6), (2, 3, 2), {"strides": [3], "pads": [7, 2]}),
        ((1, 4, 3, 4), (4, 3, 3, 2), {"strides": [2, 1], "dilations": [2, 3], "group": 2, "pads": [0, 1, 2, 0]}),
        ((2, 4, 3, 5), (4, 3, 1, 1), {"strides": [2, 3], "group": 2, "pads": [1, 0, 0, 2], "output_padding": [1, 2]}),
        ((1, 2, 3, 4), (2, 2, 3, 4), {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
        ((1, 2, 3, 4), (2, 2, 3, 4), {"strides": [2, 3], "output_shape": [6, 10]}),
    ],
)
def test_conv_transpose(x, w, attributes):
    bias = floats(w[1] * attributes.get("group", 1))
    agrees("ConvTranspose", floats(*x), floats(*w), bias, constants=[1, 2], **attributes)


def test_conv_transpose_multiplies_no_inserted_zeros():
    model, _ = one_node("ConvTranspose", floats(1, 3, 5), floats(3, 4, 16), strides=[8], pads=[4, 4], symbolic=False)
    (conv,) = (node for node in imported(model).nodes if isinstance(node.op, Conv))
    assert (conv.inputs[1].shape, conv.output.shape) == ((2, 3, 32), (1, 6, 32))


def test_causal_conv_gives_the_same_in_chunks():
    x, w = floats(2, 3, 6), floats(3, 1, 3)
    padded = np.pad(x, [(0, 0), (0, 0), (4, 0)])
    whole = sum(padded[..., 2 * j : 2 * j + 6] * w[:, 0, j, None] for j in range(3))
    node = {"opset": 29, "outputs": 2, "dilation": 2}
    _, state = agrees("CausalConvWithState", x[..., :1], w, expected=[whole[..., :1], padded[..., 1:5]], **node)
    agrees("CausalConvWithState", x[..., 1:], w, None, state, expected=[whole[..., 1:], x[..., 2:]], **node)


def test_col2im_with_shapes_from_data():
    attributes = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    agrees("Col2Im", floats(2, 12, 12), ints(5, 5), ints(3, 2), symbolic=False, **attributes)
