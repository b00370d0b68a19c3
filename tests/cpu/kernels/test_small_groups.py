import numpy as np
import pytest

from tests.cpu.kernels.comparing import RNG, compare, floats
from tests.support import one_node, with_weights

pytestmark = pytest.mark.usefixtures("channels_last")


@pytest.mark.parametrize(
    ("weights", "groups", "attributes"),
    [
        ((19, 1, 9, 9), 19, "pads = [4, 4, 4, 4]"),
        ((22, 1, 3, 3), 11, "pads = [1, 0, 2, 1], strides = [2, 3]"),
        ((21, 1, 2, 3), 7, "dilations = [2, 1], pads = [0, 3, 0, 0]"),
        ((36, 4, 3, 3), 9, "pads = [1, 1, 1, 1]"),
        ((10, 5, 3, 1), 5, "pads = [0, 0, 1, 0]"),
        ((24, 8, 1, 1), 3, "strides = [1, 1]"),
        ((18, 1, 101), 18, "pads = [100, 0]"),
        ((12, 2, 2, 3, 2), 3, "pads = [1, 1, 0, 0, 1, 1]"),
        ((20, 4, 4, 4, 4), 5, "pads = [2, 2, 2, 2, 2, 2], strides = [2, 2, 2]"),
    ],
)
def test_any_image_size(tiles, weights, groups, attributes):
    rank, channels = len(weights) - 2, groups * weights[1]
    text = f"""g (float[n, {channels}, {", ".join("abc"[:rank])}] x) => (y) {{
        c = Conv <group = {groups}, {attributes}> (x, w, s)  y = Relu(c) }}"""
    images = {1: [(1,), (300,)], 2: [(3, 3), (19, 70)], 3: [(1, 1, 1), (6, 9, 35)]}[rank]
    feeds = [{"x": floats(n, channels, *image)} for n, image in zip((1, 2, 0), [*images, images[1]], strict=True)]
    compare(with_weights(text, w=floats(*weights), s=floats(weights[0])), *feeds, kinds={"small_groups"})


def test_a_nan_stays_in_its_group_and_its_windows(tiles):
    x = floats(1, 12, 7, 11)
    x[0, 5, 3, 10] = np.nan
    compare(*one_node("Conv", x, floats(12, 2, 3, 3), constants=[1], group=6), kinds={"small_groups"})


@pytest.mark.parametrize(("size", "kind"), [(16, "depthwise"), (17, "conv")])
def test_integer_sums_are_exact_at_the_extremes(size, kind):
    x, w = (RNG.choice(np.uint8([254, 255]), shape) for shape in ((1, 4, 20, 20), (4, 1, size, size)))
    compare(*one_node("ConvInteger", x, w, constants=[1], group=4), kinds={kind}, bound=0)


def test_a_depthwise_transposed_convolution(tiles):
    model, feeds = one_node("ConvTranspose", floats(1, 9, 5, 6), floats(9, 1, 4, 4), group=9, strides=[2, 2])
    compare(model, feeds, kinds={"small_groups"})
