import functools

import numpy as np
import pytest

from tests.onnx_io.converters import neural
from tests.onnx_io.converters.neural import codes, floats

agrees = functools.partial(neural.agrees, domain="com.microsoft")


@pytest.mark.parametrize(
    ("mask", "past", "attributes"),
    [
        (None, None, {}),
        (np.int32([3, 2]), None, {"scale": 0.2}),
        (np.int32([[1, 0, 1], [1, 1, 0]]), None, {"mask_filter_value": -2.0}),
        (np.int32([5, 4, 1, 0]), floats(2, 2, 2, 2, 4), {"unidirectional": 1, "outputs": 2}),
    ],
)
@pytest.mark.parametrize(
    ("weights", "scale", "zeros"),
    [
        (codes(16, 24), np.float32(0.002), (np.uint8(120), np.uint8(131))),
        (codes(16, 24, dtype=np.int8) // 2, abs(floats(24, scale=0.003)), (np.uint8(120), np.int8(codes(24) % 3))),
        (codes(16, 24, dtype=np.int8) // 2, np.float32([0.002]), (None, None)),
    ],
)
def test_attention(mask, past, attributes, weights, scale, zeros):
    inputs = codes(2, 3, 16), weights, floats(24), np.float32(0.02), scale, mask, *zeros, past
    agrees("QAttention", *inputs, constants=[1, 2, 4, 7], num_heads=2, **attributes)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("optional", [False, True])
def test_embed_layer_norm(dtype, optional):
    ids, mask = np.int32([[1, 4, 2], [0, 3, 3]]), np.int32([[1, 1, 1], [1, 0, 0]])
    tables = [codes(*shape, dtype=dtype) for shape in ((5, 16), (4, 16), (2, 16), (16,))]
    inputs = [ids, ids % 2, *tables, ~tables[3], mask, *abs(floats(5, scale=0.02)), *codes(5, dtype=dtype)]
    if not optional:
        inputs = [None if i in (1, 4, 7, 10, 15) else x for i, x in enumerate(inputs)]
    constants = [i for i in range(2, 18) if i != 7]
    agrees("QEmbedLayerNormalization", *inputs, outputs=2, constants=constants, epsilon=0.01)
