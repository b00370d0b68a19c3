"""The parts of a model that are stored as ONNX: nodes on the host, deferred nodes, and whole models to interpret."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import gearline
from gearline.fallback import specialise
from tests.support import assert_same, parse, run

X = np.arange(6, dtype=np.float32).reshape(2, 3)
ENGINES = pytest.mark.parametrize("engines", [["native", "host"], ["host"]], ids="+".join)

STRINGS = """g (string[n] words) => (float[] y, int64[] shape, string[] same, string[] fixed) <string[1] tail = {"5"}> {
    [join] joined = StringConcat(words, tail)
    [parse] numbers = Cast<to = 1>(joined)
    [negate] y = Neg(numbers)
    [measure] shape = Shape(joined)
    same = Identity(words)
    fixed = Identity(tail)
}"""


@ENGINES
def test_strings_run_on_the_host(engines):
    words = np.array(["1", "2"], object)
    expected = [np.float32([-15, -25]), np.array([2]), words, np.array(["5"], object)]
    assert_same(run(parse(STRINGS), {"words": words}, engines=engines), expected)


def test_host_nodes_are_visible_and_their_results_return_to_machine_code():
    info = gearline.compile(parse(STRINGS), outputs=["y"]).info
    assert info.host_nodes == ("join", "parse")
    assert [task.nodes for task in info.tasks] == [("negate",)]
    with pytest.raises(gearline.Unsupported, match=r"'join'.*forbids the host engine"):
        gearline.compile(parse(STRINGS), engines=["native"])


def test_a_failure_on_the_host_names_the_node_and_leaves_the_model_usable():
    model = gearline.compile(parse(STRINGS))
    with pytest.raises(gearline.InvalidInput, match=r"'parse' \(Cast\) failed.*one5"):
        model.run({"words": ["one"]})
    assert model.run({"words": ["1"]})["y"] == -15


@ENGINES
@pytest.mark.parametrize("rounds", [0, 2])
def test_a_loop_that_builds_a_sequence_is_driven_from_the_host(engines, rounds):
    model = parse("""g (float[n, 3] x, int64 most) => (seq(float[]) rows, float[] stacked) {
        none = SequenceEmpty()
        rows, stacked = Loop(most, , none) <
            body = b (int64 i, bool c, seq(float[]) s) => (bool c, seq(float[]) t, float[3] row) {
                row = Gather(x, i)
                t = SequenceInsert(s, row)
            }>
    }""")
    assert_same(run(model, {"x": X, "most": np.array(rounds)}, engines=engines), [list(X[:rounds]), X[:rounds]])


@ENGINES
@pytest.mark.parametrize("given", [None, X[0]])
def test_an_optional_input_chooses_a_branch(engines, given):
    model = parse("""g (optional(float[3]) maybe, float[3] x) => (float[] y) {
        has = OptionalHasElement(maybe)
        y = If(has) <then_branch = t () => (float[] a) { item = OptionalGetElement(maybe)\n a = Add(item, x) },
                     else_branch = e () => (float[] b) { b = Neg(x) }>
    }""")
    assert_same(run(model, {"maybe": given, "x": X[1]}, engines=engines), [-X[1] if given is None else X.sum(0)])


def test_a_classifier_gives_labels_and_maps():
    text = """g (float[n, 2] x) => (int64[] label, seq(map(int64, float)) scores) {
        label, p = ai.onnx.ml.LinearClassifier<
            coefficients = [1.0, 0.0, 0.0, 1.0], intercepts = [0.0, 0.0], classlabels_ints = [7, 9]>(x)
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(p)
    }"""
    label, scores = run(parse(text, ai_onnx_ml=1), {"x": np.float32([[1, 2]])}, engines=["native", "host"])
    assert (label.tolist(), scores) == ([9], [{7: 1, 9: 2}])


AXES = """g (float[n, m] x, int64[1] axes) => (float[] y, float[] z) {
    [sum] s = ReduceSum<keepdims = 0>(x, axes)
    y = Neg(s)
    [apart] z = Abs(x)
}"""


@pytest.fixture
def compiles(monkeypatch):
    """Grows by one for each version that is compiled."""
    calls, original = [], specialise.Specialiser._compile
    monkeypatch.setattr(specialise.Specialiser, "_compile", lambda *args: calls.append(1) or original(*args))
    return calls


@pytest.mark.parametrize("engines", [["native"], ["host"]], ids="+".join)
def test_a_deferred_part_is_compiled_once_for_each_value_and_for_all_lengths(engines, compiles):
    model = gearline.compile(parse(AXES), engines=engines)
    for x, axis in ((X, 0), (X, 1), (X.T, 0), (X[:1], 1)):
        assert_same(model.run({"x": x, "axes": [axis]})["y"], -x.sum(axis))
    assert len(compiles) == 2
    with pytest.raises(gearline.InvalidInput, match=r"'sum'.*axis 2"):
        model.run({"x": X, "axes": [2]})


def test_only_the_versions_used_last_are_kept(compiles, monkeypatch):
    monkeypatch.setattr(specialise, "MOST_VERSIONS", 2)
    model = gearline.compile(parse(AXES), engines=["host"])
    for axis in (0, 1, 0, -1, 0, 1):
        model.run({"x": X, "axes": [axis]})
    assert len(compiles) == 4


def test_nodes_that_do_not_wait_are_compiled_at_once():
    assert [task.nodes for task in gearline.compile(parse(AXES)).info.tasks] == [("apart",)]


def test_an_unknown_rank_and_a_shape_that_decides_a_rank():
    model = gearline.compile(parse("g (float[] x) => (float[] y) { y = Squeeze(x) }"), engines=["native"])
    for x in (X, X[:1], X[None]):
        assert_same(model.run({"x": x})["y"], x.squeeze())


def test_a_saved_file_holds_the_weights_of_its_deferred_part(tmp_path):
    model = parse("g (float[] x) => (float[] y) { y = Add(x, w) }")
    w = np.arange(5000, dtype=np.float32)
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    gearline.compile(tmp_path / "model.onnx").save(tmp_path / "model.gear")
    (tmp_path / "weights").unlink()
    assert_same(gearline.load(tmp_path / "model.gear").run({"x": w})["y"], 2 * w)


def test_a_scan_of_strings_is_driven_from_the_host():
    model = parse("""g (string first, string[1, n] x) => (string last, string[] all) {
        last, all = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            body = b (string s, string[1] item) => (string[1] t, string[1] u) {
                t = StringConcat(s, item)
                u = Identity(t)
            }>
    }""")
    last, stacked = run(model, {"first": np.array(">"), "x": [["a", "b"]]}, engines=["native", "host"])
    assert (last.tolist(), stacked.tolist()) == ([">ba"], [[">b"], [">ba"]])


def test_a_loop_whose_axes_depend_on_the_round_is_driven_from_the_host():
    model = parse("""g (float[n, m] x, int64 most) => (float[] y) {
        y = Loop(most, , x) <body = b (int64 i, bool c, float[] v) => (bool c, float[] w) { w = CumSum(v, i) }>
    }""")
    assert_same(run(model, {"x": X, "most": 2}, engines=["native", "host"]), [X.cumsum(0).cumsum(1)])
