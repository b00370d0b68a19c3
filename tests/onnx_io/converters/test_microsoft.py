import functools

import numpy as np
import pytest

import gearline
from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import codes, floats, ints
from tests.support import check, one_node, run

agrees = functools.partial(neural.agrees, domain="com.microsoft")
X, VECTOR = floats(2, 3, 16), floats(16)
COS, SIN = np.cos(floats(12, 8)), np.sin(floats(12, 8))


def int32(*items):
    return ints(*items, dtype=np.int32)


def test_activations():
    agrees("Gelu", X)
    agrees("BiasGelu", X, VECTOR)
    agrees("FastGelu", X, VECTOR)
    agrees("QuickGelu", X, alpha=1.3)


def test_fused_products():
    agrees("FusedMatMul", floats(4, 2, 3), floats(2, 5, 4), transA=1, transBatchA=1, transB=1, alpha=0.5)
    inputs = floats(1, 2, 4, 4), floats(3, 2, 2, 2), floats(3), floats(1, 3, 3, 3)
    agrees("FusedConv", *inputs, constants=[1, 2], activation="Clip", activation_params=[-1.0, 2.0])


def test_transpose_matmul():
    agrees("TransposeMatMul", floats(2, 4, 3), floats(5, 4), transA=1, transB=1, alpha=0.5)


@pytest.mark.parametrize("activation", ["HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"])
def test_fused_conv(activation):
    numbers = {"activation_params": {"HardSigmoid": [0.3, 0.4], "LeakyRelu": [0.3]}.get(activation)}
    placement = {"group": 2, "pads": [1, 0, 0, 1], "strides": [2, 1], "dilations": [1, 2]}
    inputs = floats(1, 4, 5, 5), floats(2, 2, 2, 2)
    agrees("FusedConv", *inputs, constants=[1], activation=activation, **numbers, **placement)


@pytest.mark.parametrize(
    "activation",
    [
        "Celu",
        "Elu",
        "HardSigmoid",
        "LeakyRelu",
        "ParametricSoftplus",
        "Relu",
        "ScaledTanh",
        "Selu",
        "Sigmoid",
        "Softplus",
        "Softsign",
        "Tanh",
        "ThresholdedRelu",
    ],
)
def test_fused_gemm(activation):
    numbers = {"activation_alpha": 0.3, "activation_beta": 0.6, "activation_gamma": 1.5, "alpha": 0.5, "beta": 2.0}
    flip = len(activation) % 2
    inputs = floats(4, 4), floats(4, 4)[::-1], floats(4) if activation < "S" else None
    agrees("FusedGemm", *inputs, activation=activation, transA=flip, transB=1 - flip, **numbers)


def test_norms():
    agrees("SkipLayerNormalization", X, X[0] * 2, VECTOR, -VECTOR, VECTOR + 1)
    agrees("SkipSimplifiedLayerNormalization", X, X + 1, VECTOR, -VECTOR, epsilon=0.1)
    neural.agrees("SimplifiedLayerNormalization", X, X[0], axis=1)


def test_embed_layer_norm():
    ids, mask = int32([1, 4, 2], [0, 3, 3]), int32([1, 1, 1], [1, 0, 0])
    inputs = ids, ids % 2, floats(5, 16), floats(4, 16), floats(2, 16), VECTOR, -VECTOR, mask
    agrees("EmbedLayerNormalization", *inputs, outputs=3, constants=range(2, 7))


@pytest.mark.parametrize("mask", [int32(5, 3), int32(5, 4, 1, 0), int32([1, 1, 0, 1, 1], [1, 0, 1, 1, 0])])
def test_attention(mask):
    inputs = X, floats(16, 24, scale=0.3), floats(24), mask, floats(2, 2, 2, 2, 4)
    agrees("Attention", *inputs, outputs=2, constants=[1, 2], num_heads=2, unidirectional=1)


def test_multi_head_attention():
    past, mask = floats(2, 2, 2, 8), int32([1, 1, 0, 1, 1], [1, 0, 1, 1, 0])
    inputs = X, X + 1, -X, floats(48), mask, floats(1, 2, 3, 5), past, -past
    agrees("MultiHeadAttention", *inputs, outputs=3, num_heads=2, unidirectional=1)
    agrees("MultiHeadAttention", X, past, -past, num_heads=2, scale=0.5)


def test_rotary_embedding():
    agrees("RotaryEmbedding", floats(2, 3, 32), ints(4), COS, SIN, constants=[2, 3])
    agrees("RotaryEmbedding", floats(1, 2, 3, 16), ints([5, 0, 2]), COS, SIN, constants=[2, 3], interleaved=1)


@pytest.mark.parametrize("layout", [0, 1])
def test_multimodal_rotary_embedding(layout):
    positions, sections = codes(3, 2, 3, dtype=np.int64) % 12, {"mrope_section": [4, 3, 1], "mrope_layout": layout}
    agrees("MRotaryEmbedding", floats(2, 3, 32), positions, COS, SIN, num_heads=2, scale=0.5, **sections)
    partial = {"num_heads": 2, "rotary_embedding_dim": 16, "interleaved": 1, "is_packed_batching": 1}
    agrees("MRotaryEmbedding", floats(2, 2, 3, 20), positions, COS, SIN, **partial, **sections)


def with_scores(op_type, *inputs, **attributes):
    """Checks all four outputs. ONNX Runtime cannot infer the type of the last."""
    model, feeds = one_node(op_type, *inputs, domain="com.microsoft", symbolic=True, outputs=4, **attributes)
    model.graph.output[3].type.tensor_type.elem_type = 1
    check(model, feeds, atol=1e-5)


def test_multi_head_attention_shows_its_scores():
    with_scores(
        "MultiHeadAttention", X, -X, X[::-1], None, int32([1, 1, 0], [0, 1, 1]), floats(1, 2, 3, 3), num_heads=2
    )
    with_scores("MultiHeadAttention", X, -X, X[::-1], num_heads=2, unidirectional=1)


STEP, BUFFER, BEAMS = floats(4, 1, 16), floats(4, 2, 6, 8), codes(2, 2, 6, dtype=np.int32) % 2


@pytest.mark.parametrize(("new", "length"), [(1, 3), (2, 0), (2, 3), (1, 0)])
def test_multi_head_attention_with_a_shared_buffer(new, length):
    x = floats(4, new, 16)
    inputs = x, -x, x[::-1], None, None, None, BUFFER, -BUFFER, int32(length)
    agrees("MultiHeadAttention", *inputs, outputs=3, num_heads=2, unidirectional=1)


def test_multi_head_attention_with_beams():
    inputs = STEP, -STEP, STEP[::-1], floats(48), None, floats(1, 2, 1, 4), BUFFER, -BUFFER, int32(3), BEAMS
    with_scores("MultiHeadAttention", *inputs, num_heads=2, unidirectional=1)


@pytest.mark.parametrize("beams", [(None, None), (int32(2), BEAMS)])
def test_decoder_masked_self_attention(beams):
    mask = np.int32(codes(4, 4) % 3 > 0) | int32(0, 0, 0, 1)
    inputs = STEP, -STEP, STEP[::-1], mask, floats(1, 2, 1, 4), BUFFER, -BUFFER, int32(3), *beams, floats(48)
    agrees("DecoderMaskedMultiHeadAttention", *inputs, outputs=3, num_heads=2, past_present_share_buffer=1, scale=0.2)


def test_decoder_masked_cross_attention():
    inputs = STEP, BUFFER, -BUFFER, np.int32(codes(4, 6) % 3 > 0), *[None] * 6, floats(48)
    agrees("DecoderMaskedMultiHeadAttention", *inputs, num_heads=2, mask_filter_value=-3.0)


@pytest.mark.parametrize(
    ("length", "beams", "message"), [(6, BEAMS, "room for 7 rows"), (3, 2 * BEAMS, "beam 2 is out")]
)
def test_bad_places_in_a_shared_buffer(length, beams, message):
    inputs = STEP, STEP, STEP, None, None, None, BUFFER, BUFFER, int32(length), beams
    with pytest.raises(gearline.InvalidInput, match=message):
        run(*one_node("MultiHeadAttention", *inputs, domain="com.microsoft", num_heads=2))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("queries", [1, 3])
def test_the_last_causal_query_sees_all_keys(queries, symbolic):
    keys = floats(1, 2, 5, 8)
    agrees("MultiHeadAttention", floats(1, queries, 16), keys, -keys, num_heads=2, unidirectional=1, symbolic=symbolic)


def test_rotary_embedding_ignores_its_scale():
    agrees("RotaryEmbedding", floats(2, 3, 32), ints(4), COS, SIN, constants=[2, 3], scale=0.5, is_packed_batching=1)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("RotaryEmbedding", (floats(1, 2, 32), ints([-1, 0]), COS, SIN), {}),
        ("RotaryEmbedding", (floats(1, 2, 32), ints(-1), COS, SIN), {}),
        ("RotaryEmbedding", (floats(1, 1, 2, 16), COS, SIN, ints([0, -1])), {"domain": "", "opset": 23}),
        ("EmbedLayerNormalization", (int32([0, -1]), None, X[0], X[1], None, VECTOR, VECTOR), {}),
    ],
)
def test_negative_positions_do_not_count_from_the_end(op_type, inputs, attributes):
    with pytest.raises(gearline.InvalidInput, match=r"'node'.* -1 is negative"):
        run(*one_node(op_type, *inputs, **{"domain": "com.microsoft", **attributes}))
