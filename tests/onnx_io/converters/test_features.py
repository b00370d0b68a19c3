import numpy as np
import pytest

import gearline
from tests.onnx_io.converters.classical import floats, ml_node, numbers
from tests.support import check, onnxruntime_outputs, run

X = numbers(19, 3)
CODES = np.random.default_rng(0).integers(-3, 12, (19, 3))
GAPS = np.where(CODES > 7, np.nan, CODES).astype(np.float32)
WORDS = np.array([["a", "ü"], ["", "other"]], object)


@pytest.mark.parametrize("x", [X, X[0], np.float64(X), CODES])
@pytest.mark.parametrize("count", [1, 3])
def test_scaler(x, count):
    check(*ml_node("Scaler", x, offset=floats(count), scale=floats(count, 2)))


@pytest.mark.parametrize("x", [np.vstack([X, np.zeros_like(X[:1]), -abs(X)]), CODES[0], GAPS])
@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(x, norm):
    check(*ml_node("Normalizer", x, norm=norm))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Binarizer", [np.float32(CODES)], {"threshold": 2.0}),
        ("Imputer", [GAPS], {"imputed_value_floats": floats(3), "replaced_value_float": np.nan}),
        ("Imputer", [GAPS], {"imputed_value_floats": [0.5]}),
        ("Imputer", [CODES], {"imputed_value_int64s": [7, 8, 1 << 60], "replaced_value_int64": 1}),
        ("ArrayFeatureExtractor", [X, np.int64([2, 0, 2, 1])], {}),
        ("ArrayFeatureExtractor", [CODES[0], np.int64([[2], [0]])], {}),
        ("FeatureVectorizer", [CODES, CODES + 1, CODES + 2], {"inputdimensions": [3, 2, 5]}),
        ("OneHotEncoder", [CODES], {"cats_int64s": [4, 0, -2]}),
        ("OneHotEncoder", [GAPS + np.float32(0.5)], {"cats_int64s": [4, 0, -2]}),
        ("OneHotEncoder", [CODES % 2], {"cats_int64s": [1, 0], "zeros": 0}),
        ("LabelEncoder", [CODES], {"keys_int64s": [9, -1, 4, 0, 5], "values_floats": floats(5), "default_float": 7.0}),
        ("LabelEncoder", [CODES], {"keys_int64s": [4], "values_int64s": [1 << 60]}),
        ("LabelEncoder", [CODES], {"keys_int64s": [4, 2, 4], "values_int64s": [1, 2, 3]}),
        ("LabelEncoder", [GAPS], {"keys_floats": [3.0, np.nan, -0.0], "values_int64s": [1, 2, 3], "version": 4}),
    ],
)
def test_numbers(op_type, inputs, attributes):
    check(*ml_node(op_type, *inputs, **attributes))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("OneHotEncoder", [WORDS], {"cats_strings": ["ü", "", "a"]}),
        ("LabelEncoder", [WORDS], {"keys_strings": ["ü", "a"], "values_int64s": [5, 6]}),
        ("LabelEncoder", [WORDS], {"classes_strings": ["ü", "a"], "default_int64": 9, "version": 1}),
        ("LabelEncoder", [GAPS], {"keys_floats": [np.nan, 1.0], "values_strings": ["x", "y"], "version": 4}),
        ("CategoryMapper", [CODES], {"cats_int64s": [4, 0], "cats_strings": ["x", "y"], "default_string": "z"}),
        ("ArrayFeatureExtractor", [WORDS, np.int64([1])], {}),
    ],
)
def test_strings(op_type, inputs, attributes):
    check(*ml_node(op_type, *inputs, **attributes), engines=["native", "host"])


def test_zip_map():
    model, feeds = ml_node("ZipMap", X, classlabels_strings=["a", "b", "c"])
    assert run(model, feeds, engines=["native", "host"]) == onnxruntime_outputs(model, feeds)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("OneHotEncoder", [np.int64([1, 5, 6])], {"cats_int64s": [1], "zeros": 0}, "but [56] is not"),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["a"], "zeros": 0}, "none of the categories"),
        ("ArrayFeatureExtractor", [X, np.int64([3])], {}, "index 3 is out of range"),
        ("Scaler", [X], {"offset": floats(2), "scale": floats(2), "symbolic": True}, "numbers of features"),
        ("ZipMap", [X], {"classlabels_int64s": [1, 2]}, "each of 2 labels"),
    ],
)
def test_bad_input_fails_the_run(op_type, inputs, attributes, message):
    with pytest.raises(gearline.InvalidInput, match=message):
        run(*ml_node(op_type, *inputs, **attributes), engines=["native", "host"])
