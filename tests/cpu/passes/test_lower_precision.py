"""Lowered precision, and files that are quantised already."""

import os
from dataclasses import replace

import numpy as np
import pytest

import gearline
from gearline import target
from gearline.measure.calibration import relative_error
from tests.support import interpreted, one_node, with_weights

RNG = np.random.default_rng(0)


@pytest.fixture(params=["x86-64-v3", "znver4", "neoverse-n1", "x86-64-v4-amx"])
def dots(request, monkeypatch):
    """The choices of another processor, in instructions that this one has."""
    other = target.find_target(request.param)
    host = replace(target.find_target("host"), dots=other.dots, matrices=other.matrices)
    if other.matrices and os.environ.get("GEARLINE_TEST_AMX"):  # the instructions themselves are opt-in here too
        host = other
    monkeypatch.setattr(target, "_host_target", lambda: host)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def perceptron(**weights):
    text = """g (float[n, 192] x) => (float[n, 70] y) {
        [first] a = MatMul(x, u)  b = Relu(a)  [second] c = MatMul(b, v)  d = Tanh(c)  [third] y = Gemm(d, w) }"""
    return with_weights(
        text, **{"u": floats(192, 128) / 14, "v": floats(128, 128) / 11, "w": floats(128, 70)} | weights
    )


RESIDUAL = with_weights(
    """g (float[n, 3, 12, 12] x) => (float[n, 32, 6, 6] y) {
        a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, u, bias)  b = Relu(a)
        c = Conv <pads = [1, 1, 1, 1]> (b, v)  d = Conv <pads = [1, 1, 1, 1], group = 32> (c, w)  y = Add(d, b) }""",
    u=floats(32, 3, 3, 3) / 5, bias=floats(32), v=floats(32, 32, 3, 3) / 17, w=floats(32, 1, 3, 3) / 3,
)  # fmt: skip


def error(compiled, model, feeds):
    return relative_error(compiled.run(feeds)["y"], interpreted(model, feeds)[0])


@pytest.mark.parametrize(
    ("options", "least", "most", "share"),
    [
        ({"precision": "f16"}, 1e-5, 1e-3, 0.7),
        ({"precision": "bf16"}, 1e-4, 1e-2, 0.7),
        ({"precision": "int8"}, 1e-3, 3e-2, 0.3),
        ({"weights": "int8"}, 1e-3, 2e-2, 0.35),
        ({"weights": "int4"}, 1e-2, 0.25, 0.2),
    ],
)
def test_each_precision_has_its_size_and_its_error(dots, options, least, most, share):
    model = perceptron()
    compiled = gearline.compile(model, engines=["native"], **options)
    assert compiled.info.weight_bytes < share * gearline.compile(model).info.weight_bytes
    for rows in (1, 2, 3, 70):
        assert least < error(compiled, model, {"x": floats(rows, 192)}) < most
    assert compiled.run({"x": floats(0, 192)})["y"].shape == (0, 70)


@pytest.mark.parametrize("calibrated", [False, True])
def test_convolutions_in_int8(dots, calibrated):
    samples = [{"x": floats(2, 3, 12, 12)} for _ in range(4)]
    compiled = gearline.compile(RESIDUAL, precision="int8", calibration=iter(samples) if calibrated else None)
    assert ("quantise" in {task.kind for task in compiled.info.tasks}) != calibrated
    assert 1e-3 < error(compiled, RESIDUAL, samples[0]) < 3e-2


@pytest.mark.parametrize(("model", "shape"), [(perceptron(), (192,)), (RESIDUAL, (3, 12, 12))], ids=["rows", "images"])
def test_a_result_does_not_depend_on_its_batch_mates(dots, model, shape):
    compiled, x = gearline.compile(model, precision="int8"), floats(5, *shape)
    x[1] *= 1000
    x[2], x[3].flat[7] = 0, np.nan
    together = compiled.run({"x": x})["y"]
    np.testing.assert_array_equal(together, np.concatenate([compiled.run({"x": row[None]})["y"] for row in x]))
    assert np.isnan(together[3]).any()
    assert np.isfinite(np.delete(together, 3, 0)).all()


def test_exempt_nodes_are_named_or_given_by_type():
    model, feeds = perceptron(), {"x": floats(4, 192)}
    compiled = gearline.compile(model, precision="int8", keep_precision=["MatMul", "third"])
    assert compiled.info.kept == ("first", "second", "third")
    assert error(compiled, model, feeds) < 1e-5
    with pytest.raises(gearline.InvalidOption, match=r"'secnod'.*nearest are: \['second'"):
        gearline.compile(model, precision="int8", keep_precision=["secnod"])


def test_the_budget_keeps_the_harmful_layer_and_no_other(tmp_path):
    u, v = floats(192, 128) / 14, floats(128, 128) / 11
    u[:, 5] *= 300  # an outlier, which takes all the levels of the second layer's input
    v[5] /= 300
    model, samples = perceptron(u=u, v=v), [{"x": floats(16, 192)} for _ in range(3)]
    assert error(gearline.compile(model, precision="int8", calibration=samples), model, samples[0]) > 0.2
    gearline.compile(model, precision="int8", calibration=samples, tolerance=0.05).save(tmp_path / "m.gear")
    loaded = gearline.load(tmp_path / "m.gear")
    assert (loaded.info.precision, loaded.info.kept) == ("int8", ("second",))
    assert all(1e-3 < error(loaded, model, sample) <= 0.05 for sample in samples)
    strict = gearline.compile(model, weights="int4", calibration=samples, tolerance=1e-7)
    assert strict.info.kept == ("first", "second", "third")


def test_the_cache_tells_calibrations_apart(tmp_path):
    model, x = perceptron(), floats(4, 192)
    for scale in (1, 2, 1):
        gearline.compile(model, precision="int8", calibration=[{"x": x * scale}], cache=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "precision must be one of 'f32', 'bf16', 'f16', 'int8'"),
        ({"weights": "int3"}, "weights must be one of"),
        ({"calibration": []}, "no samples"),
        ({"calibration": {"x": floats(1, 192)}}, "one dict of inputs after another"),
        ({"calibration": [floats(1, 192)]}, "Sample 0 of calibration must be a dict"),
        ({"calibration": [{"x": floats(1, 192)}, {"x": floats(1, 19)}]}, "Sample 1 of calibration does not fit.*192"),
        ({"calibration": [{"x": floats(1, 192) * np.inf}]}, "node 'first' values that are not finite"),
        ({"calibration": [{"x": floats(1, 192)}], "precision": "f32"}, "calibration is for"),
        ({"tolerance": 0.1}, "pass calibration"),
        ({"tolerance": float("nan"), "calibration": [{"x": floats(1, 192)}]}, "positive number"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(gearline.InvalidOption, match=message):
        gearline.compile(perceptron(), **{"precision": "int8"} | options)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_long_sums_in_slices(dots, precision):
    model = with_weights("g (float[n, 9000] x) => (float[n, 40] y) { y = MatMul(x, w) }", w=floats(9000, 40))
    assert error(gearline.compile(model, precision=precision), model, {"x": floats(35, 9000)}) < 2e-2


@pytest.mark.parametrize(
    ("product", "shape", "axis"), [("Conv <pads = [1, 1, 1, 1]>", (64, 24, 3, 3), 0), ("MatMul", (128, 64), 1)]
)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_qdq_file_multiplies_integers(dots, product, shape, axis, dtype):
    model = with_weights(
        f"""g (float[2, 24, 5, 128] x) => (float[a, b, c, d] y) {{
            q = QuantizeLinear(x, s, z)  r = DequantizeLinear(q, s, z)
            w = DequantizeLinear <axis = {axis}> (codes, scales)  y = {product} (r, w) }}""",
        s=np.float32(0.02), z=np.array(100, dtype), codes=RNG.integers(-128, 128, shape, np.int8), scales=floats(64),
    )  # fmt: skip
    compiled, floating = gearline.compile(model), gearline.compile(model, disable=["quantised_products"])
    assert compiled.info.weight_bytes < floating.info.weight_bytes / 2
    assert error(compiled, model, {"x": floats(2, 24, 5, 128)}) < 2e-6


@pytest.mark.parametrize(("bits", "block", "depth"), [(4, 32, 256), (4, 128, 200), (8, 16, 272), (2, 256, 512)])
@pytest.mark.parametrize("zeros", [False, True])
def test_matmul_n_bits_keeps_its_weights_in_blocks(bits, block, depth, zeros):
    blocks = -(-depth // block)
    packed = RNG.integers(0, 256, (128, blocks, block * bits // 8), np.uint8)
    given = [RNG.integers(0, 256, (128, -(-blocks * bits // 8)), np.uint8)] * zeros
    model, _ = one_node(
        "MatMulNBits", floats(1, depth), packed, floats(128, blocks), *given, constants=(1, 2, 3),
        domain="com.microsoft", symbolic=True, K=depth, N=128, bits=bits, block_size=block,
    )  # fmt: skip
    compiled = gearline.compile(model, engines=["native"])
    assert compiled.info.weight_bytes <= 128 * blocks * (block * max(bits, 4) // 8 + 8 * -(-block // 128))
    for feeds in ({"x0": floats(rows, depth)} for rows in (1, 2, 9)):
        assert relative_error(compiled.run(feeds)["y0"], interpreted(model, feeds)[0]) < 2e-6
