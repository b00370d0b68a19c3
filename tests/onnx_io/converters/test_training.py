import numpy as np
import pytest

import gearline
from tests.support import check, imported, one_node, run

LOGS = np.float32([[-1, -2], [-np.inf, np.nan], [-3, -4]])


def test_an_ignored_sample_adds_nothing():
    model = one_node("NegativeLogLikelihoodLoss", LOGS, [1, -100, 0], ignore_index=-100, symbolic=True)
    check(*model, [np.float32(2.5)])


@pytest.mark.parametrize(("label", "message"), [(-1, "negative, but is -1"), (2, "out of range")])
def test_labels_are_checked(label, message):
    with pytest.raises(gearline.InvalidInput, match=message):
        run(*one_node("SoftmaxCrossEntropyLoss", LOGS, [1, label, 0]))


def test_each_variable_needs_its_state():
    model, _ = one_node("Adam", np.float32(0.1), 1, LOGS, LOGS, LOGS, domain="ai.onnx.preview.training")
    with pytest.raises(gearline.InvalidModel, match="needs 4 tensors"):
        imported(model)
