import numpy as np
import pytest

import gearline
from gearline.cpu.ops.packed import PackedMatMul
from gearline.cpu.pipeline import PIPELINE
from gearline.passes.pipeline import optimise
from gearline.passes.rewrite import Settings
from gearline.target import find_target
from tests.onnx_io.converters.neural import agrees, codes, floats, ints, refused
from tests.support import imported, one_node, onnxruntime_outputs, run

X, LENGTHS, HIDDEN = floats(4, 3, 5), ints(4, 1, 3, dtype=np.int32), 6
STATE = floats(2, 3, HIDDEN)
BOTH_WAYS = {"direction": "bidirectional", "hidden_size": HIDDEN, "constants": [1, 2, 3]}


def weights(gates, directions=2):
    rows = gates * HIDDEN
    return [floats(directions, *shape, scale=0.4) for shape in ((rows, 5), (rows, HIDDEN), (2 * rows,))]


def test_lstm_with_everything():
    agrees(
        "LSTM", X, *weights(4), LENGTHS, STATE, -STATE, floats(2, 3 * HIDDEN), outputs=3, input_forget=1, **BOTH_WAYS
    )


@pytest.mark.parametrize("linear_before_reset", [0, 1])
def test_gru(linear_before_reset):
    attributes = {"linear_before_reset": linear_before_reset, "clip": 0.7, "opset": 7}
    agrees("GRU", X, *weights(3), LENGTHS, STATE, outputs=2, **attributes, **BOTH_WAYS)


def test_activations_take_their_numbers_in_order():
    numbers = {"activation_alpha": [0.3, 0.6], "activation_beta": [0.4]}
    agrees("RNN", X, *weights(1), outputs=2, activations=["LeakyRelu", "HardSigmoid"], **numbers, **BOTH_WAYS)


def test_batch_first():
    y, h = onnxruntime_outputs(*one_node("GRU", X, *weights(3), None, STATE, outputs=2, **BOTH_WAYS))
    inputs = X.swapaxes(0, 1), *weights(3), None, STATE.swapaxes(0, 1)
    agrees("GRU", *inputs, outputs=2, layout=1, expected=[y.transpose(2, 0, 1, 3), h.swapaxes(0, 1)], **BOTH_WAYS)


def test_an_empty_sequence_keeps_the_state():
    expected = [np.zeros((0, 2, 3, HIDDEN), np.float32), STATE]
    agrees("RNN", X[:0], *weights(1), None, STATE, outputs=2, expected=expected, **BOTH_WAYS)


def test_a_length_beyond_the_sequence_is_an_error():
    with pytest.raises(gearline.InvalidInput, match="5 is out of range"):
        run(*one_node("RNN", X, *weights(1), LENGTHS + 1, **BOTH_WAYS))


def test_quantised_lstm():
    w, r = codes(2, 5, 4 * HIDDEN, dtype=np.int8) // 2, codes(2, HIDDEN, 4 * HIDDEN, dtype=np.int8) // 2
    quantisation = [np.float32([0.01, 0.02]), np.zeros(2, np.int8)] * 2
    inputs = X, w, r, weights(4)[2], None, None, None, None, *quantisation
    node = BOTH_WAYS | {"constants": [1, 2, 3, 8, 9, 10, 11]}
    agrees("DynamicQuantizeLSTM", *inputs, domain="com.microsoft", outputs=3, tolerance=1e-4, **node)


def test_bad_recurrences():
    refused("a length of the transposed W", "LSTM", X, *weights(3), **BOTH_WAYS)
    refused("an activation must be one of", "RNN", X, *weights(1), activations=["Tanh", "Cube"], **BOTH_WAYS)


def test_constant_weights_are_not_packed_again_in_each_round():
    rows = 4 * 32
    inputs = floats(3, 1, 32), floats(1, rows, 32), floats(1, rows, 32) + 1
    graph = imported(one_node("LSTM", *inputs, hidden_size=32, constants=[1, 2])[0])
    optimise(graph, Settings(find_target("host")), PIPELINE)
    body, _ = graph.walk()
    (product,) = (node for node in body.nodes if isinstance(node.op, PackedMatMul))
    assert product.inputs[1].data is not None


def test_clip_does_not_bound_the_cell():
    inputs = floats(4, 2, 5), floats(1, 12, 5), floats(1, 12, 3), None, None, None, floats(1, 2, 3, scale=3)
    agrees("LSTM", *inputs, outputs=3, hidden_size=3, clip=0.7)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("full", [False, True])
def test_attention_lstm(direction, full):
    n = 2 if direction == "bidirectional" else 1
    optional = floats(n, 24), np.int32([4, 2]), floats(n, 2, 3), -floats(n, 2, 3), floats(n, 9)
    inputs = [floats(4, 2, 5), floats(n, 12, 7 if full else 9), floats(n, 12, 3), *(optional if full else [None] * 5)]
    inputs += [floats(n, 3, 6), floats(n, 4, 6), floats(n, 6), floats(2, 7, 4)]
    inputs += [np.int32([7, 3]), floats(n, 7, 2)] if full else []
    options = {"input_forget": 1, "clip": 0.7} if direction == "reverse" else {"symbolic": False}
    agrees("AttnLSTM", *inputs, domain="com.microsoft", outputs=3, hidden_size=3, direction=direction, **options)
