"""A generator's 4-bit weights."""

import numpy as np
import pytest

import gearline
from gearline.compiler.progress import watching
from gearline.text import Generator, calibrating
from tests.text import exports

TEXT = "the rain in the plain " * 4


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return exports.folder("optimum-llama", tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("given", ["one text", [], [""], True, {"a": "b"}])
def test_calibration_takes_a_list_of_texts(source, given):
    with pytest.raises(gearline.InvalidOption, match="calibration must be a list of texts"):
        Generator(source, weights="int4", calibration=given)


def test_only_4_bit_weights_are_calibrated(source):
    with pytest.raises(gearline.InvalidOption, match='weights="int4"'):
        Generator(source, calibration=[TEXT])


def opened(source, **options):
    """A 4-bit generator, and the stages that making it took."""
    stages = set()
    with watching(lambda stage, done, total: stages.add(stage)):
        return Generator(source, weights="int4", **options), stages


def logprobs(generator, tokens):
    stepper = generator.engine.scheduler.stepper
    pool = np.zeros((2, stepper.page_bytes), np.uint8)
    logits = stepper.run([calibrating.Span(tokens, 0, [0, 1], len(tokens))], pool)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def test_it_calibrates_once_on_its_own_text_and_beats_plain_rounding(source, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(calibrating, "_LENGTH", 64)
    monkeypatch.setattr(calibrating, "_MOST_CACHE", 1 << 18)  # so that the texts are written in several turns
    (first, made), (again, cached) = (opened(source, cache=tmp_path) for _ in range(2))
    plain, unmeasured = opened(source, calibration=False)
    assert "write sample texts" in made - cached - unmeasured
    with first, again, plain, Generator(exports.saved("optimum-llama", tmp_path_factory)) as exact:
        assert "quantise" in {task.kind for task in first.engine.scheduler.stepper.models["model"].info.tasks}
        assert 2 * first.engine.scheduler.stepper.page_bytes == exact.engine.scheduler.stepper.page_bytes
        texts = [exports.prompt(64, seed) for seed in range(8)]
        wanted, *got = (np.array([logprobs(each, x) for x in texts]) for each in (exact, first, again, plain))
    np.testing.assert_array_equal(got[0], got[1])
    calibrated, _, rounded = ((np.exp(wanted) * (wanted - each)).sum() for each in got)
    assert 0 < calibrated < 0.9 * rounded


def test_texts_of_the_user_take_the_place_of_its_own(source, tmp_path):
    generator, stages = opened(source, calibration=iter([TEXT * 8, "a"]), cache=tmp_path)
    with generator:
        assert "write sample texts" not in stages
        assert "find the sensitive weights" in stages
        assert len(generator.generate(TEXT, max_tokens=3, ignore_eos=True).tokens) == 3
