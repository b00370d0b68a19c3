import numpy as np
import pytest

import gearline
from tests.cpu.kernels.comparing import assert_same_bits, compare, floats
from tests.support import with_weights

HALVES = "kernel_shape = [2, 2], strides = [2, 2]"
OVERLAPS = "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"


def stem(pool, shape="n, 3, 101, 98", channels=72, inputs=3, more=""):
    return with_weights(
        f"""g (float[{shape}] x) => (float[a, b, c, d] y {more}) {{
            p = Conv <pads = [1, 1, 1, 1]> (x, w, bias)  q = LeakyRelu(p)  r = {pool} (q)  y = Tanh(r) }}""",
        w=floats(channels, inputs, 3, 3) / 5,
        bias=floats(channels) - 1,
    )


def kinds(model):
    return {task.kind for task in gearline.compile(model).info.tasks}


@pytest.mark.parametrize(
    "pool",
    [
        f"MaxPool <{OVERLAPS}>",
        f"MaxPool <{HALVES}, ceil_mode = 1>",
        "MaxPool <kernel_shape = [2, 3], strides = [3, 1], dilations = [1, 2], pads = [0, 2, 1, 0]>",
        f"AveragePool <{HALVES}>",
        f"AveragePool <{OVERLAPS}>",
    ],
)
def test_a_stem_is_one_task(tiles, pool):
    compare(stem(pool), *({"x": floats(n, 3, 101, 98)} for n in (1, 0, 3)), kinds={"pooled_conv"}, bound=4e-6)


def test_images_of_any_size(tiles):
    sizes = [(1, 1, 1), (2, 6, 7), (1, 90, 33)]
    model = stem(f"MaxPool <{OVERLAPS}>", "n, 3, h, v", 64)
    compare(model, *({"x": floats(n, 3, h, v)} for n, h, v in sizes), kinds={"pooled_conv"}, bound=4e-6)


def test_a_nan_reaches_the_windows_that_read_it_with_any_number_of_threads(monkeypatch):
    monkeypatch.setattr("gearline.runtime.executor.usable_cpus", lambda: 8)
    model, x = stem(f"MaxPool <{OVERLAPS}>", channels=32), floats(1, 3, 101, 98)
    x[0, 1, 50, 50] = np.nan
    first, *others = (gearline.compile(model, threads=threads).run({"x": x})["y"] for threads in (1, 3, 8))
    assert np.argwhere(np.isnan(first[0, 7])).tolist() == [[i, j] for i in (24, 25, 26) for j in (24, 25, 26)]
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize(
    "model",
    [
        stem(f"MaxPool <{HALVES}>", more=", float[e, f, g, h] q"),
        stem(f"MaxPool <{HALVES}>", "1, 3, 8, 8"),
        stem(f"MaxPool <{HALVES}>", "1, 64, 100, 100", inputs=64),
        stem("MaxPool <kernel_shape = [3, 3]>"),
    ],
    ids=["the image is needed", "small", "deep", "no stride"],
)
def test_other_pools_run_alone(model):
    assert "pooled_conv" not in kinds(model)
