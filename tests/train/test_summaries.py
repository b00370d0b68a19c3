import json
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import gearline
from gearline.train import SGD, Summary, Trainer
from tests.train.support import batches_of, bits, model_of, normal, trainer_of

TEXT = """g (float[n, 3] x) => (y, other, count, where, bad) {
    h = MatMul(x, w)  y = Relu(h)
    other = MatMul(x, unused)  count = Size(x)  where = NonZero(x)  zero = Sub(h, h)  bad = Div(zero, zero)
}"""
BATCHES = [{"x": normal(4, 3, seed=n), "labels": normal(4, 2, seed=n)} for n in range(7)]


def trainer_with(*summaries, **options):
    model = model_of(TEXT, w=normal(3, 2), unused=normal(3, 5))
    optimizer = SGD(0.1, weight_decay=0.5)
    return Trainer(model, loss="mse", optimizer=optimizer, summaries=summaries, threads=1, **options)


def test_a_callback_sees_the_tensors_of_its_step():
    def watch(trainer, history):
        seen[trainer.global_step] = trainer.summaries

    watch.every, seen = 3, {}
    trainer = trainer_with("h", "w*", "other", clip_norm=0.01)
    assert (trainer.summaries, trainer.trainable) == ({}, ("w",))
    with trainer.profile() as profile:
        trainer.fit(BATCHES, iterations_per_loop=100, callbacks=[watch])
    assert list(seen) == [3, 6, 7]
    assert [row.calls for row in profile.rows if row.kind == "summary"] == [1]

    plain = trainer_with(clip_norm=0.01)
    for step, batch in enumerate(BATCHES, 1):
        x, w = batch["x"], plain.variables["w"]
        h = x @ w
        gradient = x.T @ ((h > 0) * 2 * (np.maximum(h, 0) - batch["labels"]) / h.size)
        wanted = {"h": h, "where": np.nonzero(x), "w": w, "w.grad": gradient, "other": x @ normal(3, 5)}
        assert step not in seen or seen[step].keys() == wanted.keys()
        for name, value in seen.get(step, {}).items():
            np.testing.assert_allclose(value, wanted[name], rtol=0, atol=1e-5)
        plain.step(batch)

    with pytest.raises(gearline.Overflow):
        trainer.step(BATCHES[0] | {"labels": np.full((4, 2), np.inf, np.float32)})
    assert trainer.summaries == {}


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_gradients_have_their_weights_layout_and_change_no_bit(name):
    watched, plain = (trainer_of(name, optimizer=SGD(1), clip_norm=None, summaries=x) for x in (["*.grad"], []))
    before = dict(watched.variables)
    for trainer in watched, plain:
        trainer.step(batches_of(name)[0])
    assert bits(watched) == bits(plain)
    for weight in watched.trainable:
        change = before[weight] - watched.variables[weight]
        np.testing.assert_allclose(watched.summaries[f"{weight}.grad"], change, rtol=0, atol=1e-6)


def test_every_value_of_a_convolutional_network_can_be_watched():
    trainer, batch = trainer_of("cnn", summaries=["*"], batch_statistics=False), batches_of("cnn")[0]
    names = [name for node in trainer._subject.source.model.graph.node for name in node.output]
    wanted = trainer.evaluator(names).run({"x": batch["x"]})
    trainer.step(batch)
    for name in names:
        np.testing.assert_allclose(trainer.summaries[name], wanted[name], rtol=0, atol=1e-5, strict=True)


def events_in(path):
    """Each record is a length, its checksum, an event, and its checksum."""
    data = path.read_bytes()
    while data:
        (length,) = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]


def test_summary_writes_json_and_tensorboard(tmp_path):
    trainer = trainer_with("h", "count", "zero", "bad")
    callbacks = [Summary(tmp_path / "log.jsonl", 4), Summary(tmp_path / "runs" / "one", 4, tensorboard=True)]
    losses, h = trainer.fit(BATCHES, callbacks=callbacks)["loss"], trainer.summaries["h"]

    lines = list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()))
    assert [line["step"] for line in lines if "summaries" in line] == [4, 7]
    last = lines[-1]["summaries"]
    assert (last["h"]["max"], last["count"]["mean"], last["bad"]) == (h.max(), 12, {"shape": [4, 2], "not_finite": 8})

    (path,) = (tmp_path / "runs" / "one").glob("events.out.tfevents.*")
    steps = {event.step: {x.tag: x for x in event.summary.value} for event in events_in(path) if event.step}
    assert [tags["loss"].simple_value for tags in steps.values()] == np.float32(losses).tolist()
    assert [step for step, tags in steps.items() if "summaries/h" in tags] == [4, 7]
    spread, flat = steps[7]["summaries/h"].histo, steps[7]["summaries/zero"].histo
    assert (spread.min, spread.bucket_limit[-1], sum(spread.bucket)) == (h.min(), h.max(), 8)
    assert (list(flat.bucket_limit), list(flat.bucket), steps[7]["summaries/count"].simple_value) == ([0], [8], 12)

    with pytest.raises(gearline.InvalidFile, match="cannot be written"):
        trainer.fit(BATCHES, callbacks=[Summary(tmp_path / "log.jsonl", tensorboard=True)])


@pytest.mark.parametrize(("summaries", "message"), [(["w.grod"], "w.grad"), (["unused.grad"], "unused"), ([1], "list")])
def test_bad_names(summaries, message):
    with pytest.raises(gearline.InvalidOption, match=message):
        trainer_with(*summaries)
