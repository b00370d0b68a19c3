"""Every kind of quantised product multiplies bytes where the processor can, and its sums stay exact."""

from dataclasses import replace

import numpy as np
import pytest

from gearline import target
from gearline.cpu.pipeline import PIPELINE
from gearline.passes.pipeline import optimise
from gearline.passes.rewrite import Settings
from tests.support import assert_same, imported, interpreted, one_node, run, with_weights

RNG = np.random.default_rng(0)
SCALE, SAME = np.float32(0.02), {"pads": [1, 1, 1, 1]}


def codes(dtype, *shape):
    return RNG.integers(0, 256, shape).astype(dtype)


def qdq(operator, x, w, zero):
    text = f"""g (float{list(x)} x) => (y) {{
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  v = DequantizeLinear(w, s, u)
        y = {operator}(d, v) }}"""
    model = with_weights(text, s=SCALE, z=np.uint8(120), w=w, u=zero)
    return model, {"x": RNG.standard_normal(x, np.float32)}


def dynamic(w, zero):
    text = "g (float[5, 48] x) => (y) { q, s, z = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w, z, u) }"
    return with_weights(text, w=w, u=zero), {"x": RNG.standard_normal((5, 48), np.float32)}


def qlinear(operator, x, w, zero, **attributes):
    inputs = x, SCALE, x.dtype.type(3), w, SCALE, zero, np.float32(0.5), x.dtype.type(9)
    return one_node(operator, *inputs, constants=range(1, 8), **attributes)


def lstm(dtype, zero):
    weights = codes(dtype, 1, 16, 96), codes(dtype, 1, 24, 96), *[None] * 5
    scales = [np.full(1, 0.002, np.float32), np.full(1, zero, dtype)] * 2
    x, settings = RNG.standard_normal((3, 2, 16), np.float32), {"domain": "com.microsoft", "hidden_size": 24}
    return one_node("DynamicQuantizeLSTM", x, *weights, *scales, constants=range(1, 12), **settings)


CASES = {
    "QDQ product": qdq("MatMul", (7, 48), codes("i1", 48, 20), np.int8(0)),
    "QDQ first convolution": qdq("Conv", (1, 3, 9, 9), codes("i1", 20, 3, 3, 3), np.int8(0)),
    "QDQ with unsigned weights": qdq("Conv", (1, 16, 5, 5), codes("u1", 20, 16, 1, 1), np.uint8(90)),
    "dynamic": dynamic(codes("i1", 48, 20), np.int8(0)),
    "dynamic with a zero for each column": dynamic(codes("u1", 48, 20), codes("u1", 20)),
    "QLinearMatMul": qlinear("QLinearMatMul", codes("i1", 2, 3, 40), codes("i1", 40, 9), np.int8(-5)),
    "QLinearConv": qlinear("QLinearConv", codes("u1", 2, 8, 5, 6), codes("u1", 20, 8, 3, 3), np.uint8(140), **SAME),
    "grouped": qlinear("QLinearConv", codes("u1", 1, 32, 5, 6), codes("i1", 32, 16, 3, 3), np.int8(0), group=2),
    "fed weights": one_node("MatMulInteger", codes("u1", 2, 5, 24), codes("u1", 2, 24, 9), np.uint8(3), np.uint8(200)),
    "fed without zeros": one_node("MatMulInteger", codes("i1", 5, 21), codes("i1", 21, 9)),
    "a stack of weights": one_node("MatMulInteger", codes("u1", 5, 24), codes("u1", 2, 24, 9), constants=[1]),
    "LSTM": lstm("i1", 0),
    "LSTM with unsigned weights": lstm("u1", 120),
}


@pytest.mark.parametrize(("processor", "rows"), [("cascadelake", "u1"), ("neoverse-n1", "i1"), ("neoverse-v2", "i1")])
@pytest.mark.parametrize("name", CASES)
def test_products_take_bytes(name, processor, rows):
    optimise(graph := imported(CASES[name][0]), Settings(target.find_target(processor)), PIPELINE)
    found = [node.op.tile.operands for part in graph.walk() for node in part.nodes if hasattr(node.op, "tile")]
    assert {(each.rows, each.weights) for each in found} == {(np.dtype(rows), np.dtype("i1"))}
    if name not in ("QDQ first convolution", "fed without zeros"):  # their depths are no multiples of 8
        assert {each.long_steps for each in found} == {processor == "neoverse-v2"}


@pytest.mark.parametrize("processor", ["cascadelake", "neoverse-v2"])
@pytest.mark.parametrize("name", CASES)
def test_results_are_those_of_wide_integers(name, processor, monkeypatch):
    (model, feeds), other = CASES[name], target.find_target(processor)
    choices = {field: getattr(other, field) for field in ("lanes", "tile_rows", "tile_vectors", "dots", "long_steps")}
    host = replace(target.find_target("host"), **choices)
    monkeypatch.setattr(target, "_host_target", lambda: host)
    assert_same(run(model, feeds), interpreted(model, feeds), atol=1e-4)
