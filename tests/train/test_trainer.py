import io
import json

import numpy as np
import onnx
import onnxruntime
import pytest

import gearline
from gearline.onnx_io import saving
from gearline.runtime import context, instance
from gearline.train import SGD, Adam, Checkpoint, Progress, Summary, Trainer, cosine_schedule
from tests.train.support import RECIPES, batches_of, bits, model_of, normal, recorded, trainer_of

LINEAR = "g (float[n, 3] x) => (float[n, 2] y) { y = MatMul(x, w) }"


def linear(text=LINEAR, opset=21, more=None, **options):
    options = {"loss": "mse", "optimizer": SGD(0.1), "threads": 1, **options}
    return Trainer(model_of(text, opset, w=normal(3, 2), **more or {}), **options)


def regression(count=1, rows=4):
    return [{"x": normal(rows, 3, seed=i), "labels": normal(rows, 2, seed=i)} for i in range(count)]


@pytest.mark.parametrize("name", RECIPES)
def test_follows_pytorch_and_exports(name, tmp_path):
    trainer, data = trainer_of(name), recorded(name)
    evaluator = trainer.evaluator()
    history = trainer.fit(batches_of(name), iterations_per_loop=7)
    np.testing.assert_allclose(history["loss"], data["losses"], rtol=0, atol=1e-4)
    assert history["step"].tolist() == list(range(1, 21))

    trainer.export(path := tmp_path / "trained.onnx")
    onnx.checker.check_model(path, full_check=True)
    feeds = {"x": data["x"][0]}
    for scores in (evaluator.run(feeds)["y"], onnxruntime.InferenceSession(path).run(None, feeds)[0]):
        np.testing.assert_allclose(scores, data["scores"], atol=1e-4)


def test_a_step_is_the_formula():
    trainer, (feeds,) = linear(optimizer=SGD(lambda done: 0.1 / (done + 1)), clip_norm=0.25), regression()
    w = normal(3, 2).astype(float)
    for step in (1, 2):
        error = feeds["x"] @ w - feeds["labels"]
        gradient = 2 * feeds["x"].T @ error / error.size
        norm = np.linalg.norm(gradient)
        wanted = {"step": step, "loss": np.mean(error**2), "gradient_norm": norm, "learning_rate": 0.1 / step}
        assert trainer.step(feeds) == pytest.approx(wanted, rel=1e-5)
        w -= 0.1 / step * gradient * 0.25 / norm
        np.testing.assert_allclose(trainer.variables["w"], w, atol=1e-6)


def test_a_loss_in_the_graph_in_float64():
    model = model_of("g (double[n, 3] x) => (double[n, 2] y) { z = MatMul(x, w) y = Mul(z, z) }", w=np.ones((3, 2)))
    trainer = Trainer(model, loss="y", optimizer=SGD(0.5), threads=1)
    assert trainer.step({"x": [[1.0, 2.0, 0.0]]})["loss"] == 9
    assert trainer.variables["w"].tolist() == [[-0.5, -0.5], [-2, -2], [1, 1]]


def test_probabilities_are_trained_as_their_scores():
    soft = linear("g (float[n, 3] x) => (float[n, 2] y) { z = MatMul(x, w) y = Softmax(z) }", loss="cross_entropy")
    feeds = {"x": normal(4, 3), "labels": [0, 1, 1, 0]}
    assert soft.step(feeds) == linear(loss="cross_entropy").step(feeds)


def test_each_weight_is_updated_in_one_task_and_profiles_show_phases(tmp_path):
    trainer = trainer_of("cnn")
    with trainer.profile() as profile:
        trainer.fit(batches_of("cnn", 3))
    assert len(profile.runs) == 1
    tasks = trainer._executor.program.tasks
    for name in trainer.trainable:
        assert [task.kind for task in tasks if f"{name} (update)" in task.nodes] == ["together"]
    assert [phase for phase, seconds in profile.phases.items() if seconds] == ["forward", "backward", "update"]
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event.get("args", {}).get("phase") for event in events} == {None, "forward", "backward", "update"}


def test_loops_of_any_length_give_the_same_bits():
    batches = [*regression(5), *regression(2, rows=7), *regression(1)]
    single, looped = linear(optimizer=Adam()), linear(optimizer=Adam())

    def refilled():
        buffers = {}
        for batch in batches:
            feeds = buffers.setdefault(len(batch["x"]), {name: x.copy() for name, x in batch.items()})
            for name, x in batch.items():
                feeds[name][...] = x
            yield feeds

    assert [single.step(x)["loss"] for x in batches] == looped.fit(refilled(), iterations_per_loop=3)["loss"].tolist()
    assert bits(single) == bits(looped)


def test_fit_takes_no_more_batches_than_it_uses():
    trainer, batches = linear(), iter(regression(9))
    assert trainer.fit(batches, steps=4)["step"].tolist() == [1, 2, 3, 4]
    assert trainer.fit(batches)["step"].tolist() == [5, 6, 7, 8, 9]
    assert trainer.fit(batches)["loss"].shape == (0,)


def test_callbacks(tmp_path):
    trainer, text, heard = linear(), io.StringIO(), []
    callbacks = [Progress(4, file=text), Summary(tmp_path / "log", 3), Checkpoint(tmp_path / "{step}.safetensors", 5)]
    history = trainer.fit(regression(11), callbacks=[*callbacks, lambda _, new: heard.append(new["step"].tolist())])
    assert heard == [[1, 2, 3], [4], [5], [6], [7, 8], [9], [10], [11]]
    assert [line.split(":")[0] for line in text.getvalue().splitlines()] == ["step 4", "step 8", "step 11"]
    assert [json.loads(line)["loss"] for line in (tmp_path / "log").open()] == history["loss"].tolist()
    assert sorted(int(path.stem) for path in tmp_path.glob("*.safetensors")) == [5, 10, 11]


@pytest.mark.parametrize(
    ("spoilt", "error", "text"),
    [
        ({"labels": [0, 1, 2, 3, 0, 1, 2, 4]}, gearline.InvalidInput, "the label 4 is out of range for 4 classes"),
        ({"labels": [0, 1, 2, 3, 0, 1, 2, -1]}, gearline.InvalidInput, "the label -1 is out of range"),
        ({"labels": [0, 1]}, gearline.InvalidInput, "must be equal"),
        ({"x": np.full((8, 10), np.nan, np.float32)}, gearline.Overflow, "the loss is not finite"),
        ({"x": np.zeros((8, 9), np.float32)}, gearline.InvalidInput, r"must have shape \[batch, 10\]"),
        ({"z": 1}, gearline.InvalidInput, "no input 'z'"),
    ],
)
def test_a_bad_batch_leaves_the_variables_of_the_step_before(spoilt, error, text, pair_of_mlps):
    (trainer, twin), batches = pair_of_mlps, batches_of("mlp", 4)
    done = trainer.global_step
    with pytest.raises(error, match=f"In step {done + 3}: .*{text}"):
        trainer.fit([*batches[:2], batches[2] | spoilt, batches[3]])
    twin.fit(batches[:2])
    assert (trainer.global_step, bits(trainer)) == (done + 2, bits(twin))


@pytest.fixture(scope="module")
def pair_of_mlps():
    return trainer_of("mlp"), trainer_of("mlp")


def test_a_gradient_that_is_not_finite_stops_the_step():
    trainer = linear("g (float[n, 3] x) => (float[n, 2] y) { z = MatMul(x, w) y = Sqrt(z) }", loss="y")
    with pytest.raises(gearline.Overflow, match=r"In step 1: .*the gradient is not finite"):
        trainer.step({"x": np.zeros((1, 3), np.float32)})
    assert np.array_equal(trainer.variables["w"], normal(3, 2))


def test_the_words_of_an_error_do_not_make_it_an_overflow(pair_of_mlps):
    def batches():
        yield from ()
        raise gearline.InvalidInput("A pixel is not finite.")

    with pytest.raises(gearline.InvalidInput, match="A pixel is not finite"):
        pair_of_mlps[0].fit(batches())


def test_an_error_of_the_iterator_comes_after_its_batches():
    def batches():
        yield from regression(3)
        raise KeyError("no such shard")

    with pytest.raises(KeyError, match="no such shard"):
        (trainer := linear()).fit(batches())
    assert trainer.global_step == 3


def test_an_interrupt_at_any_pause_leaves_whole_steps(monkeypatch):
    batches, twin = batches_of("mlp", 2), trainer_of("mlp")
    states = [bits(twin), *(twin.step(batch) and bits(twin) for batch in batches)]
    for module in (context, instance):
        monkeypatch.setattr(module, "SLICE_NANOSECONDS", -1)  # a pause wherever the plan allows one
    trainer, answer, seen = trainer_of("mlp"), instance.Instance._answer, set()

    def look(self, *arguments):
        assert bits(trainer) == states[trainer.global_step]
        seen.add(trainer.global_step)
        if trainer.global_step == 1:
            raise KeyboardInterrupt
        answer(self, *arguments)

    monkeypatch.setattr(instance.Instance, "_answer", look)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(batches)
    assert (seen, bits(trainer)) == ({0, 1}, states[1])


@pytest.mark.parametrize(("opset", "node"), [(10, "Dropout<ratio = 0.25>(z)"), (21, "Dropout<seed = 1>(z, ratio)")])
def test_dropout_drops_only_in_training(opset, node):
    text = f"g (float[n, 3] x) => (float[n, 2] y) {{ z = MatMul(x, w) d = {node} y = Mul(d, d) }}"
    options = {"loss": "y", "optimizer": SGD(0), "more": {"ratio": np.float32(0.25)}}
    feeds = {"x": np.ones((4000, 3), np.float32)}
    plain = linear(text, opset, dropout=False, **options).step(feeds)["loss"]
    trainer = linear(text, opset, seed=1, **options)
    losses = trainer.fit([feeds] * 3)["loss"]
    assert len(set(losses)) == 3
    np.testing.assert_allclose(losses, plain / 0.75, rtol=0.04)
    assert trainer.evaluator().run(feeds)["y"].mean() == pytest.approx(plain, rel=1e-4)


def test_frozen_weights_and_statistics_stay(tmp_path):
    trainer = trainer_of("cnn", frozen=["1.*", "/0/Conv"])
    assert sorted(trainer.trainable) == ["4.weight", "5.bias", "5.weight", "8.bias", "8.weight"]
    assert set(trainer.variables) - set(trainer.trainable) == {"5.running_mean", "5.running_var"}
    trainer.fit(batches_of("cnn", 2))
    trainer.export(tmp_path / "m.onnx")
    values = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(tmp_path / "m.onnx").graph.initializer}
    assert (values["1.weight"] == 1).all()
    assert (values["1.running_var"] == 1).all()
    assert (values["5.weight"] != 1).all()


def test_a_large_export_has_its_data_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 0)
    trainer, feeds = trainer_of("transformer"), {"x": recorded("transformer")["x"][0]}
    trainer.export(tmp_path / "m.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    (scores,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, feeds)
    np.testing.assert_allclose(scores, trainer.evaluator().run(feeds)["y"], atol=1e-5)


def test_a_row_of_attention_that_is_all_masked_has_a_gradient():
    text = """g (float[n, 3] x, float[n, 2] mask) => (float[n, 2] y) {
        z = MatMul(x, w) s = Add(z, mask) p = Softmax(s) bad = IsNaN(p) y = Where(bad, zero, p)
    }"""
    feeds = regression(rows=2)[0] | {"mask": np.array([[0, 0], [-np.inf, -np.inf]], np.float32)}
    both, first = (linear(text, more={"zero": np.float32(0)}, optimizer=SGD(rate)) for rate in (0.2, 0.1))
    both.step(feeds)
    first.step({name: x[:1] for name, x in feeds.items()})
    np.testing.assert_allclose(both.variables["w"], first.variables["w"], atol=1e-6)


def test_an_operator_without_a_gradient_is_named():
    text = """g (float[n, 3] x, int64 count) => (y) {
        z = MatMul(x, w)
        [growing] y = Loop(count, , z) <body = b (i, go, p) => (on, q) { on = Identity(go) q = Concat<axis = 0>(p, z) }>
    }"""
    with pytest.raises(gearline.Unsupported, match=r"no gradient.*'growing'"):
        linear(text)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"loss": "hinge"}, "loss must be one of"),
        ({"optimizer": "sgd"}, "optimizer must be"),
        ({"precision": "int8"}, "only the precisions"),
        ({"gears": [{"n": 1}]}, "'gears', which is for inference"),
        ({"clip": 1}, "no option 'clip'. It has .*clip_norm"),
        ({"frozen": ["v"]}, "frozen names 'v'"),
        ({"frozen": "w"}, "must be a list"),
        ({"frozen": ["w"]}, "nothing to train"),
        ({"output": "z"}, "output names 'z'"),
        ({"clip_norm": 0}, "above 0"),
        ({"comm": "world"}, "communicator of mpi4py"),
    ],
)
def test_bad_options(options, text):
    with pytest.raises(gearline.InvalidOption, match=text):
        linear(**options)


@pytest.mark.parametrize(
    "make", [lambda: SGD(-1), lambda: SGD(0.1, nesterov=True), lambda: Adam(betas=(0.9, 1)), lambda: Adam(float("nan"))]
)
def test_bad_optimizers(make):
    with pytest.raises(gearline.InvalidOption):
        make()


def test_cosine_schedule():
    assert [*map(cosine_schedule(2, 6, warmup=2), (0, 1, 2, 4, 6, 9))] == pytest.approx([1, 2, 2, 1, 0, 0])


def test_a_table_of_which_a_slice_is_read_does_not_keep_other_updates_from_their_place():
    text = """g (int64[4] ids) => (float[4, 64] y) <int64[1] first = {0}, int64[1] stop = {4}> {
        e = Gather(words, ids)  p = Slice(positions, first, stop)  y = Add(e, p) }"""
    words = normal(4096, 64)
    trainer = Trainer(model_of(text, words=words, positions=normal(9, 64)), loss="mse", optimizer=Adam(0.1), threads=1)
    assert trainer.trainable == ("words", "positions")
    assert trainer._executor.arena_bytes({"steps": 1}) < 2 * words.nbytes
