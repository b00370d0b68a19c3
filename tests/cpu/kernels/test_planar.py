import numpy as np
import pytest

import gearline
from tests.cpu.kernels.comparing import assert_same_bits, compare, floats
from tests.support import one_node, run, with_weights


@pytest.mark.parametrize(
    ("weights", "groups", "attributes"),
    [
        ((3, 21, 3, 3), 1, "pads = [1, 1, 1, 1]"),
        ((10, 1, 3, 4), 5, "pads = [1, 0, 2, 3], strides = [2, 3]"),
        ((12, 4, 2, 3), 3, "dilations = [2, 3], pads = [0, 5, 0, 0], strides = [1, 2]"),
        ((24, 3, 3, 3), 1, "dilations = [2, 2], pads = [2, 2, 2, 2]"),
        ((1, 17, 7), 1, "pads = [6, 9]"),
        ((2, 3, 2, 3, 2), 1, "pads = [1, 1, 0, 0, 1, 1], strides = [2, 1, 1]"),
    ],
)
def test_any_image_size(tiles, weights, groups, attributes):
    rank, channels = len(weights) - 2, groups * weights[1]
    text = f"""g (float[n, {channels}, {", ".join("abc"[:rank])}] x) => (y) {{
        c = Conv <group = {groups}, {attributes}> (x, w, s)  y = Relu(c) }}"""
    images = {1: [(1,), (4100,)], 2: [(3, 2), (37, 301)], 3: [(1, 1, 1), (4, 19, 35)]}[rank]
    feeds = [{"x": floats(n, channels, *image)} for n, image in zip((1, 2, 0), [*images, images[1]], strict=True)]
    model = with_weights(text, w=floats(*weights), s=floats(weights[0]))
    compare(model, *feeds, kinds={"planar"})
    assert len(gearline.compile(model).program.tasks) == 1


def test_a_nan_stays_in_its_windows(tiles):
    x = floats(1, 6, 9, 21)
    x[0, 5, 3, 20], x[0, 1, 8, 0] = np.nan, np.inf
    compare(*one_node("Conv", x, floats(6, 2, 3, 3), constants=[1], group=3, pads=[1, 1, 1, 1]), kinds={"planar"})


def test_the_last_layer_of_a_network_with_few_outputs():
    text = "g (float[1, 8, 20, 24] x) => (y) { a = Conv(x, u)  r = Relu(a)  y = Conv(r, w) }"
    compare(
        with_weights(text, u=floats(32, 8, 1, 1), w=floats(3, 32, 3, 3)), {"x": floats(1, 8, 20, 24)}, kinds={"planar"}
    )


@pytest.mark.parametrize(("groups", "stride", "symbolic"), [(1, 1, False), (2, 2, False), (6, 2, False), (1, 3, True)])
def test_a_pointwise_convolution_between_planes_changes_no_layout(tiles, groups, stride, symbolic):
    x, w = floats(2, 18, 29, 50), floats(42, 18 // groups, 1, 1)
    attributes = {"group": groups, "strides": [stride] * 2}
    model, feeds = one_node("Conv", x, w, floats(42), constants=[1, 2], symbolic=symbolic, **attributes)
    compare(model, feeds, kinds={"reduce" if groups == 6 else "matmul"})
    assert "mirror" not in {task.kind for task in gearline.compile(model).program.tasks}


@pytest.mark.parametrize("symbolic", [False, True])
def test_many_planes_with_few_outputs_are_not_transposed(tiles, symbolic):
    x, w, attributes = floats(2, 64, 11, 13), floats(5, 64, 2, 3), {"pads": [2, 0, 1, 3], "dilations": [1, 2]}
    x[1, 5, 3, 12] = np.nan
    model, feeds = one_node("Conv", x, w, floats(5), constants=[1, 2], symbolic=symbolic, **attributes)
    compare(model, feeds, kinds={"matmul"})
    assert "mirror" not in {task.kind for task in gearline.compile(model).program.tasks}


@pytest.mark.parametrize(
    ("op_type", "image", "attributes"),
    [
        ("AveragePool", (9, 30), {"kernel_shape": [3, 3], "pads": [1, 0, 2, 1]}),
        ("MaxPool", (40, 300), {"kernel_shape": [3, 2], "strides": [2, 2], "dilations": [1, 2], "ceil_mode": 1}),
        ("MaxPool", (15, 17), {"kernel_shape": [5, 5], "pads": [2, 2, 2, 2]}),
        ("AveragePool", (2500,), {"kernel_shape": [4], "pads": [3, 1], "count_include_pad": 1}),
    ],
)
def test_a_pool_of_planes_changes_no_layout(tiles, op_type, image, attributes):
    x = floats(2, 19, *image) - 5  # so that a padding of zeros would win
    x[1, 3, 5] = np.nan
    model, feeds = one_node(op_type, x, symbolic=False, **attributes)
    compare(model, feeds, kinds={"planar"})
    assert {task.kind for task in gearline.compile(model).program.tasks} == {"planar"}


def test_a_volume_with_few_channels_is_pooled_in_planes():
    attributes = {"kernel_shape": [3] * 3, "strides": [1, 2, 2], "pads": [1] * 6}
    compare(*one_node("MaxPool", floats(1, 3, 5, 9, 40), symbolic=False, **attributes), kinds={"planar"})


@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((30, 30), (1, 8, 7, 7), {"dilations": [4, 4], "pads": [12] * 4}),
        ((21, 13, 17), (1, 9, 3, 3, 3), {"pads": [1] * 6}),
        ((21, 13, 37), (2, 3, 3, 2, 3), {"strides": [2, 1, 2], "pads": [1] * 6}),
    ],
)
def test_a_small_image_is_shared_by_the_threads_with_the_same_bits(tiles, image, weights, attributes):
    model, feeds = one_node("Conv", floats(1, weights[1], *image), floats(*weights), constants=[1], **attributes)
    compare(model, feeds, kinds={"planar"})
    assert_same_bits(*(run(model, feeds, threads=threads)[0] for threads in (1, 2)))


@pytest.mark.parametrize("symbolic", [False, True])
def test_small_patches_are_copied_so_that_many_outputs_need_no_transpose(tiles, symbolic):
    attributes = {"pads": [2, 0, 1, 3], "dilations": [1, 2], "strides": [2, 1]}
    x, w = floats(2, 3, 31, 23), floats(40, 3, 2, 3)
    model, feeds = one_node("Conv", x, w, floats(40), constants=[1, 2], symbolic=symbolic, **attributes)
    compare(model, feeds, kinds={"matmul"})
    assert "mirror" not in {task.kind for task in gearline.compile(model).program.tasks}


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    ("image", "attributes"),
    [
        ((29, 30), {"kernel_shape": [4, 4], "strides": [4, 4]}),
        ((9, 10, 23), {"kernel_shape": [3, 2, 3], "strides": [2, 2, 1], "pads": [1, 0, 1] * 2, "dilations": [1, 1, 2]}),
    ],
)
def test_a_pool_that_leaves_few_rows_changes_no_layout(op_type, image, attributes):
    x = floats(2, 32, *image) - 5
    x[1, 3, 5] = np.nan
    model, feeds = one_node(op_type, x, **attributes)
    compare(model, feeds, kinds={"reduce"})
    assert "mirror" not in {task.kind for task in gearline.compile(model).program.tasks}


def test_small_groups_under_a_huge_window():
    attributes = {"group": 4, "dilations": [4] * 3, "pads": [8] * 6}
    x, w = floats(1, 16, 7, 24, 24), floats(4, 4, 5, 5, 5)
    compare(*one_node("Conv", x, w, constants=[1], **attributes), kinds={"planar"})
