"""LoRA on ONNX models. test_modules.py compares it with PEFT."""

import numpy as np
import onnx
import onnxruntime
import pytest

import gearline
from gearline.passes.rounding import rounded
from gearline.train import SGD, Adam, LoRA, Trainer
from tests.train.support import model_of, normal

NETWORK = """g (float[n, 40] x) => (float[n, 24] y) {
    ["/block/query/MatMul"] a = MatMul(x, w) h = Tanh(a) ["/block/out/Gemm"] y = Gemm<transB = 1>(h, v, bias)
}"""
W, V, BIAS = normal(40, 64) / 6, normal(24, 64) / 8, normal(24)
BATCH = {"x": normal(16, 40), "labels": normal(16, 24)}


def adapted(targets=("query",), w=W, v=V, dropout=0.0, **options):
    options = {"loss": "mse", "optimizer": SGD(0.5), "seed": 0, "threads": 1, **options}
    lora = LoRA(rank=2, alpha=6, targets=targets, dropout=dropout)
    return Trainer(model_of(NETWORK, w=w, v=v, bias=BIAS), lora=lora, **options)


def exported_weights(trainer, path):
    trainer.export(path)
    return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


def test_steps_are_the_formula_and_the_export_is_merged(tmp_path):
    trainer = adapted()
    assert trainer.trainable == ("block.query.lora_A.weight", "block.query.lora_B.weight")
    down, up = (trainer.variables[name].astype(float) for name in trainer.trainable)
    assert (abs(down).max() <= 40**-0.5, up.shape, up.any()) == (True, (64, 2), False)
    for _ in range(3):
        hidden = np.tanh(BATCH["x"] @ (W + 3 * (up @ down).T))
        error = hidden @ V.T + BIAS - BATCH["labels"]
        assert trainer.step(BATCH)["loss"] == pytest.approx(np.mean(error**2), rel=1e-5)
        gradient = 3 * (2 * error @ V / error.size * (1 - hidden**2)).T @ BATCH["x"]
        down, up = down - 0.5 * up.T @ gradient, up - 0.5 * gradient @ down.T
    weights = exported_weights(trainer, tmp_path / "m.onnx")
    assert weights.keys() == {"w", "v", "bias"}
    np.testing.assert_allclose(weights["w"], W + 3 * (up @ down).T, atol=1e-6)


def test_dropout_other_weights_and_checkpoints(tmp_path):
    options = {"targets": ["block.*"], "dropout": 0.5, "trainable": ["bias"], "optimizer": Adam(0.01)}
    trainer, resumed = adapted(**options), adapted(**options, seed=1)
    assert len(trainer.trainable) == 5
    trainer.fit([BATCH] * 3)
    trainer.save(tmp_path / "c")
    resumed.restore(tmp_path / "c")
    trainer.export(tmp_path / "m.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": BATCH["x"]})
    np.testing.assert_allclose(trainer.evaluator().run({"x": BATCH["x"]})["y"], y, atol=1e-5)
    assert trainer.step(BATCH) == (result := resumed.step(BATCH))
    assert result["loss"] != pytest.approx(np.mean((y - BATCH["labels"]) ** 2), rel=1e-4), "training drops"


def decoded(w, width):
    codes, zeros, scales, _ = rounded(w, width)
    return ((codes - zeros) * scales).reshape(-1, w.shape[1])[: len(w)]


@pytest.mark.parametrize("width", [4, 8])
def test_both_passes_read_one_rounded_base_and_merging_does_not(width, tmp_path):
    coded, plain = adapted(weights=f"int{width}"), adapted(w=decoded(W, width), v=decoded(V.T, width).T)
    history = coded.fit([BATCH] * 4)
    for column, wanted in plain.fit([BATCH] * 4).items():
        np.testing.assert_allclose(history[column], wanted, rtol=1e-5)
    down, up = (coded.variables[name] for name in coded.trainable)
    weights = exported_weights(coded, tmp_path / "m.onnx")
    np.testing.assert_allclose(weights["w"], W + 3 * (up @ down).T, atol=1e-6)
    assert np.array_equal(weights["v"], V)


def test_a_rounded_base_is_stored_once_and_decoded_a_matrix_at_a_time():
    layers, size = 8, 256
    nodes = " ".join(f'["/l{i}/MatMul"] a{i} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(a{i})' for i in range(layers))
    text = f"g (float[8, {size}] h0) => (float[8, {size}] h{layers}) {{ {nodes} }}"
    model = model_of(text, **{f"w{i}": normal(size, size, seed=i) / 16 for i in range(layers)})
    trainer = Trainer(model, loss="mse", optimizer=SGD(0.1), lora=LoRA(targets=["l0"]), weights="int4", threads=1)
    trainer.step({"h0": normal(8, size), "labels": normal(8, size)})
    assert len(trainer._executor.program.weights) < layers * size * size * 5 / 8
    assert trainer._executor.arena_bytes({"steps": 1}) < 3 * size * size * 4


def test_a_base_in_float16(tmp_path):
    model = model_of(NETWORK.replace("float", "float16"), w=W.astype("f2"), v=V.astype("f2"), bias=BIAS.astype("f2"))
    trainer = Trainer(model, loss="mse", optimizer=SGD(0.5), lora=LoRA(rank=2, alpha=6, targets=["query"]), seed=0)
    losses = trainer.fit([BATCH | {"x": BATCH["x"].astype("f2")}] * 4)["loss"]
    np.testing.assert_allclose(losses, adapted().fit([BATCH] * 4)["loss"], rtol=1e-3)
    assert exported_weights(trainer, tmp_path / "m.onnx")["w"].dtype == np.float16


@pytest.mark.parametrize("target", ["querry", "uery", "block", "bias"])
def test_a_target_that_matches_nothing_is_refused(target):
    with pytest.raises(gearline.InvalidOption, match=f"'{target}' matches no .* layer.*nearest"):
        adapted(["out", target])


def test_a_weight_that_is_also_looked_up_is_refused():
    text = 'g (int64[n] i) => (float[n, 40] y) { e = Gather(w, i) t = Transpose(w) ["/head/MatMul"] y = MatMul(e, t) }'
    with pytest.raises(gearline.Unsupported, match=r"'head'.*Gather.*could not be merged"):
        Trainer(model_of(text, w=W), loss="mse", optimizer=SGD(0.1), lora=LoRA(targets=["head"]))


@pytest.mark.parametrize("bad", [{"targets": "query"}, {"targets": []}, {"rank": 0}, {"alpha": -1}, {"dropout": 1}])
def test_bad_settings(bad):
    with pytest.raises(gearline.InvalidOption, match=next(iter(bad))):
        LoRA(**{"targets": ["query"], **bad})


def test_the_ways_back_to_pytorch_need_a_module(tmp_path):
    trainer = adapted()
    for action in (trainer.state_dict, lambda: trainer.save_adapter(tmp_path)):
        with pytest.raises(gearline.InvalidOption, match="needs a trainer that was given a PyTorch module"):
            action()
