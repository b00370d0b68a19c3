"""Small models of `ai.onnx.ml`."""

import numpy as np

from tests.support import one_node

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def ml_node(op_type, *inputs, version=3, **attributes):
    """`one_node`, in which the number of rows is symbolic."""
    outputs = 2 if op_type.endswith("Classifier") else 1
    model, feeds = one_node(op_type, *inputs, outputs=outputs, domain="ai.onnx.ml", **attributes)
    model.opset_import[1].version = version
    for port in model.graph.input:
        if len(axes := port.type.tensor_type.shape.dim) == 2:
            axes[0].dim_param = "rows"
    return model, feeds


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def floats(count, seed=1):
    return numbers(count, seed=seed).tolist()
