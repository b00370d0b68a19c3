import numpy as np
import pytest

from tests.cpu.kernels.comparing import compare, floats
from tests.support import check, one_node

pytestmark = pytest.mark.usefixtures("channels_last")


@pytest.mark.parametrize(
    ("image", "kernel", "attributes"),
    [
        ((2, 150), (5, 5), {"pads": [2, 2, 2, 2]}),
        ((14, 14), (3, 9), {"pads": [4, 4, 0, 9], "strides": [1, 2]}),
        ((300,), (31,), {"pads": [30, 0], "dilations": [2]}),
        ((3, 4, 7), (3, 2, 3), {"pads": [1, 3, 1, 1, 0, 1]}),
    ],
)
def test_windows_that_are_mostly_padding(tiles, image, kernel, attributes):
    model, feeds = one_node(
        "Conv", floats(2, 19, *image), floats(19, 1, *kernel), constants=[1], group=19, **attributes
    )
    compare(model, feeds, kinds={"depthwise"})


def test_padding_is_multiplied_by_a_weight_that_is_not_finite():
    w = floats(8, 1, 3, 3)
    w[2, 0, 0, 1] = np.inf
    compare(*one_node("Conv", floats(1, 8, 4, 5), w, constants=[1], group=8, pads=[1, 1, 1, 1]), kinds={"depthwise"})


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("weights", "attributes"),
    [
        ((16, 1, 4, 4), {"group": 16, "strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((16, 4, 3, 2), {"group": 4, "strides": [2, 3], "pads": [3, 0, 0, 1], "output_padding": [1, 2]}),
        ((16, 17, 1, 5), {"strides": [2, 2], "pads": [0, 4, 0, 0]}),
    ],
)
def test_a_transposed_convolution_by_separate_phases(weights, attributes, symbolic):
    x, bias = floats(2, 16, 5, 6), floats(weights[1] * attributes.get("group", 1))
    check(
        *one_node("ConvTranspose", x, floats(*weights), bias, constants=[1, 2], symbolic=symbolic, **attributes),
        atol=1e-5,
    )
