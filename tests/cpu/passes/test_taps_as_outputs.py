import numpy as np
import pytest

import gearline
from tests.cpu.kernels.comparing import compare, floats
from tests.support import with_weights


def layer(w, groups, attributes):
    """Channels last at both ends, as inside a network."""
    rank = w.ndim - 2
    first, last = [0, rank + 1, *range(1, rank + 1)], [0, *range(2, rank + 2), 1]
    text = f"""g (float[n, {", ".join("abc"[:rank])}, {groups * w.shape[1]}] x) => (y) {{
        t = Transpose <perm = {first}> (x)  u = Conv <group = {groups}, {attributes}> (t, w, s)
        r = Relu(u)  y = Transpose <perm = {last}> (r) }}"""
    return with_weights(text, w=w, s=floats(len(w)))


def is_widened(model):
    options = {"target": "x86-64-v4", "disable": ["winograd"]}
    return {task.kind for task in gearline.compile(model, **options).info.tasks} == {"conv", "loop"}


@pytest.mark.parametrize(
    ("weights", "groups", "attributes", "images"),
    [
        ((16, 16, 3, 3), 1, "pads = [1, 1, 1, 1], strides = [2, 1]", [(1, 1), (9, 21)]),
        ((12, 11, 4, 5), 3, "pads = [3, 0, 0, 9], dilations = [1, 2]", [(1, 1), (5, 14)]),
        ((13, 40, 7), 1, "pads = [9, 0]", [(0,), (1,), (77,)]),
        ((8, 24, 2, 2, 2), 2, "dilations = [1, 1, 3]", [(2, 2, 4), (3, 4, 13)]),
    ],
)
def test_any_image_size(weights, groups, attributes, images):
    model = layer(floats(*weights), groups, attributes)
    feeds = [{"x": floats(n, *image, groups * weights[1])} for image in images for n in (0, 2)]
    feeds[-1]["x"].flat[100] = np.nan
    compare(model, *feeds, kinds=set())
    assert is_widened(model)


def test_an_infinite_weight_still_meets_the_padding():
    w = floats(16, 16, 3, 3)
    w[0, 0, 1, 0] = np.inf
    assert not is_widened(layer(w, 1, "pads = [1, 1, 1, 1]"))
