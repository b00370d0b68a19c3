import functools

import numpy as np
import pytest

import gearline
from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import codes, floats
from tests.support import assert_same, one_node, onnxruntime_outputs, run

MICROSOFT = {"domain": "com.microsoft"}
agrees = functools.partial(neural.agrees, **MICROSOFT, tolerance=5e-5)
EXPERTS, WIDTH, INNER = 5, 64, 32
X, LOGITS = floats(2, 3, WIDTH), floats(6, EXPERTS)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.8}
ACTIVATIONS = [{}, *({"activation_type": name} for name in ("gelu", "silu", "identity")), SWIGLU, CLAMPED]


def layers(attributes):
    """The outputs and inputs of fc1 and of fc2."""
    return (INNER * (1 + ("swiglu_fusion" in attributes)), WIDTH), (WIDTH, INNER)


def dense(attributes, *, biased=True):
    pairs = [(floats(EXPERTS, *shape, scale=0.2), floats(EXPERTS, shape[0])) for shape in layers(attributes)]
    return [x for weights, bias in pairs for x in (weights, bias if biased else None)]


def quantised(attributes, *, with_zeros=False):
    bits, block = attributes.get("expert_weight_bits", 4), attributes.get("block_size")
    inputs, zeros = [], []
    for outputs, depth in layers(attributes):
        each = (outputs, depth // block) if block else (outputs,)
        scales = floats(EXPERTS, *each, scale=0.5 / 2**bits)
        inputs += codes(EXPERTS, outputs, depth * bits // 8), scales, floats(EXPERTS, outputs)
        zeros.append(codes(EXPERTS, *each[:-1], -(-each[-1] * bits // 8)) if with_zeros else None)
    return [*inputs, None, None, None, *zeros, None]


@pytest.mark.parametrize("attributes", ACTIVATIONS)
def test_activations(attributes):
    agrees("MoE", X, LOGITS, *dense(attributes), constants=range(2, 6), k=2, **attributes)
    agrees("QMoE", X, LOGITS, *quantised(attributes), constants=range(2, 8), k=2, **attributes)


@pytest.mark.parametrize(
    "attributes", [{}, {"k": EXPERTS}, {"k": 3, "normalize_routing_weights": 1}, {"k": 2, "use_sparse_mixer": 1}]
)
@pytest.mark.parametrize("logits", [LOGITS, np.rint(LOGITS)], ids=["distinct", "ties"])
def test_routing(attributes, logits):
    agrees("MoE", X, logits, *dense({}, biased=False), constants=range(2, 6), **attributes)
    for router_weights in (None, floats(EXPERTS, 6).T + 1):
        agrees("QMoE", X, logits, *quantised({}), router_weights, constants=range(2, 8), **attributes)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("blocks", [{}, {"block_size": 16}])
@pytest.mark.parametrize("with_zeros", [False, True])
def test_forms_of_codes(bits, blocks, with_zeros):
    attributes = CLAMPED | blocks | {"expert_weight_bits": bits, "k": 2}
    inputs = X, LOGITS, *quantised(attributes, with_zeros=with_zeros)
    # Given constant weights, ONNX Runtime rounds some experts' inputs to int8.
    expected = onnxruntime_outputs(*one_node("QMoE", *inputs, **MICROSOFT, **attributes))
    agrees("QMoE", *inputs, constants=range(2, 14), expected=expected, **attributes)


def test_float16():
    inputs = [np.float16(x) if x is not None and x.dtype == np.float32 else x for x in (X, LOGITS, *quantised(SWIGLU))]
    agrees("QMoE", *inputs, constants=range(2, 8), k=2, tolerance=5e-3, **SWIGLU)


def test_weights_may_be_inputs_and_have_the_older_shape():
    first, first_bias, second, _ = dense({})
    older = first.reshape(EXPERTS, WIDTH, INNER), first_bias, second.reshape(EXPERTS, INNER, WIDTH)
    for symbolic in (False, True):
        agrees("MoE", X, LOGITS, *older, symbolic=symbolic, k=2)


def test_any_number_of_tokens_and_weights_that_stay_in_blocks():
    attributes = SWIGLU | {"block_size": 32, "k": 2}
    inputs = X[0], LOGITS[:3], *quantised(attributes)
    model, _ = one_node("QMoE", *inputs, constants=range(2, 8), symbolic=True, **MICROSOFT, **attributes)
    with gearline.compile(model, engines=["native"]) as compiled:
        assert compiled.info.weight_bytes < 1.5 * EXPERTS * 3 * INNER * WIDTH
        for tokens in (1, 50, 2):
            feeds = {"x0": floats(tokens, WIDTH), "x1": floats(tokens, EXPERTS)}
            assert_same(list(compiled.run(feeds).values()), onnxruntime_outputs(model, feeds), 5e-5, 5e-5)
        assert compiled.run({"x0": floats(0, WIDTH), "x1": floats(0, EXPERTS)})["y0"].shape == (0, WIDTH)


@pytest.mark.parametrize(
    "attributes",
    [
        {"top_k": 3},
        {"top_k": 3, "n_group": 4, "topk_group": 2},
        {"top_k": 5, "n_group": 4, "group_topk": 9, "router_sentinel": -7.0},
    ],
)
@pytest.mark.parametrize("logits", [floats(2, 5, 12), np.float16(np.rint(floats(9, 12)))])
def test_group_router(attributes, logits):
    bias = floats(12, scale=0.2) * (logits.ndim == 3)
    agrees("MoEGroupRouter", logits, bias, constants=[1], tolerance=1e-3, **attributes)


@pytest.mark.parametrize("projection", [None, floats(256, 256, scale=0.1)])
def test_group_router_gives_all_scores(projection):
    model, feeds = one_node("MoEGroupRouter", floats(3, 256), floats(256), projection, outputs=3, top_k=2, **MICROSOFT)
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    assert_same(run(model, feeds), onnxruntime_outputs(model, feeds), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("quant_type", "fp4"),
        ("weights_prepacked", 1),
        ("swiglu_fusion", 2),
        ("swiglu_limit_after_activation", 1),
    ],
)
def test_what_is_not_supported_is_named(name, value):
    model, _ = one_node("QMoE", X, LOGITS, *quantised(SWIGLU), **MICROSOFT, **SWIGLU | {name: value})
    with pytest.raises(gearline.Unsupported, match=name):
        gearline.compile(model)


def test_bad_nodes():
    neural.refused("k must be at most", "MoE", X, LOGITS, *dense({}), k=6, **MICROSOFT)
    neural.refused("router_probs", "MoE", X, LOGITS[:5], *dense({}), **MICROSOFT)
    neural.refused("cannot be reshaped", "MoE", X, LOGITS, *dense({}), **MICROSOFT, **SWIGLU)
