import functools

import numpy as np
import pytest

import gearline
from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import floats, ints
from tests.support import one_node, run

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


def grouped(batch, new, past, lengths, *, packed=False):
    q, k, cache = floats(batch, new, 64), floats(batch, new, 32), floats(batch, 2, past, 16)
    qkv = (np.concatenate([q, k, -k], 2), None, None) if packed else (q, k, -k)
    return *qkv, cache, cache + 1, int32(*lengths) - 1, np.int32(max(lengths)), COS, SIN


HEADS = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3, "constants": [7, 8]}


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (grouped(2, 4, 0, [4, 4], packed=True), {"local_window_size": 2, "softcap": 2.0}),
        (grouped(2, 1, 5, [6, 3]), {"rotary_interleaved": 1}),
        (grouped(1, 3, 4, [7]), {"smooth_softmax": 1}),
    ],
    ids=["prompt", "decode", "chunk"],
)
def test_group_query_attention(inputs, attributes):
    agrees("GroupQueryAttention", *inputs, **HEADS, **attributes)


def test_a_sequence_longer_than_the_total_is_an_error():
    inputs = list(grouped(1, 1, 3, [4]))
    inputs[5] = int32(9)
    with pytest.raises(gearline.InvalidInput, match="9 is out of range"):
        run(*one_node("GroupQueryAttention", *inputs, domain="com.microsoft", **HEADS))


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_lone_causal_query_sees_all_keys(symbolic):
    keys = floats(1, 2, 5, 8)
    agrees("MultiHeadAttention", floats(1, 1, 16), keys, -keys, num_heads=2, unidirectional=1, symbolic=symbolic)


def test_rotary_embedding_ignores_its_scale():
    agrees("RotaryEmbedding", floats(2, 3, 32), ints(4), COS, SIN, constants=[2, 3], scale=0.5)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("RotaryEmbedding", (floats(1, 2, 32), ints([-1, 0]), COS, SIN), {}),
        ("RotaryEmbedding", (floats(1, 2, 32), ints(-1), COS, SIN), {}),
        ("RotaryEmbedding", (floats(1, 1, 2, 16), COS, SIN, ints([0, -1])), {"domain": "", "opset": 23}),
        ("GroupQueryAttention", grouped(2, 1, 5, [6, 0]), HEADS),
        ("EmbedLayerNormalization", (int32([0, -1]), None, X[0], X[1], None, VECTOR, VECTOR), {}),
    ],
)
def test_negative_positions_do_not_count_from_the_end(op_type, inputs, attributes):
    with pytest.raises(gearline.InvalidInput, match=r"'node'.* -1 is negative"):
        run(*one_node(op_type, *inputs, **{"domain": "com.microsoft", **attributes}))
