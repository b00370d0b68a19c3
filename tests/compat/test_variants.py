import numpy as np
import onnxruntime
import pytest

import gearline
from gearline import compat
from gearline.compat import exceptions, loading
from tests.support import assert_same, parse

SCORES = parse("g (float[batch, 4] a, float[batch, 4] b) => (float[?, ?] y) { y = Gemm<transB = 1>(a, b) }")
X = np.arange(20, dtype=np.float32).reshape(5, 4)


@pytest.fixture
def compiles(monkeypatch):
    calls, compile_ = [], loading.compile
    monkeypatch.setattr(loading, "compile", lambda *given, **options: calls.append(0) or compile_(*given, **options))
    return calls


def test_axes_of_one_name_may_differ_at_the_cost_of_one_compile(compiles):
    session = compat.InferenceSession(SCORES.SerializeToString())
    for a, b, count in (2, 2, 1), (3, 2, 2), (1, 5, 2), (4, 4, 2):
        assert_same(session.run(None, {"a": X[:a], "b": X[:b]}), [X[:a] @ X[:b].T])
        assert len(compiles) == count


def test_other_mistakes_compile_nothing(compiles):
    session = compat.InferenceSession(SCORES.SerializeToString())
    for wrong in X[:2, :3], X[0], [[1.0], []]:
        with pytest.raises(exceptions.InvalidArgument, match="'b'"):
            session.run(None, {"a": X, "b": wrong})
    assert len(compiles) == 1


def test_compile_refuses_them_and_its_advice_works():
    feeds, shapes = {"a": X, "b": X[:2]}, {"b": ["batch_2", 4]}
    with pytest.raises(gearline.InvalidInput) as refusal:
        gearline.compile(SCORES).run(feeds)
    assert f"shapes={shapes}" in str(refusal.value)
    assert_same(gearline.compile(SCORES, shapes=shapes).run(feeds)["y"], X @ X[:2].T)


def test_the_file_may_be_deleted_but_not_overwritten(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(SCORES.SerializeToString())
    session = compat.InferenceSession(path)
    path.unlink()
    assert_same(session.run(None, {"a": X, "b": X[:2]}), [X @ X[:2].T])
    path.write_bytes(SCORES.SerializeToString())
    session = compat.InferenceSession(path)
    path.write_bytes(b"another model")
    with pytest.raises(exceptions.Fail, match="overwritten"):
        session.run(None, {"a": X, "b": X[:2]})


@pytest.mark.parametrize("rate", [np.array(8), np.array([8])])
def test_a_scalar_keeps_the_rank_that_it_is_fed_with(rate):
    model = parse("g (int64 rate) => (int64[] y) { y = Neg(rate) }").SerializeToString()
    assert_same(*(api.InferenceSession(model).run(None, {"rate": rate}) for api in (compat, onnxruntime)))


def test_a_merged_decoder_takes_a_dummy_past_in_its_first_step():
    model = parse("""g (float[b, n, 4] encoded, float[b, n, 4] past, bool[1] cached) => (float[b, n, 4] y) {
        y = If(cached) <then_branch = t () => (float[] old) { old = Add(past, encoded) },
                        else_branch = e () => (float[] new) { new = Neg(encoded) }> }""").SerializeToString()
    sessions = [api.InferenceSession(model) for api in (compat, onnxruntime)]
    for past, cached in (X[None, :1], False), (X[None], True):
        feeds = {"encoded": X[None], "past": past, "cached": np.array([cached])}
        assert_same(*(session.run(None, feeds) for session in sessions))
