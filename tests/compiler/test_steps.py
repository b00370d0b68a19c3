"""Steps by themselves. `tests/text` holds them to Transformers' answers."""

import numpy as np
import pytest

import gearline
from gearline.compiler.steps import declare_step
from gearline.fallback.interpreter import interpret
from gearline.onnx_io.importer import ImportOptions, import_model
from gearline.onnx_io.source import read_model
from gearline.passes.rewrite import Settings
from gearline.program import steps
from gearline.system.cpus import host_architecture
from gearline.target import find_target
from gearline.text.decoders import as_one_token
from gearline.text.stepping import Span, Stepper
from tests.support import onnxruntime_outputs, with_weights

DEPTH, POSITIONS = 20, 300  # a head that is no whole number of vectors
_DECODER = """g (int64[batch, sequence] input_ids, int64[batch, sequence] position_ids,
        float[batch, 1, n, 20] past_k, float[batch, 1, n, 20] past_v) => (logits, k, v)
    <int64[1] one = {1}, int64[1] two = {2}> {
    word = Gather(words, input_ids)  place = Gather(places, position_ids)  sum = Add(word, place)
    x = Unsqueeze(sum, one)  new = Tanh(x)  k = Concat<axis = 2>(past_k, x)  v = Concat<axis = 2>(past_v, new)
    MIXING
    y = Squeeze(mixed, one)  logits = MatMul(y, head)
}"""
_ATTENTION = "t = Transpose<perm = [0, 1, 3, 2]>(KEYS)  s = MatMul(x, t)  p = Softmax(s)  mixed = MatMul(p, v)"
TOKENS = np.random.default_rng(1).integers(0, 11, 280).tolist()
# A prompt on scattered pages that passes a block of keys, and two short ones.
SPANS = [
    Span(TOKENS, 0, [3, 9, 0, 1, 10, 2, 8, 6, 5], 2),
    Span(TOKENS[5:8], 0, [7], 1),
    Span(TOKENS[9:10], 0, [4], 1),
]


def decoder(mixing=None):
    rng, shapes = np.random.default_rng(0), {"words": (11, DEPTH), "places": (POSITIONS, DEPTH), "head": (DEPTH, 11)}
    weights = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    return with_weights(_DECODER.replace("MIXING", mixing or _ATTENTION.replace("KEYS", "k")), **weights)


def step(model, cache_type="f32"):
    as_one_token(model, cache_type)
    return model


def stepper_and_pool(model, **options):
    stepper = Stepper({"model": gearline.compile(model, **options)})
    return stepper, np.full((11, stepper.page_bytes), 255, np.uint8)  # NaN, wherever nothing has been stored


def last_logits(tokens):
    """From ONNX Runtime, with a past that NumPy has worked out."""
    model = decoder()
    words, places, _ = (np.frombuffer(x.raw_data, np.float32).reshape(x.dims) for x in model.graph.initializer[-3:])
    past = (words[tokens[:-1]] + places[: len(tokens) - 1])[None, None]
    feeds = {"input_ids": np.array([tokens[-1:]]), "position_ids": np.array([[len(tokens) - 1]])}
    return onnxruntime_outputs(model, feeds | {"past_k": past, "past_v": np.tanh(past)})[0][0, 0]


@pytest.mark.parametrize(
    ("cache_type", "target", "error"),
    [("f32", "host", 1e-6), ("f16", "x86-64-v2", 1e-3), ("int8", "x86-64-v3", 1e-2), ("int8", "host", 1e-2)],
)
def test_the_kernels_and_the_numpy_meaning_give_the_models_logits(cache_type, target, error):
    model, target = step(decoder(), cache_type), target if host_architecture() == "x86_64" else "host"
    stepper, pool = stepper_and_pool(model, target=target, threads=3)
    imported = import_model(read_model(model), ImportOptions())
    graph, feeds = (
        declare_step(imported, cache_type, Settings(find_target(target))).graph,
        stepper.feeds(SPANS, pool * 0),
    )
    (meaning,), got = interpret(graph, [feeds[x.name] for x in graph.inputs]), stepper.run(SPANS, pool)
    want = [last_logits(tokens) for tokens in (TOKENS[:-1], TOKENS, TOKENS[5:8], TOKENS[9:10])]
    np.testing.assert_allclose(got, want, atol=error)
    np.testing.assert_allclose(got, meaning, atol=1e-6)
    again = stepper.run([Span(TOKENS[-1:], len(TOKENS) - 1, SPANS[0].pages, 1)], pool)  # as a step of decoding
    np.testing.assert_array_equal(again[0], got[1])


def test_no_feed_makes_a_step_leave_its_buffers():
    stepper, pool = stepper_and_pool(step(decoder()))
    model, feeds = stepper.models["model"], stepper.feeds(SPANS, pool)
    for wild in 1 << 40, -(1 << 40):
        for name in steps.TOKENS, steps.POSITIONS, steps.WANTED, steps.OWN.slots:
            with pytest.raises(gearline.InvalidInput):
                model.run(feeds | {name: np.full_like(feeds[name], wild)})
        for name in steps.SPANS, steps.OWN.pages, steps.OWN.lengths:  # which are clamped
            assert model.run(feeds | {name: np.full_like(feeds[name], wild)})[steps.LOGITS].shape == (4, 11)


@pytest.mark.parametrize(
    ("mixing", "message"),
    [
        ("mixed = ReduceMean(v, two)", "not the cache of an attention"),
        ("old = Add(k, x)  " + _ATTENTION.replace("KEYS", "old"), "does not keep the keys and values"),
    ],
    ids=["a mean of the past", "keys that change"],
)
def test_a_model_whose_past_is_no_cache_is_refused(mixing, message):
    with pytest.raises(gearline.Unsupported, match=message):
        gearline.compile(step(decoder(mixing)))
