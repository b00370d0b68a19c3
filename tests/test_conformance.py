"""The operator tests that come with ONNX. Each must pass with the host engine forbidden, unless it is listed here."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import gearline
from tests.support import assert_same, run

LISTS_ARE_FOR = "1.24"  # later releases of onnx add cases, and change some

# Patterns for the names of cases, with the reasons. One that passes after all fails the test, so these stay exact.
NEED_THE_HOST = {
    r"tfidfvectorizer_.*|image_decoder_.*": "the operator has no native form",
    r"equal_string.*|regex_full_match_.*|string_(concat|split).*|strnormalizer_.*": "strings",
    r"ai_onnx_ml_label_encoder_.*": "its keys are strings",
    r"if_(seq|opt)|split_to_sequence_.*": "an output is a sequence or an optional",
    r"loop13_seq|loop16_seq_none|sequence_(map|insert)_.*": "a sequence whose length only a run knows",
    r"optional_get_element_optional_.*|optional_has_element_(tensor|optional|empty_optional)_input": "optional inputs",
}
KNOWN_FAILURES = {
    r"bernoulli.*|training_dropout(_default)?(_mask)?": "it expects the numbers of NumPy's random generator",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts what ceil_mode adds beyond the padding, which ONNX Runtime does not either"
    ),
    r"dft_inverse(_opset19)?": "where the exact result is 0, it expects the rounding errors of NumPy's float32 FFT",
    r"logsoftmax_small_log_probability_float(32|64)_.*_expanded(_ver18)?": (
        "it expects the logarithm of 1 + tiny, which the expanded graph rounds to 1"
    ),
}

pytestmark = pytest.mark.skipif(not onnx.__version__.startswith(LISTS_ARE_FOR), reason="another release of onnx")

with warnings.catch_warnings(action="ignore"):
    CASES = {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def reason_in(table, name):
    return next((reason for pattern, reason in table.items() if re.fullmatch(pattern, name)), None)


def as_value(x):
    if isinstance(x, list):
        return [as_value(item) for item in x]
    if x is None:
        return None
    array = onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
    return array.astype(object) if array.dtype.kind in "US" else array


def parameter(name):
    reason = reason_in(KNOWN_FAILURES, name)
    return pytest.param(name, marks=[pytest.mark.xfail(reason=reason, strict=True)] if reason else [])


@pytest.mark.parametrize("name", [parameter(name) for name in CASES])
def test_case(name):
    case, engines = CASES[name], ["native"]
    if reason_in(NEED_THE_HOST, name):
        assert not gearline.check(case.model, engines=engines).ok, "it no longer needs the host"
        engines.append("host")
    for inputs, outputs in case.data_sets:
        feeds = {port.name: as_value(x) for port, x in zip(case.model.graph.input, inputs, strict=False)}
        for got, want in zip(run(case.model, feeds, engines=engines), as_value(list(outputs)), strict=True):
            # ONNX's own runner allows bfloat16 two units in the last place.
            narrow = isinstance(want, np.ndarray) and want.dtype.name == "bfloat16"
            assert_same(got, want, max(case.rtol, 2**-6) if narrow else case.rtol, case.atol)


@pytest.mark.parametrize("pattern", [*NEED_THE_HOST, *KNOWN_FAILURES])
def test_each_listed_pattern_matches_a_case(pattern):
    assert any(re.fullmatch(pattern, name) for name in CASES)
