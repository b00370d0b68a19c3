import functools

import numpy as np
import pytest

import gearline
from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import codes, floats, ints
from tests.support import assert_same, one_node, onnxruntime_outputs, run

agrees = functools.partial(neural.agrees, domain="com.microsoft")


@pytest.mark.parametrize("size", [1, 2, 3, 12, 13, 14])
def test_ngram_repeat_block(size):
    agrees("NGramRepeatBlock", codes(5, 12, dtype=np.int64) % 3, floats(5, 6), ngram_size=size)


@pytest.mark.parametrize("sizes", [{}, {"min_ngram_size": 2, "max_ngram_size": 4}])
@pytest.mark.parametrize("predicts", [False, True])
def test_bifurcation_detector(sizes, predicts):
    random, compiled = np.random.default_rng(0), None
    for _ in range(60):
        source, tokens = (random.integers(0, 3, random.integers(1, most)) for most in (9, 5))
        start = random.integers(0, len(source) + 1)
        predicted = np.where(random.random(len(source) + 1 - start) < 0.8, [*source[start:], 0], 1)
        inputs = source, tokens, ints(start), *[predicted] * predicts
        model, feeds = one_node(
            "BifurcationDetector", *inputs, domain="com.microsoft", outputs=2, symbolic=True, **sizes
        )
        compiled = compiled or gearline.compile(model, engines=["native"], threads=1)
        assert_same(list(compiled.run(feeds).values()), onnxruntime_outputs(model, feeds))


@pytest.mark.parametrize("sizes", [{}, {"embedding_size": 4, "conv_window_size": 2, "char_embedding_size": 3}])
def test_word_conv_embedding(sizes):
    words = np.int32([[1, 2, 3, 4, 5], [4, 0, 0, 0, 0], [2, 5, 1, 0, 0], [3, 0, 2, 1, 0], [0, 0, 0, 0, 0]])
    inputs = floats(4, 1, 2, 3), floats(4), floats(6, 3)
    agrees("WordConvEmbedding", words[:4], *inputs, constants=[1, 2, 3], **sizes)
    (y,) = run(*one_node("WordConvEmbedding", words, *inputs, domain="com.microsoft", **sizes))
    assert not y[4].any()
