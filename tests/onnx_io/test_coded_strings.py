"""Strings that are only moved and looked up are integers in machine code."""

import numpy as np
import pytest

import gearline
from gearline.onnx_io import coded_strings
from tests.support import assert_same, onnxruntime_outputs, parse

# As skl2onnx writes an imputer and two encoders for a table with a column of each input.
TABLE = """g (string[n, 1] a, string[n, 1] b, float[n, 1] x) => (float[] y) <
    int64[1] first = {0}, int64[1] second = {1}, int64[2] rows = {-1, 3}, int64[1, 1] zero = {0}
> {
    both = Concat<axis = 1>(a, b)
    left = ai.onnx.ml.ArrayFeatureExtractor(both, first)
    is_gap = ai.onnx.ml.LabelEncoder<keys_strings = ["", "None"], values_int64s = [1, 1], default_int64 = 0>(left)
    gap = Cast<to = 9>(is_gap)
    fill = ai.onnx.ml.LabelEncoder<keys_int64s = [0], values_strings = ["FILL"]>(zero)
    filled = Where(gap, fill, left)
    [hot] wide = ai.onnx.ml.OneHotEncoder<cats_strings = ["red", "é", "other"], zeros = ZEROS>(filled)
    flat = Reshape(wide, rows)
    right = Gather<axis = 1>(both, second)
    rank = ai.onnx.ml.LabelEncoder<keys_strings = ["low", "red"], values_floats = [1., 2.], default_float = 9.>(right)
    y = Concat<axis = 1>(flat, rank, x)
}"""


def table(zeros=1, fill="other"):
    return parse(TABLE.replace("ZEROS", str(zeros)).replace("FILL", fill), ai_onnx_ml=4)


def feeds(a, b, dtype=object):
    columns = {"a": np.array(a, dtype), "b": np.array(b, dtype), "x": np.arange(len(a), dtype=np.float32)}
    return {name: column[:, None] for name, column in columns.items()}


def test_a_table_is_looked_up_in_one_host_call_and_matches_onnx_runtime():
    model = gearline.compile(table())
    assert len(model.program.host_calls) == 1
    rng, words = np.random.default_rng(0), ["red", "é", "other", "", "low", "unknown"]
    for rows, dtype in (1, object), (1, str), (40, str), (40, object), (1, object):
        given = feeds(rng.choice(words, rows), rng.choice(words, rows), dtype)
        assert_same(list(model.run(given).values()), onnxruntime_outputs(table(), given))
    assert model.run(feeds([], []))["y"].shape == (0, 5)


def test_wide_tables_are_joined_before_the_look_up(monkeypatch):
    monkeypatch.setattr(coded_strings, "_MOST_ENTRIES", 3)
    model, given = gearline.compile(table()), feeds(["", "é"], ["red", "?"])
    assert [len(call.outputs) for call in model.program.host_calls] == [1]
    assert_same(list(model.run(given).values()), onnxruntime_outputs(table(), given))


@pytest.mark.parametrize("engines", [["native", "host"], ["host"]], ids="+".join)
@pytest.mark.parametrize(("fed", "named"), [("zebra", "zebra"), ("low", "low"), ("", "missing")])
def test_an_unknown_category_is_named(engines, fed, named):
    model = gearline.compile(table(zeros=0, fill="missing"), engines=engines)
    with pytest.raises(gearline.InvalidInput, match=f"'hot'.*'{named}' is none of the categories"):
        model.run(feeds(["red", fed], ["unknown too", "low"]))
    assert model.run(feeds(["é"], ["low"]))["y"].tolist() == [[0, 1, 0, 1, 0]]


def test_gaps_bytes_and_lists_count_as_their_text():
    model = gearline.compile(table())
    for _ in range(2):
        y = model.run(feeds([None, b"red"], [np.nan, np.str_("low")]) | {"x": [[0], [1]]})["y"]
        assert y.tolist() == [[0, 0, 1, 9, 0], [1, 0, 0, 1, 1]]
        assert model.run({"a": [["é"]], "b": [["red"]], "x": [[5]]})["y"].tolist() == [[0, 1, 0, 2, 5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": np.float32([[1]])}, "'a' must hold strings, but holds float"),
        ({"a": np.array(["red"])}, r"'a' must have shape \[n, 1\], but has \[1\]"),
        ({"b": np.array([["red", "low"]])}, "axis 1 has length 2, not 1"),
        ({"b": np.array([["red"], ["low"]])}, "must be equal"),
        ({"b": np.array([[b"\xff"]])}, "is not UTF-8"),
    ],
)
def test_bad_columns_are_refused_after_good_runs(change, message):
    model, good = gearline.compile(table()), feeds(["red"], ["low"])
    expected = [model.run(good)["y"] for _ in range(2)]
    with pytest.raises(gearline.InvalidInput, match=message):
        model.run(good | change)
    with pytest.raises(gearline.InvalidInput, match="'b' is missing"):
        model.run({"a": good["a"], "c": good["b"], "x": good["x"]})
    assert_same([model.run(good)["y"]] * 2, expected)


def test_strings_that_are_also_returned_or_compared_stay_strings():
    model = parse("""g (string[n] a, string[n] b) => (string[] joined, bool[] known, bool[] same) <string key = {"k"}> {
        joined = Concat<axis = 0>(a, b)
        known = Equal(key, joined)
        same = Equal(a, b)
    }""")
    compiled, given = gearline.compile(model), {"a": np.array(["k", "u"], object), "b": np.array(["v", "u"], object)}
    for _ in range(2):
        assert_same(list(compiled.run(given).values()), onnxruntime_outputs(model, given))
