import numpy as np
import pytest

from tests.onnx_io.converters.neural import agrees, floats, ints, refused


def test_grouped_causal_attention_with_a_past():
    past = floats(2, 2, 3, 4)
    inputs = floats(2, 5, 16), floats(2, 5, 8), -floats(2, 5, 8), floats(5, 8), past, past + 1
    agrees("Attention", *inputs, outputs=3, q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=2.0, opset=23)


@pytest.mark.parametrize("mask", [np.array([[False, False], [False, True]]), np.float32([[-np.inf] * 2, [-np.inf, 0]])])
def test_a_query_that_sees_nothing_gives_zeros(mask):
    x = floats(1, 1, 2, 4)
    agrees("Attention", x, x, x, mask, opset=23, expected=[x * np.float32([[0], [1]])])


def test_a_short_mask_hides_the_other_keys():
    x = floats(1, 1, 3, 4)
    agrees("Attention", x, x, x, np.ones((3, 1), bool), opset=24, expected=[x[:, :, [0, 0, 0]]])


@pytest.mark.parametrize("interleaved", [0, 1])
def test_partial_rotary_embedding(interleaved):
    inputs = floats(2, 3, 16), np.cos(floats(9, 2)), np.sin(floats(9, 2)), ints([0, 4, 8], [3, 2, 1])
    agrees("RotaryEmbedding", *inputs, num_heads=2, rotary_embedding_dim=4, interleaved=interleaved, opset=23)


@pytest.mark.parametrize("tokens", [0, 4])
def test_linear_attention_is_causal_attention_without_softmax(tokens):
    q, k, v = floats(2, tokens, 3), floats(2, tokens, 3) + 1, floats(2, tokens, 5)
    expected = [np.tril(q @ k.swapaxes(1, 2)) @ v, (k.swapaxes(1, 2) @ v)[:, None]]
    node = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear", "scale": 1.0}
    agrees("LinearAttention", q, k, v, outputs=2, opset=29, expected=expected, **node)


def test_bad_attention():
    x = floats(1, 3, 2, 4)
    refused("multiple of 2", "Attention", x, x[:, :2], x[:, :2], opset=23)
    refused("number of heads", "Attention", x[0], x[0], x[0], opset=23)
    refused("needs decay", "LinearAttention", x[0], x[0], x[0], q_num_heads=1, kv_num_heads=1, opset=29)
