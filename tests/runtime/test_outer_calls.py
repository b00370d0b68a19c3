"""Host calls before and after all machine code."""

import numpy as np
import pytest

import gearline
from tests.support import assert_same, onnxruntime_outputs, parse

PIPELINE = parse(
    """g (float[n, 2] x, string[n] kind, string[n] digits)
        => (string[] label, seq(map(string, float)) chances, float[] z) <int64[2] column = {-1, 1}> {
        doubled = Add(x, x)
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["u", "v"]>(kind)
        tall = Reshape(digits, column)
        number = Cast<to = 1>(tall)
        z = Sum(doubled, hot, number)
        label, scores = ai.onnx.ml.LinearClassifier<
            coefficients = [1.0, 0.0, 0.0, 1.0], intercepts = [0.0, 0.0], classlabels_strings = ["no", "ye's"]
        >(z)
        halved = Neg(scores)
        chances = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "ye's"]>(halved)
    }""",
    ai_onnx_ml=1,
)


def feeds(rows, seed=0):
    rng = np.random.default_rng(seed)
    strings = {"kind": rng.choice(["u", "v", "w"], rows), "digits": rng.choice(["1", "2"], rows)}
    return {"x": np.float32(rng.integers(-3, 3, (rows, 2)) / 4)} | {k: x.astype(object) for k, x in strings.items()}


def assert_right(results, given):
    label, chances, z = onnxruntime_outputs(PIPELINE, given)
    assert list(results) == ["label", "chances", "z"]
    assert results["chances"] == chances
    assert_same([results["label"], results["z"]], [label, z])


@pytest.fixture(scope="module")
def model():
    return gearline.compile(PIPELINE)


def test_a_run_with_the_last_shapes_calls_machine_code_once(model, monkeypatch):
    assert len(model.program.host_calls) == 3
    model.run(feeds(1))
    (instance,), calls = model._executor._idle, []
    resume = instance.resume
    monkeypatch.setattr(instance, "resume", lambda context: calls.append(context) or resume(context))
    assert_right(model.run(feeds(1, seed=1)), feeds(1, seed=1))
    assert len(calls) == 1


def test_results_outlast_later_runs_of_any_size(model):
    given = [feeds(rows, seed) for seed, rows in enumerate([1, 1, 3, 3, 2000, 1, 3])]
    for results, each in zip([model.run(each) for each in given], given, strict=True):
        assert_right(results, each)


def test_options_of_a_run_hold(model):
    for seed in range(2):
        given, z = feeds(3, seed), np.empty((3, 2), np.float32)
        assert_right(model.run(given, timeout=60), given)
        assert_right(results := model.run(given, out={"z": z}), given)
        assert results["z"] is z
        assert_right(model.run(given, workspace=bytearray(1 << 20)), given)


def test_a_profile_shows_each_call_and_runs_carry_on_after_it(model):
    model.run(feeds(2))
    with model.profile() as profile:
        assert_right(model.run(feeds(2, seed=1)), feeds(2, seed=1))
    assert str(profile).count(" host ") == 3
    assert_right(model.run(feeds(2, seed=2)), feeds(2, seed=2))


def test_an_error_in_an_early_call_names_its_node(model):
    model.run(feeds(1))
    with pytest.raises(gearline.InvalidInput, match=r"'Cast:number' \(Cast\) failed.*one"):
        model.run(feeds(1) | {"digits": ["one"]})
    assert_right(model.run(feeds(1)), feeds(1))


def test_without_the_pass_the_calls_stay_apart_and_right():
    apart = gearline.compile(PIPELINE, disable=["gather_host_calls"])
    assert len(apart.program.host_calls) == 5
    for seed in range(2):
        assert_right(apart.run(feeds(2, seed)), feeds(2, seed))


def test_labels_share_no_memory_with_the_model_or_with_each_other():
    source = parse(
        """g (int64[n] x) => (string[] picked, string[] flat, string[] again, string[] all) <
            string[2] classes = {"no", "yes"}, int64[1] vector = {-1}
        > {
            number = Abs(x)
            picked = ai.onnx.ml.ArrayFeatureExtractor(classes, number)
            flat = Reshape(picked, vector)
            again = Identity(flat)
            all = Reshape(classes, vector)
        }""",
        ai_onnx_ml=1,
    )
    model = gearline.compile(source)
    for _ in range(3):
        for y, expected in zip(
            model.run({"x": [-1]}).values(), [[["yes"]], ["yes"], ["yes"], ["no", "yes"]], strict=True
        ):
            assert y.tolist() == expected
            y[...] = "changed"


def test_outputs_after_a_branch_are_asked_for_at_the_entry():
    source = parse("""g (float[n, 2] x, float[m, 2] state, bool c) => (float[] y) {
        both = Add(x, state)
        y = If(c) <then_branch = t () => (float[] a) { a = Neg(both) },
                   else_branch = e () => (float[] b) { b = Abs(both) }>
    }""")
    model = gearline.compile(source)
    assert [(request.outputs, request.at_entry) for request in model.program.results] == [((0,), True)]
    assert model.run({"x": [[1, 2]], "state": [[1, 1], [2, 2]], "c": True})["y"].tolist() == [[-2, -3], [-3, -4]]
