"""Texts that machine code cuts into tokens and counts, beside ONNX Runtime."""

import itertools
import random

import numpy as np
import pytest
from onnx import helper

import gearline
from tests.support import assert_same, interpreted, onnxruntime_outputs, parse

WORDS = ["a", "ab", "abc", "b", "b1", "é", "aé", "#", "a-b", "_"]


def counter(cutting, *, mode="TF", least=1, most=2, skips=0, case="LOWER"):
    model = parse(
        f"""g (string[n, 1] x) => (float[] y) <int64[1] all = {{-1}}> {{
            flat = Reshape(x, all)
            lower = StringNormalizer<case_change_action = "{case}", locale = "C">(flat)
            [cut] tokens = com.microsoft.Tokenizer(lower)
            rows = Flatten(tokens)
            [count] y = TfIdfVectorizer(rows)
        }}""",
        com_microsoft=1,
    )
    grams = [list(itertools.product(WORDS, repeat=n))[:: n * n - n + 1] for n in range(1, most + 1)]
    count = sum(map(len, grams))
    counting = {
        "mode": mode, "min_gram_length": least, "max_gram_length": most, "max_skip_count": skips,
        "ngram_counts": [0, *itertools.accumulate(n * len(each) for n, each in enumerate(grams[:-1], 1))],
        "pool_strings": [word for each in grams for gram in each for word in gram],
        "ngram_indexes": list(range(count))[::-1], "weights": [0.5] * count,
    }  # fmt: skip
    for node, given in (2, {"mark": 0, "mincharnum": 1, "pad_value": "#"} | cutting), (4, counting):
        model.graph.node[node].attribute.extend(itertools.starmap(helper.make_attribute, given.items()))
    return model


def texts(count, most=30):
    rng, parts = random.Random(count), [*WORDS, *WORDS, "A", "zz", *" " * 14, ",", "\n", "\v", "日"]
    return {"x": np.array([["".join(rng.choices(parts, k=rng.randrange(most)))] for _ in range(count)], object)}


@pytest.mark.parametrize(
    ("cutting", "counting"),
    [
        ({"tokenexp": "[a-zA-Z0-9_]+"}, {}),
        ({"tokenexp": r"\b\w\w+\b"}, {"mode": "IDF", "case": "NONE"}),
        ({"tokenexp": r"\b[a-z]{2,}\b"}, {"most": 1}),
        ({"tokenexp": r"\S+", "mincharnum": 2}, {"mode": "TFIDF", "skips": 2}),
        ({"tokenexp": "."}, {"least": 2, "most": 3, "skips": 1}),
        ({"separators": [" ", ",", "\n", "\\-"]}, {"most": 3}),
        ({"separators": [r"[^a-z]+"], "mincharnum": 2, "pad_value": ""}, {}),
    ],
)
def test_machine_code_counts_as_onnx_runtime_does(cutting, counting):
    source = counter(cutting, **counting)
    model = gearline.compile(source)
    assert model.info.host_nodes == ("cut",)
    for given in texts(1), texts(7), texts(7, most=1), texts(3, most=4000), texts(300):
        assert_same(list(model.run(given).values()), onnxruntime_outputs(source, given))
    expected = onnxruntime_outputs(source, texts(7))
    assert expected[0].any()
    assert_same(interpreted(source, texts(7)), expected)
    assert_same(list(gearline.compile(source, engines=["host"]).run(texts(7)).values()), expected)


@pytest.mark.parametrize("cutting", [{"tokenexp": "a|ab"}, {"separators": ["b "]}, {"tokenexp": "[a-z]+", "mark": 1}])
def test_other_tokenizers_stay_on_the_host(cutting):
    model = gearline.compile(source := counter(cutting))
    assert "count" in model.info.host_nodes
    assert len(model.program.host_calls) == 1
    assert_same(list(model.run(texts(7)).values()), onnxruntime_outputs(source, texts(7)))


def test_no_texts_count_as_one_empty_text_after_a_normalizer():
    source, nothing = counter({"tokenexp": r"\w+"}), {"x": np.empty((0, 1), object)}
    assert_same(
        *(list(gearline.compile(source, engines=each).run(nothing).values()) for each in (["native", "host"], ["host"]))
    )
