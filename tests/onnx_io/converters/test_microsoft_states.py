import functools

import numpy as np
import pytest

import gearline
from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import floats
from tests.support import one_node, run

agrees = functools.partial(neural.agrees, domain="com.microsoft")

OFFSETS = np.int32([0, 5, 6, 8])


@pytest.mark.parametrize("attributes", [{}, {"activation": "silu", "dilation": 2}])
def test_causal_conv(attributes):
    w, kept = floats(6, 1, 3), 2 * attributes.get("dilation", 1)
    agrees("CausalConvWithState", floats(2, 6, 3), w, outputs=2, **attributes)
    agrees("CausalConvWithState", floats(2, 6, 3), w, floats(6), floats(2, 6, kept), outputs=2, **attributes)
    inputs = floats(2, 5, 2, 3), w, None, floats(2, kept, 2, 3)
    agrees("CausalConvWithState", *inputs, outputs=2, channels_last=1, **attributes)


def test_varlen_causal_conv():
    x, w = floats(8, 6), floats(6, 1, 3)
    agrees("VarlenCausalConvWithState", x, w, OFFSETS, None, floats(3, 6, 2), outputs=2)
    inputs = x, w, OFFSETS, floats(6), floats(3, 6, 4), np.int32([9, 2, -1])
    agrees("VarlenCausalConvWithState", *inputs, outputs=3, activation="swish", dilation=2, state_update_capacity=3)


@pytest.mark.parametrize("offsets", [[1, 5, 6, 8], [0, 5, 6, 7], [0, 6, 5, 8], [0, 9, 9, 8]])
def test_offsets_must_cover_the_tokens(offsets):
    inputs = floats(8, 6), floats(6, 1, 3), np.int32(offsets), None, floats(3, 6, 2)
    with pytest.raises(gearline.InvalidInput, match="must rise from 0 to the number of tokens, 8"):
        run(*one_node("VarlenCausalConvWithState", *inputs, domain="com.microsoft", outputs=2))


@pytest.mark.parametrize(
    ("rule", "heads", "decays", "rates"),
    [
        ("linear", (2, 2, 2), 2, 2),
        ("gated", (4, 2, 2), 6, 0),
        ("delta", (2, 4, 4), 0, 1),
        ("gated_delta", (2, 2, 4), 4, 4),
    ],
)
def test_linear_attention(rule, heads, decays, rates):
    queries, keys, states = heads
    inputs = [floats(2, 4, 3 * queries), floats(2, 4, 3 * keys, scale=0.4), floats(2, 4, 5 * states)]
    inputs += [floats(2, states, 3, 5) if rates else None]
    inputs += [-abs(floats(2, 4, decays)) if decays else None, abs(floats(2, 4, rates)) if rates else None]
    attributes = {"q_num_heads": queries, "kv_num_heads": states, "update_rule": rule, "scale": 0.5 * bool(decays)}
    agrees("LinearAttention", *inputs, outputs=2, **attributes)


Q, K, V, STATE = floats(8, 2, 3), floats(8, 2, 3, scale=0.4)[::-1], floats(8, 4, 5), floats(3, 4, 5, 3)
DECAY, BETA = -abs(floats(8, 4)), abs(floats(8, 4))[::-1]
PACKED = np.concatenate([x.reshape(8, -1) for x in (Q, K, V)], 1)


def paired(*arrays):
    return [x if x is None else x.reshape(2, 4, *x.shape[1:]) for x in arrays]


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ([Q, K, V, OFFSETS, DECAY, BETA, STATE], {}),
        ([Q, K, V, np.int32([0, 3, 3, 8])], {"update_rule": "linear", "scale": 0.3}),
        ([PACKED, None, None, None, None, BETA, STATE[:2]], {"update_rule": "delta", "qk_l2_norm": 1}),
        (paired(Q, K, V, None, -abs(floats(8, 4, 3))), {"update_rule": "gated"}),
        (
            [*paired(PACKED, None, None, None, DECAY, BETA), STATE[:2], floats(4), floats(4) + 1],
            {"gate_activation": "softplus", "beta_activation": "sigmoid"},
        ),
        (
            [Q, K, V, OFFSETS, floats(8, 4, 3), BETA, STATE, floats(4), floats(12), np.int32([9, 2, 1])],
            {"gate_activation": "kda", "gate_lower_bound": -2.0, "qk_l2_norm": 1, "state_update_capacity": 3},
        ),
        (
            [Q, K, V, OFFSETS, None, BETA, None, None, None, np.int32([2, 0, 2]), np.int32([1])],
            {"update_rule": "delta", "state_update_capacity": 6},
        ),
        ([Q, K, V, OFFSETS, DECAY, BETA, None, None, None, OFFSETS[1:], np.int32([0])], {"state_update_capacity": 1}),
    ],
)
def test_gated_delta_net(inputs, attributes):
    agrees("GatedDeltaNet", *inputs, outputs=3, symbolic=False, **attributes)


def test_gated_delta_net_with_symbolic_dims():
    agrees("GatedDeltaNet", Q, K, V, OFFSETS, DECAY, BETA, STATE, outputs=2)
