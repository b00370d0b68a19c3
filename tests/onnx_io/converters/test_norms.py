import numpy as np
import pytest

import gearline
from gearline.cpu.pipeline import PIPELINE
from gearline.ops.block_transpose import BlockTranspose
from gearline.ops.movement import Transpose
from gearline.passes.pipeline import optimise
from gearline.passes.rewrite import Settings
from gearline.target import find_target
from tests.support import check, imported, one_node, parse, run


def noise(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32) + 0.5


def standardised(x, axes):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_layer_norm_of_halves_has_float32_statistics():
    x = (noise(3, 4, 5) * 1000).astype(np.float16)
    wide = x.astype(np.float32)
    want = [
        standardised(x, (1, 2)).astype(np.float16),
        wide.mean((1, 2), keepdims=True),
        1 / wide.std((1, 2), keepdims=True),
    ]
    check(*one_node("LayerNormalization", x, np.ones(5, np.float16), axis=1, outputs=3), want, rtol=1e-3)


@pytest.mark.parametrize(("opset", "count"), [(18, 2), (21, 6)])
def test_group_norm_scales_groups_and_later_channels(opset, count):
    x, scale, bias = noise(2, 6, 5), noise(count, seed=1), noise(count, seed=2)
    y = standardised(x.reshape(2, 2, -1), 2).reshape(2, count, -1) * scale[:, None] + bias[:, None]
    model = one_node("GroupNormalization", x, scale, bias, num_groups=2, opset=opset, symbolic=True, constants=[1, 2])
    check(*model, [y.reshape(x.shape).astype(np.float32)])


def test_inference_batch_norm_is_a_product_and_a_sum():
    inputs = noise(2, 3, 4), *(noise(3, seed=i) for i in range(4))
    model, feeds = one_node("BatchNormalization", *inputs, constants=[1, 2, 3, 4])
    assert [node.op.kind for node in imported(model).nodes] == ["mul", "add"]
    check(model, feeds)


def test_batch_norm_per_activation():
    x, (scale, bias, mean, variance) = noise(2, 3, 4), (noise(3, 4, seed=i) for i in range(4))
    want = (x - mean) / np.sqrt(variance + np.float32(1e-5)) * scale + bias
    check(*one_node("BatchNormalization", x, scale, bias, mean, variance, spatial=0, opset=7), [want])


def test_parameters_must_match_the_channels():
    with pytest.raises(gearline.InvalidInput, match="number of channels"):
        run(*one_node("InstanceNormalization", noise(2, 3, 4), noise(2), noise(2), symbolic=True))


@pytest.mark.parametrize("beta", [0.5, 0.6, 0.75])
def test_lrn_with_an_even_window(beta):
    x = noise(2, 5, 3)
    sums = np.stack([(x[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(5)], 1)
    check(*one_node("LRN", x, size=4, alpha=2.0, beta=beta, symbolic=True), [x / (1 + sums / 2) ** beta])


def test_group_normalisation_as_exporters_write_it_stays_channels_last():
    model = parse("""g (float[n, 32, h, v] x, float[32, 32, 1, 1] w, float[4] scale, float[4] bias)
        => (float[a, b, c, d] y) <int64[3] rows = {0, 4, -1}> {
        c = Conv(x, w)  r = Reshape(c, rows)  i = InstanceNormalization(r, scale, bias)
        s = Shape(c)  back = Reshape(i, s)  y = Conv(back, w) }""")
    rng, shapes = np.random.default_rng(0), {"x": (2, 32, 5, 7), "w": (32, 32, 1, 1), "scale": (4,), "bias": (4,)}
    check(model, {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}, atol=1e-4)
    optimise(graph := imported(model), Settings(find_target("host")), PIPELINE)
    images = [node.output for node in graph.nodes if isinstance(node.op, Transpose | BlockTranspose)]
    assert len([image for image in images if image.size == graph.inputs[0].size]) == 2  # at the input and the output
