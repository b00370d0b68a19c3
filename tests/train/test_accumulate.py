import numpy as np
import pytest

import gearline
from gearline.train import SGD, AdamW, Trainer, cosine_schedule
from tests.train.support import batches_of, bits, model_of, normal, trainer_of


def cut(batches, *places):
    """Each batch in parts of unequal sizes."""
    bounds = list(zip((0, *places), (*places, None), strict=True))
    return [{name: x[start:stop] for name, x in batch.items()} for batch in batches for start, stop in bounds]


def assert_same_variables(trainer, other):
    for name, x in other.variables.items():
        np.testing.assert_allclose(trainer.variables[name], x, rtol=0, atol=2e-5, err_msg=name)


@pytest.fixture(scope="module")
def pair():
    options = {"optimizer": AdamW(cosine_schedule(0.01, 30)), "clip_norm": 0.5}
    return trainer_of("mlp", accumulate=3, **options), trainer_of("mlp", **options)


def test_batches_add_up_to_their_concatenation(pair):
    (parts, whole), batches, heard = pair, batches_of("mlp", 4), []
    batches[1] = batches[1] | {"labels": np.array([-100, 1, 2, -100, 0, 1, 2, 3])}  # so one part has no terms
    history = parts.fit(cut(batches, 1, 5), callbacks=[lambda _, new: heard.extend(new["step"])])
    for column, wanted in whole.fit(batches).items():
        np.testing.assert_allclose(history[column], wanted, rtol=1e-5)
    assert heard == history["step"].tolist()
    assert_same_variables(parts, whole)


def test_only_the_last_batch_of_a_step_updates(pair):
    (parts, whole), (batch,) = pair, batches_of("mlp", 1)
    (first, second, third), before, done = cut([batch], 2, 4), bits(parts), parts.global_step
    early = [parts.step(first), parts.step(second)]
    assert (parts.global_step, bits(parts)) == (done, before)
    assert all(x["step"] == done + 1 and x["loss"] > 0 and np.isnan(x["gradient_norm"]) for x in early)
    assert parts.step(third) == pytest.approx(whole.step(batch), rel=1e-5)


def test_a_fit_counts_steps_and_ends_the_last_one(pair):
    (parts, whole), batches = pair, batches_of("mlp", 2)
    pieces = iter([*cut(batches[:1], 2, 4), *cut(batches[1:], 3)])
    assert [len(parts.fit(pieces, steps=1)["loss"]) for _ in range(3)] == [1, 1, 0]
    whole.fit(batches)
    assert_same_variables(parts, whole)


@pytest.mark.parametrize(
    ("spoilt", "error"),
    [({"labels": [0, 9]}, gearline.InvalidInput), ({"x": np.full((2, 10), np.nan, np.float32)}, gearline.Overflow)],
)
def test_an_error_drops_the_unfinished_step(pair, spoilt, error):
    (parts, whole), batches = pair, batches_of("mlp", 1)
    first, second, third = pieces = cut(batches, 2, 4)
    with pytest.raises(error, match=f"In step {parts.global_step + 1}"):
        parts.fit([first, second | spoilt, third])
    parts.fit(pieces)
    whole.fit(batches)
    assert_same_variables(parts, whole)


def test_a_checkpoint_has_whole_steps_and_suits_any_accumulation(pair, tmp_path):
    (parts, whole), batches = pair, batches_of("mlp", 1)
    parts.step(batches[0])
    parts.save(tmp_path / "c")
    for trainer in pair:
        trainer.restore(tmp_path / "c")
    assert parts.fit(cut(batches, 2, 4))["loss"] == pytest.approx(whole.fit(batches)["loss"], rel=1e-5)


def test_running_statistics_move_with_each_batch():
    text = "g (float[n, 3] x) => (float[n, 3] y) { y = BatchNormalization(x, scale, bias, mean, var) }"
    model = model_of(text, **{name: abs(normal(3, seed=i)) for i, name in enumerate(("scale", "bias", "mean", "var"))})
    options = {"loss": "mse", "optimizer": SGD(0), "threads": 1, "summaries": ["y", "bias", "bias.grad"]}
    parts, single = Trainer(model, accumulate=2, **options), Trainer(model, **options)
    batches = [{"x": normal(5, 3, seed=i), "labels": normal(5, 3, seed=i + 9)} for i in range(4)]
    parts.fit(batches)
    gradients = [single.step(batch) and single.summaries["bias.grad"] for batch in batches]
    assert_same_variables(parts, single)
    for name, wanted in (single.summaries | {"bias.grad": np.mean(gradients[2:], 0)}).items():
        np.testing.assert_allclose(parts.summaries[name], wanted, atol=1e-6)


def test_each_batch_drops_other_elements():
    text = "g (float[n, 3] x) => (float[n, 2] y) { z = MatMul(x, w) y = Dropout(z) }"
    trainer = Trainer(model_of(text, w=normal(3, 2)), loss="y", optimizer=SGD(0), accumulate=2, seed=0, threads=1)
    assert len({round(trainer.step({"x": normal(64, 3)})["loss"], 5) for _ in range(4)}) == 4
