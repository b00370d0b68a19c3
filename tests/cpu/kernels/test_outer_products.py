"""The kernels of a training step's products, in float32 and bfloat16. Small integers make every sum exact in both."""

import numpy as np
import pytest

import gearline
from gearline.target import find_target
from gearline.train import SGD, Trainer
from tests.support import interpreted, parse, with_weights


def integers(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float32)


def gradient_of(layer, x, w):
    """A model that gives the gradient of the weights, where the gradient of the layer's result is that result."""
    text = f"""g (float[n, {", ".join(map(str, x))}] x, float{list(w)} w) => (dw) {{
        y = {layer}(x, w)  z = Mul(y, y)
        dw = ai.onnx.preview.training.Gradient<xs = ["w"], zs = ["x"], y = "z">(w, x)
    }}"""
    return parse(text, ai_onnx_preview_training=1)


LAYERS = {
    "dense": ("MatMul", (70,), (70, 37), (0, 1, 1300)),
    "stem": ("Conv<strides = [2, 2], pads = [1, 2, 0, 1]>", (3, 9, 12), (20, 3, 3, 5), (3, 40)),
    "wide": ("Conv<dilations = [1, 2], strides = [2, 1], pads = [1, 1, 1, 1]>", (96, 5, 6), (70, 96, 2, 2), (1, 4)),
    "any length": ("Conv<dilations = [2]>", (5, "t"), (4, 5, 2), (3,)),
}


def check(name, precision):
    layer, x, w, batches = LAYERS[name]
    model = gradient_of(layer, x, w)
    with gearline.compile(model, precision=precision, threads=2) as compiled:
        assert "weight_gradient" in {task.kind for task in compiled.info.tasks}
        for n in batches:
            feeds = {"x": integers(n, *(7 if each == "t" else each for each in x)), "w": integers(*w) % 2}
            np.testing.assert_array_equal(compiled.run(feeds)["dw"], interpreted(model, feeds)[0])


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_of_weights(name, precision):
    check(name, precision)


def test_other_processors_tiles(tiles):
    check("wide", "bf16")


@pytest.mark.parametrize(
    ("text", "x", "w"),
    [
        ("z = Gemm<transB = 1>(x, w)  y = MatMul(z, w)", (5, 550), (38, 550)),
        ("z = Conv<pads = [1, 1, 1, 1]>(x, w)  y = Conv<strides = [2, 2]>(z, w)", (3, 44, 5, 5), (44, 44, 3, 3)),
    ],
)
def test_a_step_in_bfloat16_rounds_only_the_operands(text, x, w):
    def gradient(dtype, **options):
        kind = "float" if dtype == np.float32 else "double"
        weights = np.random.default_rng(0).normal(size=w).astype(dtype)
        model = with_weights(f"g ({kind}{list(x)} x) => (loss) {{ {text}  loss = Mul(y, y) }}", w=weights)
        trainer = Trainer(model, loss="loss", optimizer=SGD(0.0), summaries=["w.grad"], **options)
        trainer.step({"x": np.random.default_rng(1).normal(size=x).astype(dtype)})
        return trainer.summaries["w.grad"]

    exact = gradient(np.float64)
    errors = [np.abs(gradient(np.float32, precision=p) - exact).max() / np.abs(exact).max() for p in ("f32", "bf16")]
    assert errors[0] < 1e-5
    assert 1e-4 < errors[1] < 2e-2 if "bfloat16" in find_target("host").dots else errors[1] == errors[0]


def test_winograd_serves_weights_in_training(monkeypatch):
    def gradient():
        text = "z = Conv<pads = [1, 1, 1, 1]>(x, w)  y = Conv<pads = [1, 1, 1, 1]>(z, w)  loss = Mul(y, y)"
        w = np.random.default_rng(0).normal(size=(190, 190, 3, 3)) * (np.arange(190) > 0)[:, None, None]
        model = with_weights(f"g (float[2, 190, 16, 15] x) => (loss) {{ {text} }}", w=w.astype(np.float32))
        trainer = Trainer(model, loss="loss", optimizer=SGD(0.0), summaries=["w.grad"])
        with trainer.profile() as profile:
            trainer.step({"x": np.random.default_rng(1).normal(size=(2, 190, 16, 15)).astype(np.float32)})
        return [row.kind for row in profile.rows].count("winograd"), trainer.summaries["w.grad"]

    count, got = gradient()
    monkeypatch.setattr("gearline.cpu.passes.winograd._applies", lambda *_: False)
    none, wanted = gradient()
    assert (count, none) == (3, 0)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())
