import numpy as np
import pytest

import gearline
from gearline.onnx_io.source import read_model
from gearline.train.untangle import untangled
from gearline.train.weights import choose_weights
from tests.support import interpreted
from tests.train.support import FOLDER, model_of, normal


def chosen(model, trainable=None, frozen=()):
    return choose_weights(untangled(read_model(model)), trainable, frozen)[0]


MIXED = model_of(
    """g (float[n, 4, 3] x) => (float[n, 4, 1] y) {
        a = Add(x, shift) b = Mul(a, spread) c = Add(b, places) t = Transpose(w) d = MatMul(c, t) e = Mul(d, scale)
        f = Add(e, mask) g = Mul(f, turns) h = Mul(g, half) i = Div(h, root) j = MatMul(i, v) y = Add(j, bias)
    }""",
    **{name: normal(3) for name in ("shift", "spread")},
    **{name: normal(1) for name in ("half", "bias")},
    places=normal(4, 3), w=normal(4, 3), scale=normal(4), turns=normal(4, 4), root=normal(4), v=normal(4, 1),
    mask=np.triu(np.full((4, 4), -1e9, np.float32), 1),
)  # fmt: skip


def test_weights_are_told_by_their_use():
    assert chosen(MIXED) == {"places", "w", "scale", "v", "bias"}


def test_only_its_exact_name_trains_another_constant():
    assert chosen(MIXED, ["s*", "half"]) == {"scale", "half"}


def test_weights_in_constant_nodes():
    text = "g (float[n, 2] x) => (float[n, 1] y) { w = Constant<value = float[2, 1] {1, 2}>() y = MatMul(x, w) }"
    assert chosen(model_of(text)) == {"w"}


def test_narrow_weights_are_refused():
    model = model_of("g (float16[n, 2] x) => (float16[n, 2] y) { y = MatMul(x, w) }", w=np.ones((2, 2), np.float16))
    with pytest.raises(gearline.Unsupported, match="'w', which is float16"):
        chosen(model)


def test_a_transposed_copy_of_an_embedding_is_tied_to_it():
    text = "g (int64[n] i) => (float[n, 5] y) { x = Gather(table, i) y = MatMul(x, head) }"
    assert chosen(model_of(text, table=normal(5, 3), head=normal(5, 3).T)) == {"table"}
    assert chosen(model_of(text, table=normal(5, 3), head=normal(3, 5))) == {"table", "head"}


def test_equal_fresh_parameters_from_pytorch_come_apart():
    text = "g (float[n, 3] x) => (float[n, 3] y) { a = LayerNormalization(x, ones) y = LayerNormalization(a, ones) }"
    model = model_of(text, ones=np.ones(3, np.float32))
    assert len(chosen(model)) == 1
    model.producer_name = "pytorch"
    assert len(chosen(model)) == 2
    feeds = {"x": normal(2, 3)}
    assert np.array_equal(interpreted(untangled(read_model(model)).model, feeds), interpreted(model, feeds))
    assert {"1.weight", "1.bias", "5.weight", "5.bias"} < chosen(FOLDER / "cnn.onnx")
