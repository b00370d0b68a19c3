"""Products and convolutions, for each instruction set's tiles, against the NumPy meaning."""

from dataclasses import replace

import numpy as np
import pytest

import gearline
from gearline import target
from gearline.passes.choices import Choices
from tests.cpu.kernels.comparing import RNG, compare, floats
from tests.support import one_node, parse, with_weights


@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (7, 24), (33, 70), (600, 192)])
def test_matmul_with_an_epilogue_at_any_row_count(tiles, depth, columns):
    model = with_weights(
        f"""g (float[n, {depth}] x, float[n, {columns}] r) => (float[n, {columns}] y) {{
            p = MatMul(x, w)  q = Add(p, b)  s = Add(q, r)  y = Relu(s) }}""",
        w=floats(depth, columns),
        b=floats(columns),
    )
    compare(
        model, *({"x": floats(n, depth), "r": floats(n, columns)} for n in (0, 1, 2, 5, 7, 13, 250)), kinds={"matmul"}
    )


def test_matmul_of_two_inputs_with_every_length_symbolic(tiles):
    model = parse("g (float[b, 1, m, k] x, float[h, k, n] w) => (float[b, h, m, n] y) { y = MatMul(x, w) }")
    sizes = [(2, 3, 7, 5, 19), (1, 1, 1, 0, 4), (1, 2, 40, 66, 64), (2, 1, 3, 4, 0)]
    compare(model, *({"x": floats(b, 1, m, k), "w": floats(h, k, n)} for b, h, m, k, n in sizes), kinds={"matmul"})


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_weights_that_fit_16_bits_are_stored_so_and_change_no_bit(narrow):
    if narrow == "float16" and target.host_features().isdisjoint({"f16c", "asimd"}):
        pytest.skip("this processor cannot widen float16 quickly")
    w = floats(128, 256).astype(narrow).astype(np.float32)
    model = with_weights("g (float[n, 128] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=w)
    small, large = gearline.compile(model), gearline.compile(model, disable=["narrow_weights"])
    assert small.info.weight_bytes * 2 == large.info.weight_bytes == w.nbytes
    for feeds in ({"x": floats(rows, 128)} for rows in (1, 9, 100)):
        np.testing.assert_array_equal(small.run(feeds)["y"], large.run(feeds)["y"])


def test_one_inexact_weight_keeps_all_in_float32():
    w = floats(128, 256).astype("bfloat16").astype(np.float32)
    w[-1, -1] = 1 + 2**-20
    model = with_weights("g (float[n, 128] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=w)
    assert gearline.compile(model).info.weight_bytes == w.nbytes


@pytest.mark.parametrize(("dtype", "x_zero", "w_zero"), [("u1", 0, 0), ("u1", 255, 127), ("i1", -128, 0), ("i1", 3, 0)])
def test_integer_products_are_exact_at_the_extremes(tiles, dtype, x_zero, w_zero):
    ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    x, w = RNG.choice(ends, (70, 301), p=[0.1, 0.9]), RNG.choice(np.array([-128, 127], np.int8), (301, 40))
    model, feeds = one_node("MatMulInteger", x, w, np.array(x_zero, dtype), np.int8(w_zero), constants=(1, 3))
    want = (x.astype(np.int32) - x_zero) @ (w.astype(np.int32) - w_zero)
    np.testing.assert_array_equal(gearline.compile(model, engines=["native"]).run(feeds)["y0"], want)


@pytest.mark.parametrize(("shape", "group"), [((20, 3, 3, 3), 1), ((8, 18, 2, 3), 2), ((16, 1, 3, 3), 16)])
@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_integer_convolutions_pad_with_the_zero_point(tiles, shape, group, dtype):
    x, w = RNG.integers(0, 256, (2, shape[1] * group, 6, 9)).astype(dtype), RNG.integers(-128, 128, shape, np.int8)
    model, feeds = one_node("ConvInteger", x, w, np.array(77, dtype), constants=(1,), pads=[1, 2, 1, 0], group=group)
    compare(model, feeds, kinds=set(), bound=0)


@pytest.mark.parametrize(
    ("weights", "attributes", "kind"),
    [
        ((20, 3, 7, 7), "strides = [2, 2], pads = [3, 3, 3, 3]", "conv"),
        ((24, 18, 3, 2), "dilations = [2, 3], pads = [1, 0, 2, 3]", "conv"),
        ((32, 16, 1, 1), "strides = [1, 1]", "conv"),
        ((30, 4, 3, 3), "group = 3, pads = [1, 1, 1, 1]", "conv"),
        ((19, 1, 3, 3), "group = 19, pads = [1, 1, 1, 1]", "depthwise"),
        ((32, 1, 5, 3), "group = 32, strides = [2, 3], dilations = [1, 2], pads = [2, 0, 1, 4]", "depthwise"),
    ],
)
def test_convolution_at_any_image_size(tiles, channels_last, weights, attributes, kind):
    channels = weights[1] * (int(attributes.split()[2].rstrip(",")) if "group" in attributes else 1)
    text = f"g (float[n, {channels}, h, v] x) => (float[a, b, c, d] y) {{ y = Conv <{attributes}> (x, w, b) }}"
    model = with_weights(text, w=floats(*weights), b=floats(weights[0]))
    compare(model, *({"x": floats(n, channels, h, v)} for n, h, v in [(1, 5, 4), (2, 9, 70), (0, 8, 8)]), kinds={kind})


@pytest.mark.parametrize(
    ("operator", "x", "w", "constants"),
    [
        ("MatMul", (250, 3001), (3001, 330), [1]),
        ("MatMul", (9, 2500), (2500, 20), []),
        ("Conv", (2, 300, 9, 8), (70, 300, 3, 2), [1]),
        ("Conv", (1, 3000, 3, 4), (64, 3000, 1, 2), [1]),
    ],
)
def test_sums_that_are_too_long_for_the_cache_lose_no_term(tiles, operator, x, w, constants):
    x, w = np.rint(floats(*x)), np.rint(floats(*w) * 1024)  # so that every sum is exact
    model, feeds = one_node(operator, x, w, constants=constants, symbolic=not constants)
    compare(model, feeds, kinds={operator.lower()}, bound=0)


@pytest.mark.parametrize(("image", "outputs", "size"), [("h, v", 72, 4), ("7, 7", 400, 2)])
def test_winograd_at_any_image_size(tiles, monkeypatch, image, outputs, size):
    monkeypatch.setattr(Choices, "pick", lambda _, family, node, variants: size if size in variants else variants[0])
    text = (
        f"g (float[n, 200, {image}] x) => (float[a, b, c, d] y) {{ c = Conv <pads = [1, 1, 1, 1]> (x, w) y = Relu(c) }}"
    )
    model = with_weights(text, w=floats(outputs, 200, 3, 3))
    sizes = [(1, 1, 1), (2, 5, 11), (1, 27, 26)] if "h" in image else [(1, 7, 7), (3, 7, 7)]
    compare(model, *({"x": floats(n, 200, h, v)} for n, h, v in sizes), kinds={"winograd"}, bound=1e-5)


def test_a_short_sum_that_a_small_cache_slices_keeps_all_its_slices(monkeypatch):
    host = replace(target.find_target("host"), l2_bytes=8 << 10)
    monkeypatch.setattr(target, "_host_target", lambda: host)
    model, feeds = one_node("Conv", floats(1, 32, 26, 26), floats(64, 32, 2, 2), constants=[1])
    compare(model, feeds, kinds={"conv"})


def test_bits_do_not_depend_on_the_number_of_threads(monkeypatch):
    monkeypatch.setattr("gearline.runtime.executor.usable_cpus", lambda: 8)
    model = with_weights(
        """g (float[1, 64, 30, 30] x) => (float[1, 64, 30, 30] y, float[1, 1, 1, 1] total) {
            c = Conv <pads = [1, 1, 1, 1]> (x, w)  t = Transpose <perm = [0, 1, 3, 2]> (c)
            s = MatMul(c, t)  p = Softmax(s)  y = MatMul(p, x)  total = ReduceSum(y) }""",
        w=floats(64, 64, 3, 3) / 50,
    )
    feeds = {"x": floats(1, 64, 30, 30)}
    first, *others = (gearline.compile(model, threads=threads) for threads in (1, 2, 3, 8))
    assert others[-1].info.threads == 8
    for other in others * 5:
        np.testing.assert_equal(other.run(feeds), first.run(feeds))


@pytest.mark.parametrize(("channels", "kernel"), [(16, (3, 2)), (700, (3, 2)), (16, (1, 1))])
def test_tiles_skip_the_taps_that_read_only_padding(tiles, channels_last, channels, kernel):
    x, w = (floats(*shape).round() for shape in ((2, channels, 9, 33), (20, channels, *kernel)))  # so sums are exact
    model, feeds = one_node("Conv", x, w, constants=[1], dilations=[7, 12], pads=[7, 12, 20, 12])
    compare(model, feeds, kinds={"conv"})
