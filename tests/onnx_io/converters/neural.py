"""What the tests of the neural operators share."""

import numpy as np
import pytest

import gearline
from tests.support import check, imported, one_node


def floats(*shape, scale=1.0):
    """Normal numbers, which depend only on the shape."""
    return (np.random.default_rng([*shape, len(shape)]).standard_normal(shape) * scale).astype(np.float32)


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def ints(*items, dtype=np.int64):
    return np.array(items, dtype)


def agrees(op_type, *inputs, expected=None, tolerance=1e-5, symbolic=True, **node):
    """Checks one node, by default with symbolic dims and against ONNX Runtime."""
    return check(*one_node(op_type, *inputs, symbolic=symbolic, **node), expected, rtol=tolerance, atol=tolerance)


def refused(message, op_type, *inputs, **node):
    with pytest.raises(gearline.InvalidModel, match=f"'node'.*{message}"):
        imported(one_node(op_type, *inputs, **node)[0])
