"""A row's bits do not depend on how many rows run with it. test_attention.py has the same for queries and keys."""

import numpy as np
import pytest

import gearline
from tests.cpu.kernels.comparing import assert_same_bits
from tests.support import with_weights

PRECISIONS = [{}, {"precision": "bf16"}, {"precision": "int8"}, {"weights": "int8"}, {"weights": "int4"}]
SAME = "pads = [1, 1, 1, 1]"

# Each has the shape of one row of `x`, the shapes of its weights, and a kind of kernel that it must use.
LAYERS = {
    "norm": ("t = LayerNormalization(x, w)  y = Gelu(t)", (3, 77), {"w": (77,)}, "norm"),
    "softmax": ("t = Softmax(x)  y = LogSoftmax(t)", (1003,), {}, "softmax"),
    "mean of rows": ("y = ReduceMean(x, last)", (3, 5003), {}, "reduce"),
    "mean of columns": ("y = ReduceMean(x, middle)", (50, 19), {}, "reduce"),
    "long sums": ("y = ReduceSum(x, middle)", (3001, 30), {}, "reduce"),
    "long softmax": ("y = Softmax(x)", (70_001,), {}, "softmax"),
    "pool": ("y = GlobalAveragePool(x)", (4, 40, 130), {}, "reduce"),
    "deep product": ("y = MatMul(x, w)", (8209,), {"w": (8209, 10)}, "reduce"),
    "one column": ("y = MatMul(x, w)", (301,), {"w": (301, 1)}, "matmul"),
    "weights first": ("y = MatMul(w, x)", (40, 9), {"w": (2, 40)}, "matmul"),
    "convolution": ("y = Conv<strides = [2, 2]>(x, w)", (20, 3, 5), {"w": (50, 20, 3, 3)}, "conv"),
    "winograd": (f"y = Conv<{SAME}>(x, w)", (64, 18, 22), {"w": (64, 64, 3, 3)}, "winograd"),
    "small groups": (f"y = Conv<{SAME}, group = 6>(x, w)", (24, 5, 7), {"w": (24, 4, 3, 3)}, None),
    "inverted residual": (
        f"e = Conv(x, u)  r = Relu(e)  d = Conv<{SAME}, group = 96>(r, w)  y = Conv(d, v)",
        (16, 57, 55),
        {"u": (96, 16, 1, 1), "w": (96, 1, 3, 3), "v": (24, 96, 1, 1)},
        "expand_depthwise",
    ),
    "stem": (
        "c = Conv(x, w)  y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(c)",
        (3, 66, 62),
        {"w": (64, 3, 3, 3)},
        "pooled_conv",
    ),
    "recurrent": (
        "t = Transpose<perm = [1, 0, 2]>(x)  s = LSTM<hidden_size = 24>(t, w, u)y = Transpose<perm = [2, 0, 1, 3]>(s)",
        (4, 20),
        {"w": (1, 96, 20), "u": (1, 96, 24)},
        None,
    ),
}


def check_rows(compiled, x, rng):
    whole = compiled.run({"x": x})["y"]
    assert np.isfinite(whole).all()
    for count in 1, 1, 2, 3, 5, *rng.integers(1, len(x), 3):
        start = rng.integers(len(x) - count + 1)
        assert_same_bits(compiled.run({"x": x[start : start + count]})["y"], whole[start : start + count])


def product(rng, depth, columns, dtype=np.float32):
    kind = "double" if dtype == np.float64 else "float"
    w, b = (rng.standard_normal(shape).astype(dtype) for shape in ((depth, columns), columns))
    return with_weights(f"g ({kind}[n, {depth}] x) => (y) {{ p = MatMul(x, w)  y = Add(p, b) }}", w=w, b=b)


@pytest.mark.parametrize("options", PRECISIONS, ids=str)
def test_a_product_in_every_precision(tiles, options):
    rng = np.random.default_rng(1)
    for depth, columns in (int(rng.integers(17, 128)), 40), (2976, int(rng.integers(200, 330))):
        with gearline.compile(product(rng, depth, columns), **options) as compiled:
            check_rows(compiled, rng.standard_normal((70, depth), np.float32), rng)


def test_a_product_in_float64():
    rng = np.random.default_rng(2)
    check_rows(gearline.compile(product(rng, 1500, 27, np.float64)), rng.standard_normal((30, 1500)), rng)


def test_short_sums_treat_denormals_alike_in_whole_tiles_and_in_the_rest():
    rng = np.random.default_rng(3)
    model = with_weights("g (float[n, 601, 16] x) => (y) { y = MatMul(x, w) }", w=rng.random((16, 48), np.float32))
    check_rows(gearline.compile(model), rng.random((7, 601, 16), np.float32) * np.float32(1e-38), rng)


def layer(name, rng):
    """The model, and nine rows."""
    body, row, shapes, _ = LAYERS[name]
    weights = {key: rng.standard_normal(shape, np.float32) / 4 for key, shape in shapes.items()}
    model = with_weights(f"g (float[n, {str(list(row))[1:]} x) => (y) {{ {body} }}", **weights, last=[-1], middle=[1])
    return model, rng.standard_normal((9, *row), np.float32)


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in LAYERS), ("convolution", {"precision": "int8"})], ids=str
)
def test_a_layer(name, options):
    model, x = layer(name, rng := np.random.default_rng(4))
    with gearline.compile(model, **options) as compiled:
        assert LAYERS[name][-1] in {None, *(task.kind for task in compiled.program.tasks)}
        check_rows(compiled, x, rng)


@pytest.mark.parametrize("name", LAYERS)
def test_gears_of_batch_sizes_agree(name):
    model, x = layer(name, np.random.default_rng(4))
    with gearline.compile(model, gears=[{"n": 1}, {"n": 9}]) as compiled:
        assert_same_bits(compiled.run({"x": x[4:5]})["y"], compiled.run({"x": x})["y"][4:5])


@pytest.mark.parametrize("gears", [[{"n": 1}], [{"n": 9}, {"n": 1}]])
def test_gears_of_batch_sizes_cut_a_sum_of_any_length_alike(gears):
    model = with_weights("g (float[n, length, 16] x) => (y) { y = ReduceSum(x, middle) }", middle=[1])
    x = np.random.default_rng(6).standard_normal((9, 300, 16), np.float32)
    with gearline.compile(model, gears=gears, dims={"n": (1, 64)}) as compiled:
        assert_same_bits(compiled.run({"x": x[4:5]})["y"], compiled.run({"x": x})["y"][4:5])


@pytest.mark.parametrize(
    ("body", "padding"),
    [
        ("y = Softmax(x)", -np.inf),
        ("y = LogSoftmax(x)", -1e9),
        ("y = ReduceSum(x, last)", 0),
        ("t = Transpose(x)  y = MatMul(x, t)", 0),
    ],
)
def test_padding_at_the_end_of_a_row_changes_no_bit(body, padding):
    rng = np.random.default_rng(5)
    with gearline.compile(with_weights(f"g (float[3, n] x) => (y) {{ {body} }}", last=[-1])) as compiled:
        for length in 5, 100, 3000:
            x = rng.standard_normal((3, length), np.float32)
            want = compiled.run({"x": x})["y"]
            for extra in 1, 8, 21, 40, 20_000:
                got = compiled.run({"x": np.pad(x, [(0, 0), (0, extra)], constant_values=padding)})["y"]
                assert_same_bits(got[:, : want.shape[1]], want)
