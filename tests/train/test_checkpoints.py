import signal
import subprocess
import sys

import pytest
import safetensors.numpy

import gearline
from gearline.train import SGD, Adam, Trainer, cosine_schedule
from tests.train.support import bits, model_of, normal

NETWORK = """g (float[n, 3] x) => (float[n, 2] y) {
    a = MatMul(x, w) b = BatchNormalization(a, scale, bias, mean, var) c = %s(b) d = Dropout(c) y = MatMul(d, v)
}"""
BATCHES = [{"x": normal(8, 3, seed=i), "labels": normal(8, 2, seed=i)} for i in range(8)]


def trainer_with(width=5, activation="Relu", seed=0, **options):
    norm = {name: abs(normal(width, seed=i)) for i, name in enumerate(("scale", "bias", "mean", "var"))}
    model = model_of(NETWORK % activation, w=normal(3, width, seed=seed), v=normal(width, 2), **norm)
    return Trainer(model, loss="mse", threads=1, **{"optimizer": Adam(cosine_schedule(0.1, 8)), **options})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    (trainer := trainer_with()).fit(BATCHES[:3])
    trainer.save(path := tmp_path_factory.mktemp("saved") / "3.safetensors")
    return trainer, path


def test_resuming_gives_the_same_bits(saved):
    (trainer, path), resumed = saved, trainer_with(seed=1)
    assert {"w", "mean", "gearline/second_moment/w"} <= safetensors.numpy.load_file(path).keys()
    resumed.restore(path)
    assert resumed.global_step == 3
    assert resumed.fit(BATCHES[3:])["loss"].tolist() == trainer.fit(BATCHES[3:], iterations_per_loop=2)["loss"].tolist()
    assert bits(resumed) == bits(trainer)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"width": 4}, r"'w' is float32\[3, 5\] in the file, and float32\[3, 4\] here"),
        ({"activation": "Tanh"}, "the number of Tanh nodes is absent in the file, and 1 here"),
        ({"optimizer": SGD(0.1, 0.9)}, r"'gearline/velocity/w' is absent in the file"),
    ],
)
def test_another_model_is_refused(saved, options, text):
    before = bits(other := trainer_with(**options))
    with pytest.raises(gearline.InvalidFile, match=text):
        other.restore(saved[1])
    assert (other.global_step, bits(other)) == (0, before)


def test_other_frozen_weights_are_refused(tmp_path):
    trainer_with(frozen=["w"]).save(tmp_path / "c")
    with pytest.raises(gearline.InvalidFile, match="the checksum of the constant 'w'"):
        trainer_with(frozen=["w"], seed=1).restore(tmp_path / "c")


def test_bad_files(saved, tmp_path):
    trainer, data = saved[0], saved[1].read_bytes()
    foreign, flipped = safetensors.numpy.save({"w": normal(3, 5)}), data[:-1] + bytes([data[-1] ^ 1])
    for contents, text in (
        (b"", "cannot be read"),
        (data[:-9], "cannot be read"),
        (flipped, "damaged"),
        (foreign, "not a"),
    ):
        (tmp_path / "bad").write_bytes(contents)
        with pytest.raises(gearline.InvalidFile, match=text):
            trainer.restore(tmp_path / "bad")
    for action in (trainer.restore, trainer.save, trainer.export):
        for path in (tmp_path, tmp_path / "no" / "file"):
            with pytest.raises(gearline.InvalidFile):
                action(path)


@pytest.mark.linux
def test_a_kill_during_a_save_leaves_the_last_checkpoint(saved):
    trainer, path = saved
    script = """if True:
        import resource, signal, sys, numpy
        from gearline.train.checkpoints import save
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))  # kills it in the middle of the writing
        save(sys.argv[1], {"w": numpy.zeros(1000)}, {})
    """
    assert subprocess.run([sys.executable, "-B", "-c", script, path]).returncode == -signal.SIGXFSZ
    trainer.restore(path)
    assert trainer.global_step == 3
