import functools

import numpy as np
import pytest

from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import floats

agrees = functools.partial(neural.agrees, domain="com.microsoft")

X, STREAMS = floats(2, 3, 8), floats(2, 3, 4, 5)


def test_scaled_silu():
    agrees("ScaledSiLU", X, alpha=0.7)
    agrees("ScaledSiLU", X, np.float16(3), alpha=0.7)
    agrees("ScaledSiLU", X.astype(np.float16), np.float32(0.3), tolerance=2e-3)


def test_gated_add():
    agrees("GatedAdd", X, X[::-1], floats(2, 3, 1))


@pytest.mark.parametrize("attributes", [{}, {"activation": "swish", "epsilon": 0.5}, {"activation": "sigmoid"}])
def test_gated_rms_norm(attributes):
    agrees("GatedRMSNorm", X, floats(4), X[::-1], **attributes)


def test_linear_attention_gate():
    agrees("LinearAttentionGate", 20 * X, floats(8), -abs(floats(8)))
    agrees("LinearAttentionGate", X, floats(8), -abs(floats(8)), X[::-1], outputs=2)


def test_engram_gate():
    inputs = STREAMS, STREAMS[::-1], floats(2, 3, 5), floats(4, 5), floats(4, 5) + 1
    agrees("EngramGate", *inputs)
    agrees("EngramGate", 0 * STREAMS, *inputs[1:], floats(4, 5) - 1, outputs=2, epsilon=0.1)


@pytest.mark.parametrize("scale", [None, floats(5), floats(20), floats(4, 5).astype(np.float16)])
def test_branchwise_rms_norm(scale):
    agrees("BranchwiseRMSNorm", STREAMS, scale)
    agrees("BranchwiseRMSNorm", STREAMS.reshape(2, 3, 20), scale, num_branches=4, epsilon=0.2)


@pytest.mark.parametrize("gates", [floats(2, 3, 4), floats(2, 3, 4, 1), STREAMS[::-1].astype(np.float16)])
def test_hyper_connections(gates):
    flat, block = STREAMS.reshape(2, 3, 20), floats(2, 3, 5)
    agrees("HyperConnectionPreMix", STREAMS, gates, reduction_scale=0.25)
    agrees("HyperConnectionPreMix", flat, gates.reshape(2, 3, -1), num_branches=4)
    agrees("HyperConnectionPostMix", STREAMS, block, gates)
    agrees("HyperConnectionPostMix", flat, block, gates, floats(2, 3, 4, 4).astype(gates.dtype), num_branches=4)
