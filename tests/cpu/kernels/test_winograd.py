"""A result of Winograd convolution depends on its own window only."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import gearline
from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.winograd import Patches
from gearline.cpu.ops.panels import pack
from gearline.cpu.ops.winograd import ERROR_BOUND, WinogradInput, WinogradProduct, transformed_weights
from gearline.fallback.interpreter import interpret
from gearline.graph.core import Graph, Type, Value, constant
from gearline.ops.build import GraphBuilder
from gearline.ops.products import Conv
from gearline.passes.choices import Choices
from gearline.target import find_target
from tests.support import with_weights

CHANNELS, OUTPUTS = 21, 104
SHAPE = 2, CHANNELS, 14, 19


@pytest.fixture(params=[4, 2])
def size(request, monkeypatch):
    """Makes the cost model choose this size."""
    monkeypatch.setattr(Choices, "pick", lambda _, family, node, among: request.param if 1 in among else among[0])
    return request.param


@pytest.fixture
def any_weights(monkeypatch):
    """Leaves all to the check of each patch."""
    monkeypatch.setattr("gearline.cpu.passes.winograd.suitable", lambda w, tile: True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def convolution(w, pads=(1, 1, 1, 1), bias=None, **options):
    """A function that runs the compiled layer. Its `kinds` are those of the tasks."""
    bias = np.zeros(len(w)) if bias is None else bias
    text = f"g (float[n, {w.shape[1]}, h, v] x) => (float[a, b, c, d] y) {{ y = Conv <pads = {list(pads)}> (x, w, s) }}"
    model = gearline.compile(with_weights(text, w=np.float32(w), s=np.float32(bias)), engines=["native"], **options)

    def run(x):
        return model.run({"x": np.float32(x)})["y"]

    run.kinds = {task.kind for task in model.program.tasks}
    return run


def exact(x, w, pads=(1, 1, 1, 1)):
    x, w = (np.float32(a).astype(np.float64) for a in (x, w))
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]]), (3, 3), (2, 3))
    with np.errstate(invalid="ignore"):
        return np.einsum("nchvij,ocij->nohv", windows, w, optimize=bool(np.isfinite(x).all()))


def assert_local(run, x, w, pads=(1, 1, 1, 1), bound=ERROR_BOUND):
    """Each error is within the bound of its own window's terms, and so is 0 where they all are."""
    assert "winograd" in run.kinds
    got, want, terms = run(x), exact(x, w, pads), exact(np.abs(x), np.abs(w), pads)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (np.abs(got[finite] - want[finite]) <= bound * terms[finite]).all()


def normal(rng):
    return rng.standard_normal((OUTPUTS, CHANNELS, 3, 3))


def equal_taps(rng):
    return np.ones((3, 3)) * rng.uniform(0.5, 1, (OUTPUTS, CHANNELS, 1, 1))


def two_groups(rng):
    return normal(rng) * (np.arange(OUTPUTS)[:, None] % 2 == np.arange(CHANNELS) % 2)[..., None, None]


def some_zero_taps(rng):
    return equal_taps(rng) * (rng.random((OUTPUTS, CHANNELS, 3, 3)) > 0.02)


def one_output_blind_below(rng):
    w = normal(rng)
    w[5, :, 2] = 0
    return w


def outputs_of_all_scales(rng):
    return normal(rng) * 10 ** rng.uniform(-9, 6, (OUTPUTS, 1, 1, 1))


WEIGHTS = [normal, equal_taps, two_groups, some_zero_taps, one_output_blind_below, outputs_of_all_scales]


def hard_inputs(rng):
    """Large values beside small ones, at contrasts on both sides of what the check lets pass."""
    pixels, channels = (SHAPE[0], 1, *SHAPE[2:]), (1, CHANNELS, 1, 1)
    for contrast in 4, 12, 40, 150, 1e3, 1e4, 1e7, 1e20:
        x = rng.uniform(0.8, 1.2, SHAPE) if rng.random() < 0.5 else rng.standard_normal(SHAPE)
        yield np.where(rng.random(pixels) < 0.03, x * contrast, x)
        yield np.where(rng.random(SHAPE) < 0.002, x * contrast, x)
        yield np.where(rng.random(pixels) < 0.8, x * contrast, x)
        yield x * contrast ** np.linspace(-0.5, 0.5, SHAPE[-1])
        yield x * np.where(rng.random(channels) < 0.1, contrast * (rng.random(pixels) < 0.2), 1)
    for share in 0.02, 0.2, 0.6:
        yield rng.standard_normal(SHAPE) * (rng.random(pixels) < share)
        yield rng.standard_normal(SHAPE) * (rng.random(SHAPE) < share / 4)


def test_ordinary_activations_pass_the_check_and_are_accurate(size, rng):
    w, x = normal(rng), np.maximum(rng.standard_normal(SHAPE), 0)
    run = convolution(w)
    assert_local(run, x, w, bound=ERROR_BOUND / 50)
    # The direct method sums a window in one order wherever it lies, so only Winograd's shows a shift in its last bits.
    moved = run(np.roll(x, 1, -1))[..., 2:-1] != run(x)[..., 1:-2]
    assert moved.mean(1).min() > 0.3


@pytest.mark.parametrize("weights", WEIGHTS)
def test_an_error_is_bounded_by_its_own_window(size, any_weights, rng, weights):
    run = convolution(w := weights(rng))
    for x in hard_inputs(rng):
        assert_local(run, x, w)


@pytest.mark.parametrize("pads", [(0, 0, 0, 0), (2, 0, 1, 3), (5, 6, 7, 4)])
def test_any_padding_and_image_size(size, rng, pads):
    run = convolution(w := normal(rng), pads)
    for height, width in (3, 3), (4, 9), (7, 6), (33, 25):
        x = rng.standard_normal((1, CHANNELS, height, width))
        assert_local(run, x, w, pads)
        assert_local(run, x * 10.0 ** rng.integers(-9, 9, (height, width)), w, pads)


def test_channels_of_any_scale_are_judged_by_their_terms(size, any_weights, rng):
    """An input channel of small numbers may matter most, if its weights are large."""
    scales = 10 ** rng.uniform(-12, 12, (CHANNELS, 1, 1))
    w = normal(rng) / scales
    run = convolution(w)
    for x in hard_inputs(rng):
        assert_local(run, x * scales, w)


def test_a_window_of_zeros_gives_exactly_the_bias(size, rng):
    bias, x = np.float32(rng.standard_normal(OUTPUTS) * 1e-9), rng.standard_normal(SHAPE)
    run = convolution(normal(rng), bias=bias)
    assert "winograd" in run.kinds
    for row, column in np.ndindex(SHAPE[2] - 2, 5):
        holed = x.copy()
        holed[..., row : row + 3, column + 12 : column + 15] = 0
        assert (run(holed)[..., row + 1, column + 13] == bias).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_what_is_not_finite_or_nearly_so_stays_in_its_windows(size, rng, value):
    run = convolution(w := two_groups(rng) / 100)
    for row, column in (0, 0), (4, 7), (5, 5), (13, 18), (10, 3):
        x = rng.standard_normal(SHAPE)
        x[1, rng.integers(CHANNELS), row, column] = value
        assert_local(run, x, w)


@pytest.mark.parametrize(("x_scale", "w_scale"), [(5e37, 1e-6), (1e18, 1e18), (1e30, 1e-36), (1e-25, 1e15)])
def test_the_transforms_neither_overflow_nor_underflow(size, any_weights, rng, x_scale, w_scale):
    w = equal_taps(rng) * w_scale
    assert_local(convolution(w), rng.uniform(-1, 1, SHAPE) * x_scale * 2, w)


@pytest.mark.parametrize("step", [1, 0.25, 1024])
@pytest.mark.parametrize("counting", [slice(None), slice(70, 71)])
def test_small_integers_give_exact_results(size, rng, step, counting):
    w, x = normal(rng), rng.integers(1, 9, SHAPE)
    w[counting] = rng.integers(1, 6, w[counting].shape) * step
    np.testing.assert_array_equal(convolution(w)(x)[:, counting], exact(x, w)[:, counting])


def test_one_filter_of_integers_is_exact_where_the_other_channels_are_zero(size, rng):
    w, x = normal(rng), np.zeros(SHAPE)
    w[3, 4], x[:, 4] = rng.integers(1, 6, (3, 3)), rng.integers(1, 9, x[:, 4].shape)
    np.testing.assert_array_equal(convolution(w)(x)[:, 3], exact(x, w)[:, 3])


@pytest.mark.parametrize(
    ("change", "used"),
    [
        (lambda w: w.astype("bfloat16"), True),
        (lambda w: w * (np.arange(OUTPUTS) % 3 > 0)[:, None, None, None], True),
        (lambda w: w * 1e-41, True),
        (lambda w: w * (np.abs(w) > 0.7), False),
        (lambda w: w * np.tri(3), False),
        (lambda w: np.where(w > 3.5, np.nan, w), False),
        (lambda w: np.where(w > 3.5, np.inf, w), False),
        (lambda w: w * 1e37, False),
    ],
    ids=["short", "dead outputs", "denormal", "pruned", "masked", "nan", "infinite", "huge"],
)
def test_weights_that_would_fail_the_check_take_the_direct_method(size, rng, change, used):
    assert ("winograd" in convolution(change(normal(rng))).kinds) == used


def test_the_number_of_threads_changes_no_bit(size, rng):
    w, x = normal(rng), rng.standard_normal((3, CHANNELS, 40, 40)) * (rng.random((40, 40)) < 0.3)
    np.testing.assert_array_equal(convolution(w, threads=1)(x), convolution(w, threads=3)(x))


def test_the_numpy_meaning_is_the_convolution_and_its_bounds_hold(size, rng):
    w, x = np.float32(normal(rng)), rng.standard_normal(SHAPE, np.float32)
    pixels, tile = x.transpose(0, 2, 3, 1), Tile.choose(find_target("host"), OUTPUTS)
    graph, cut = Graph([Value(Type(x.dtype, pixels.shape))]), (size, (1, 1), SHAPE[2:])
    b = GraphBuilder(graph)
    points = b.emit(WinogradInput(*cut), *graph.inputs)
    packed = pack(b, constant(transformed_weights(w.transpose(2, 3, 1, 0), Patches(*cut))), tile)
    graph.outputs = [points, b.emit(WinogradProduct(*cut, tile=tile, columns=OUTPUTS), *graph.inputs, packed, points)]
    rows, y = interpret(graph, [pixels], host=None)
    np.testing.assert_allclose(y.transpose(0, 3, 1, 2), exact(x, w), atol=1e-4)
    assert rows.shape == points.shape
    assert (np.abs(rows[..., 1:, :]) <= rows[..., :1, :]).all()


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    ("kernel", "image", "dilations", "pads"),
    [
        ((3, 3), (23, 18), (2, 3), (2, 3, 1, 0)),
        ((3, 3), (9, 11), (12, 5), (12, 5, 12, 5)),
        ((3, 3, 3), (11, 9, 14), (1, 1, 1), (1, 1, 1, 1, 1, 1)),
        ((2, 3, 3), (5, 10, 7), (1, 2, 1), (3, 0, 1, 0, 2, 1)),
        ((1, 3, 3), (3, 8, 8), (1, 1, 1), (0, 1, 1, 0, 1, 1)),
    ],
)
def test_dilated_kernels_and_volumes(size, rng, monkeypatch, shared, kernel, image, dilations, pads):
    monkeypatch.setattr("gearline.cpu.passes.winograd._MANY_PATCHES", 1 << 30 if shared else 0)
    rank, w = len(kernel), rng.standard_normal((70, 11, *kernel), np.float32)
    text = f"""g (float[n, 11, {", ".join("abc"[:rank])}] x) => (float[] y) {{
        y = Conv <pads = {list(pads)}, dilations = {list(dilations)}> (x, w) }}"""
    one, many = (gearline.compile(with_weights(text, w=w), threads=threads) for threads in (1, 7))
    kinds = {task.kind for task in one.program.tasks}
    assert ("winograd" in kinds, "winograd_input" in kinds) == (True, shared and rank == 2)
    conv, plain = (
        Conv((1,) * rank, dilations, pads[:rank], pads[rank:]),
        rng.standard_normal((2, 11, *image), np.float32),
    )

    def direct(x, w):
        (y,) = conv.evaluate(np.moveaxis(np.float64(x), 1, -1), np.moveaxis(np.float64(w), (1, 0), (-2, -1)))
        return np.moveaxis(y, -1, 1)

    outliers, sparse = np.float32(1e9) ** (rng.random(image) < 0.02), rng.random(image) < 0.1
    for x in plain, plain * outliers, plain * sparse:
        got = one.run({"x": x})["y"]
        assert (np.abs(got - direct(x, w)) <= ERROR_BOUND * direct(np.abs(x), np.abs(w))).all()
        np.testing.assert_array_equal(many.run({"x": x})["y"], got)


def test_a_large_batch_shares_no_points_and_has_the_bits_of_a_small_one(rng):
    text = "g (float[n, 96, 20, 20] x) => (float[] y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }"
    model = gearline.compile(with_weights(text, w=rng.standard_normal((128, 96, 3, 3), np.float32)))
    assert "winograd_input" in {task.kind for task in model.program.tasks}
    x = rng.standard_normal((16, 96, 20, 20), np.float32)
    np.testing.assert_array_equal(model.run({"x": x})["y"][-1:], model.run({"x": x[-1:]})["y"])
    assert model.info.arena_bytes(n=16) < 3 * x.nbytes
