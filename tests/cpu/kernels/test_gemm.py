"""Products and convolutions, for each instruction set's tiles, against the NumPy meaning."""

from dataclasses import replace

import numpy as np
import pytest

import gearline
from gearline import target
from gearline.passes.choices import Choices
from tests.support import interpreted, one_node, parse, with_weights

RNG = np.random.default_rng(0)


@pytest.fixture(params=["host", "x86-64-v2", "znver4", "neoverse-n1"])
def tiles(request, monkeypatch):
    """Vectors and tiles as on another processor, in instructions that this one has."""
    host, other = target.find_target("host"), target.find_target(request.param)
    shaped = replace(host, lanes=other.lanes, tile_rows=other.tile_rows, tile_vectors=other.tile_vectors)
    monkeypatch.setattr(target, "_host_target", lambda: replace(shaped, l2_bytes=other.l2_bytes, dots=other.dots))


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def compare(model, *all_feeds, kinds, bound=2e-6, **options):
    with gearline.compile(model, engines=["native"], **options) as compiled:
        assert kinds <= {task.kind for task in compiled.program.tasks}
        for feeds in all_feeds:
            for got, want in zip(compiled.run(feeds).values(), interpreted(model, feeds), strict=True):
                assert got.shape == want.shape
                np.testing.assert_allclose(got, want, rtol=0, atol=bound * np.abs(np.nan_to_num(want)).max(initial=0))
        return compiled.info.weight_bytes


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
def test_convolution_at_any_image_size(tiles, weights, attributes, kind):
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


@pytest.mark.parametrize(("channels", "stride"), [(64, 1), (44, 2)])
def test_pointwise_and_depthwise_fuse_and_pad_with_zeros(tiles, channels, stride):
    model = with_weights(
        f"""g (float[n, 10, h, v] x) => (float[a, b, c, d] y) {{
            p = Conv(x, w, b)  q = Relu(p)
            y = Conv <group = {channels}, strides = [{stride}, {stride}], pads = [1, 2, 1, 0]> (q, d) }}""",
        w=floats(channels, 10, 1, 1),
        b=floats(channels),
        d=floats(channels, 1, 3, 3),
    )
    sizes = [(1, 1, 1), (2, 6, 7), (1, 90, 33)]
    compare(model, *({"x": floats(n, 10, h, v)} for n, h, v in sizes), kinds={"expand_depthwise"})


@pytest.mark.parametrize(
    ("inputs", "kernel", "placing"), [(3, 3, "<strides = [2, 2], pads = [1, 1, 1, 1]>"), (24, 1, "")]
)
def test_a_whole_inverted_residual_block_is_one_task(tiles, inputs, kernel, placing):
    model = with_weights(
        f"""g (float[n, {inputs}, h, v] x) => (float[a, b, c, d] y) {{
            p = Conv {placing} (x, w, b)  q = Relu(p)  r = Conv <group = 72, pads = [1, 1, 1, 1]> (q, d, b)
            s = Tanh(r)  t = Conv(s, u)  y = Relu(t) }}""",
        w=floats(72, inputs, kernel, kernel) / 5, b=floats(72), d=floats(72, 1, 3, 3) / 3, u=floats(20, 72, 1, 1),
    )  # fmt: skip
    assert {task.kind for task in gearline.compile(model).info.tasks} == {"loop", "expand_depthwise"}
    sizes = [(1, 1, 1), (2, 6, 7), (1, 90, 33), (0, 4, 4)]
    compare(model, *({"x": floats(n, inputs, h, v)} for n, h, v in sizes), kinds={"expand_depthwise"})


@pytest.mark.parametrize(("depth", "width"), [(32, 64), (13, 5)])
@pytest.mark.parametrize(
    "guard", ["n = IsNaN(p)  z = Constant <value_float = 0.0> ()  u = Where(n, z, p)", "u = Identity(p)"]
)
def test_attention_with_masks_and_any_lengths(tiles, depth, width, guard):
    model = parse(f"""
        g (float[b, 3, q, {depth}] x, float[b, 3, k, {depth}] key, float[b, 1, k, {width}] v, float[b, 1, q, k] mask)
            => (float[b, 3, q, {width}] y) {{
            t = Transpose <perm = [0, 1, 3, 2]> (key)  s = MatMul(x, t)  c = Constant <value_float = 0.2> ()
            a = Mul(s, c)  m = Add(a, mask)  p = Softmax(m)  {guard}  y = MatMul(u, v) }}""")

    def feeds(b, q, k):
        mask = np.where(RNG.random((b, 1, q, k)) < 0.3, -np.inf, 0).astype(np.float32)
        mask[:, :, 1:2] = mask[:, :, 2:3, :300] = mask[:, :, 3:4, 10:] = -np.inf
        mask[:, :, 4:5, -1:] = np.nan
        return {"x": floats(b, 3, q, depth), "key": floats(b, 3, k, depth), "v": floats(b, 1, k, width), "mask": mask}

    sizes = [(1, 1, 1), (1, 2, 37), (2, 7, 16), (1, 300, 67), (1, 5, 0), (1, 0, 5), (1, 31, 600)]
    compare(model, *(feeds(*size) for size in sizes), kinds={"attention"})


def test_the_bits_of_a_fused_depthwise_block_do_not_depend_on_its_bands(monkeypatch):
    host = replace(target.find_target("host"), l2_bytes=256 << 10)
    monkeypatch.setattr(target, "_host_target", lambda: host)
    monkeypatch.setattr("gearline.runtime.executor.usable_cpus", lambda: 8)
    model = with_weights(
        """g (float[1, 16, 50, 5] x) => (float[1, 3, 50, 5] y) {
            a = Conv(x, u)  b = Conv <group = 96, pads = [1, 1, 1, 1]> (a, v)  y = Conv(b, w) }""",
        u=floats(96, 16, 1, 1), v=floats(96, 1, 3, 3), w=floats(3, 96, 1, 1),
    )  # fmt: skip
    feeds = {"x": floats(1, 16, 50, 5)}
    first, *others = (gearline.compile(model, threads=threads) for threads in (1, 3, 8))
    assert "expand_depthwise" in {task.kind for task in first.program.tasks}
    for other in others:
        np.testing.assert_equal(other.run(feeds), first.run(feeds))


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
