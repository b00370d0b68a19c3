import numpy as np
import onnx
import pytest

import gearline
from gearline.measure import tuning
from gearline.observe.profile import Row
from gearline.system.disk_cache import DiskCache
from tests.support import interpreted, parse, with_weights


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "tuning_cache", lambda: DiskCache(tmp_path, None))
    monkeypatch.setattr(tuning, "_SECONDS", 0)
    proto = parse("""g (float[n, 16, 8, 8] x) => (float[n, 48, 8, 48] y) {
        [conv] c = Conv <pads = [1, 1, 1, 1]> (x, w)  [product] y = MatMul(c, v) }""")
    rng = np.random.default_rng(0)
    for name, shape in (("w", (48, 16, 3, 3)), ("v", (8, 48))):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    return proto


def kernels(model):
    return [task.kernel for task in model.program.tasks]


def test_a_tuned_model_gives_the_same_answer(model):
    feeds = {"x": np.random.default_rng(1).standard_normal((2, 16, 8, 8), np.float32)}
    (want,) = interpreted(model, feeds)
    np.testing.assert_allclose(gearline.compile(model, tune=True).run(feeds)["y"], want, atol=2e-5 * abs(want).max())


def test_the_fastest_variant_wins_at_each_site_and_is_remembered(model, monkeypatch):
    def profiles(old, new, feeds):
        """Any other kernel for the convolution is faster, and none for the product."""
        return tuple(
            [Row("", (name,), "", 1, seconds, 0, 0) for name, seconds in (("conv", conv), ("product", product))]
            for conv, product in ((2, 1), (1, 2))
        )

    monkeypatch.setattr(tuning, "_profiles", profiles)
    plain, tuned = kernels(gearline.compile(model)), kernels(gearline.compile(model, tune=True))
    assert tuned[:-1] != plain[:-1]
    assert tuned[-1] == plain[-1]
    monkeypatch.setattr(tuning, "_profiles", None)
    assert kernels(gearline.compile(model, tune=True)) == tuned


def test_a_variant_that_overfills_the_weight_pool_is_passed_over(model, monkeypatch):
    times = [[Row("", ("wide", "narrow"), "", 1, seconds, 0, 0)] for seconds in (2, 1)]
    monkeypatch.setattr(tuning, "_profiles", lambda old, new, feeds: times)
    text = "g (float[n, 16] x) => (float[n, 32] y) { [wide] h = MatMul(x, v)  [narrow] y = MatMul(h, w) }"
    weights = {"v": np.ones((16, 192), np.float32), "w": np.ones((192, 32), np.float32)}
    proto = with_weights(text, **weights)
    gearline.compile(proto, tune=True)  # what this leaves in the cache need not fit
    plain, tuned = (gearline.compile(proto, tune=tune, weight_pool=weights["w"].nbytes) for tune in (False, True))
    assert kernels(tuned) != kernels(plain)
    assert (tuned.run({"x": np.ones((3, 16), np.float32)})["y"] == 16 * 192).all()


def test_inputs_that_do_not_fit_are_an_error_that_says_what_to_do(model):
    with pytest.raises(gearline.InvalidOption, match="pass tune=feeds"):
        gearline.compile(model, tune={"x": np.zeros(3, np.float32)})
    with pytest.raises(gearline.InvalidOption, match="tune must be"):
        gearline.compile(model, tune="yes")


def test_results_are_exported_and_used_without_measuring(model, monkeypatch, tmp_path):
    times = [[Row("", ("conv", "product"), "", 1, seconds, 0, 0)] for seconds in (2, 1)]
    monkeypatch.setattr(tuning, "_profiles", lambda old, new, feeds: times)
    gearline.compile(model, tune=True).save(tmp_path / "tuned.gear")
    (tuned := gearline.load(tmp_path / "tuned.gear")).save_tuning(results := tmp_path / "tuning.json")
    gearline.save_stage(model, tmp_path / "tuned.stage", tune=True)

    monkeypatch.setattr(tuning, "tuned", None)
    plain = gearline.compile(model, cache=tmp_path)
    assert kernels(gearline.compile(model, tune=results, cache=tmp_path)) == kernels(tuned) != kernels(plain)
    assert kernels(gearline.compile(tmp_path / "tuned.stage")) == kernels(tuned)
    with pytest.warns(RuntimeWarning, match="for another model, options or target"):
        gearline.compile(model, tune=results, dims={"n": 3})
    with pytest.raises(gearline.InvalidOption, match="no tuning results"):
        plain.save_tuning(results)


@pytest.mark.parametrize("text", ["", "[]", '{"format": "gearline tuning 1", "choices": {"a": []}}'])
def test_a_file_without_results_is_refused(model, text, tmp_path):
    (tmp_path / "tuning.json").write_text(text)
    with pytest.raises(gearline.InvalidFile, match="tuning results"):
        gearline.compile(model, tune=tmp_path / "tuning.json")
