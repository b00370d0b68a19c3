"""Calibration of weights in blocks."""

import platform

import numpy as np
import pytest

import gearline
from gearline.measure import weights
from gearline.measure.calibration import relative_error
from tests.passes.test_rounding import correlated, floats
from tests.support import interpreted, with_weights


def error(compiled, model, feeds):
    return relative_error(compiled.run(feeds)["y"], interpreted(model, feeds)[0])


def test_logits_count_by_their_probabilities_and_alone():
    logits, other = floats(3, 10), floats(4)
    distance = weights.distance_from({"logits": logits, "present": other})
    assert distance({"logits": logits + 5, "present": other * 2}) == pytest.approx(0, abs=1e-5)
    assert distance({"logits": logits * 2, "present": other}) > 0.1
    assert distance({"logits": logits * np.nan, "present": other}) == np.inf
    assert weights.distance_from({"y": other, "ids": np.arange(2)})({"y": other * 1.1}) == pytest.approx(0.01, 1e-4)


def test_the_most_harmful_for_their_size_fill_the_share():
    sizes = {"large": 60, "worst": 10, "bad": 10, "next": 10, "mild": 5, "harmless": 5}
    harms = {"large": 120, "worst": 90, "bad": 50, "next": 40, "mild": 5, "harmless": 0}
    assert weights.most_sensitive(harms, sizes) == {"worst", "bad"}


def test_calibration_compensates_and_survives_a_compile_from_the_kept_source(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARLINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(weights, "_MOST_MOMENTS", 1)  # so that each matrix takes its own pass over the samples
    text = "g (float[n, 128] x) => (float[n, 64] y) { a = MatMul(x, u)  y = MatMul(a, v) }"
    model, feeds = with_weights(text, u=floats(128, 128), v=floats(128, 64)), {"x": correlated(50, 128)}
    options = {"weights": "int4", "calibration": [{"x": correlated(rows, 128)} for rows in (500, 0, 500)]}
    compiled = gearline.compile(model, **options)
    assert error(compiled, model, feeds) < 0.6 * error(gearline.compile(model, weights="int4"), model, feeds)
    foreign = "x86-64-v3" if platform.machine() == "aarch64" else "aarch64"
    gearline.compile(model, target=foreign, keep_source=True, **options).save(tmp_path / "m.gear")
    with pytest.warns(RuntimeWarning, match="Compiling its source"):
        again = gearline.load(tmp_path / "m.gear")
    np.testing.assert_array_equal(again.run(feeds)["y"], compiled.run(feeds)["y"])


def test_the_sensitive_matrix_keeps_8_bits():
    text = """g (float[n, 64] x, float[n, 512] z) => (float[n, 64] y) {
        a = MatMul(x, loud)  b = MatMul(z, quiet)  y = Add(a, b) }"""
    model, feeds = with_weights(text, loud=floats(64, 64), quiet=floats(512, 64) / 100), {"x": floats(9, 64)}
    samples = [{"x": floats(300, 64), "z": floats(300, 512)}]
    compiled = gearline.compile(model, weights="int4", precision="int8", calibration=samples)
    assert error(compiled, model, feeds | {"z": floats(9, 512)}) < 0.015
    assert compiled.info.weight_bytes < 64 * 64 * 9 / 8 + 512 * 64 * 4.5 / 8 + 4 * (64 + 512) + 512


def test_a_calibrated_head_still_shares_its_table_beside_a_convolution():
    text = """g (int64[n] ids, float[1, 16, 4, 4] image) => (float[n, 512] y, float[1, 16, 4, 4] c) {
        rows = Gather(table, ids)  t = Transpose(table)  y = MatMul(rows, t)  c = Conv(image, kernel) }"""
    model = with_weights(
        text, table=floats(512, 128) * np.geomspace(0.3, 3, 128, dtype="f"), kernel=floats(16, 16, 1, 1)
    )
    feeds = {"ids": np.arange(512), "image": floats(1, 16, 4, 4)}
    compiled = gearline.compile(model, weights="int4", precision="int8", calibration=[feeds], tolerance=0.2)
    assert compiled.info.kept == ()
    assert compiled.info.weight_bytes < 512 * 128 * 5 / 8
    assert 1e-3 < error(compiled, model, feeds) < 0.15
    assert 1e-3 < relative_error(compiled.run(feeds)["c"], interpreted(model, feeds)[1]) < 0.03


def test_samples_that_are_not_finite_are_refused():
    model = with_weights("g (float[n, 64] x) => (float[n, 8] y) { [only] y = MatMul(x, w) }", w=floats(64, 8))
    with pytest.raises(gearline.InvalidOption, match=r"Sample 1 .* node 'only' values that are not finite"):
        gearline.compile(model, weights="int4", calibration=[{"x": floats(2, 64)}, {"x": floats(2, 64) * np.nan}])
