import numpy as np
import onnx
import pytest

import gearline
from gearline.measure import tuning
from gearline.observe.profile import Row
from gearline.system.disk_cache import DiskCache
from tests.support import interpreted, parse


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


def test_inputs_that_do_not_fit_are_an_error_that_says_what_to_do(model):
    with pytest.raises(gearline.InvalidOption, match="pass tune=feeds"):
        gearline.compile(model, tune={"x": np.zeros(3, np.float32)})
    with pytest.raises(gearline.InvalidOption, match="tune must be"):
        gearline.compile(model, tune="yes")
