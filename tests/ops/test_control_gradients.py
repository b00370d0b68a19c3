"""The gradients of branches, loops and recurrent layers, against finite differences in float64."""

import numpy as np
import pytest

from gearline.errors import Unsupported
from gearline.fallback.interpreter import interpret
from gearline.graph.checks import verify
from gearline.ops.build import GraphBuilder
from gearline.ops.control import Loop
from gearline.ops.differentiate import gradients
from gearline.ops.movement import Pad
from gearline.ops.products import MatMul
from gearline.passes.rewrite import dead_code
from gearline.train import SGD, Trainer
from tests.support import imported, parse, with_weights


def normal(*shape):
    return np.random.default_rng([len(shape), *shape]).normal(size=shape) / 2


BRANCH = """g (double[n, 3] x, double[3, 3] w, bool c) => (y) {
    p, q = If(c) <then_branch = a () => (r, s) { r = MatMul(x, w) s = Sin(x) },
                  else_branch = b () => (r, s) { t = Concat<axis = 0>(x, w) r = Tanh(t) s = Identity(x) }>
    y = Concat<axis = 0>(p, q)
}"""
COUNTED = """g (double[t, n, 3] x, double[3, 3] w, int64 count) => (y) <double[1] one = {1}, int64 zero = {0}> {
    first = Gather(x, zero)
    ones = Pow(one, one)
    h, k, all = Loop(count, , first, ones) <body = b (i, go, h0, k0) => (on, h1, k1, row) {
        on = Identity(go)  now = Gather(x, i)  z = MatMul(h0, w)  s = Add(z, now)  m = Mul(s, k0)  h1 = Tanh(m)
        mean = ReduceMean<keepdims = 0>(s)  k1 = Add(k0, mean)  row = Mul(h0, now)
    }>
    total = ReduceSum(all)  scaled = Mul(h, k)  y = Add(scaled, total)
}"""
WHILE = """g (double[3] x, double[3] w) => (y) <double most = {20}, bool yes = {1}> {
    y = Loop(, yes, x) <body = b (i, go, h0) => (on, h1) {
        e = Exp(w)  a = Abs(h0)  h1 = Add(a, e)  total = ReduceSum<keepdims = 0>(h1)  on = Less(total, most)
    }>
}"""
NESTED = """g (double[3] x, double[3] w) => (y) <int64 three = {3}, double zero = {0}> {
    y = Loop(three, , x) <body = outer (i, go, a0) => (on, a1) {
        on = Identity(go)
        a1 = Loop(i, , a0) <body = inner (j, go2, b0) => (on2, b1) {
            on2 = Identity(go2)  total = ReduceSum<keepdims = 0>(b0)  low = Less(total, zero)
            b1 = If(low) <then_branch = p () => (r) { r = Cos(b0) }, else_branch = q () => (r) { r = Mul(b0, w) }>
        }>
    }>
}"""
SCAN = """g (double[n, t, 3] x, double[3, 3] w, double[n, 3] h) => (y) {
    last, y = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        body = b (h0, row) => (h1, out) { z = Gemm<transB = 1>(h0, w, row)  h1 = Tanh(z)  out = Mul(h1, row) }>
}"""


def recurrent(kind, gates, attributes="", directions=1, more="", *extra):
    text = f"""g (double[t, n, 3] x, double[d, {2 * gates}, 3] w, double[d, {2 * gates}, 2] r, double[d, {4 * gates}] b,
                  int32[n] lengths, double[d, n, 2] h{more and ", double[d, n, 2] c, double[d, 6] p"}) => (y) {{
        all, last = {kind}<hidden_size = 2{attributes}>(x, w, r, b, lengths, h{more})  y = Add(all, last)
    }}"""
    sizes = (2 * gates, 3), (2 * gates, 2), (4 * gates,)
    weights = [normal(directions, *size) for size in sizes]
    return text, normal(4, 3, 3), *weights, np.array([4, 1, 3], np.int32), normal(directions, 3, 2), *extra


BOTH = ', direction = "bidirectional"'
CASES = {
    "then": (BRANCH, normal(2, 3), normal(3, 3), np.array(True)),
    "else": (BRANCH, normal(2, 3), normal(3, 3), np.array(False)),
    "loop": (COUNTED, normal(4, 2, 3), normal(3, 3), np.array(3)),
    "no rounds": (COUNTED, normal(4, 2, 3), normal(3, 3), np.array(0)),
    "while": (WHILE, normal(3), -normal(3)),
    "nested": (NESTED, normal(3), -3 * normal(1, 3)[0]),
    "scan": (SCAN, normal(2, 4, 3), normal(3, 3), normal(2, 3)),
    "rnn": recurrent("RNN", 1, ', direction = "reverse"'),
    "gru": recurrent("GRU", 3),
    "gru as in PyTorch": recurrent("GRU", 3, ", linear_before_reset = 1" + BOTH, 2),
    "lstm": recurrent("LSTM", 4, BOTH, 2, ", c, p", -normal(2, 3, 2), normal(2, 6)),
}


def differentiated(text, arrays):
    """The graph of the gradients of `sum(sin(y))`, and the positions of the inputs that they belong to."""
    b = GraphBuilder(graph := imported(parse(text)))
    floats = [position for position, x in enumerate(arrays) if x.dtype == np.float64]
    graph.outputs = gradients(b, [(b.map("sin", graph.outputs[0]), b.constant(1.0))], [graph.inputs[i] for i in floats])
    verify(graph, "differentiation")
    return graph, floats


@pytest.mark.parametrize("name", CASES)
def test_gradients_agree_with_finite_differences(name):
    text, *arrays = CASES[name]
    forward, (graph, floats), rng = imported(parse(text)), differentiated(text, arrays), np.random.default_rng(0)
    for position, dx in zip(floats, interpret(graph, arrays), strict=True):
        x, step = arrays[position], 1e-6
        direction = rng.normal(size=x.shape)
        moved = ([*arrays[:position], x + h * direction, *arrays[position + 1 :]] for h in (step, -step))
        above, below = (np.sin(interpret(forward, each)[0]).sum() for each in moved)
        assert np.sum(dx * direction) == pytest.approx((above - below) / (2 * step), rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("name", ["else", "loop", "while", "nested", "scan", "lstm"])
def test_a_trainer_compiles_them(name):
    text, *arrays = CASES[name]
    graph, floats = differentiated(text, arrays)
    wanted = interpret(graph, arrays)[floats.index(1)]
    feeds = {x.name: array for x, array in zip(graph.inputs, arrays, strict=True)}
    text = text[: text.rindex("}")].replace("=> (y)", "=> (loss)") + " loss = Sin(y) }"
    model = with_weights(text, w=feeds.pop("w"))
    del model.graph.input[1]
    trainer = Trainer(model, loss="loss", optimizer=SGD(0.1), trainable=["w"], summaries=["w.grad", "y"], threads=1)
    trainer.step(feeds)
    np.testing.assert_allclose(trainer.summaries["w.grad"] * trainer.summaries["y"].size, wanted, 1e-9, 1e-12)


def test_a_round_does_no_work_on_whole_sequences_or_weight_gradients():
    text, *arrays = CASES["rnn"]
    graph, _ = differentiated(text, arrays)
    *_, backward = (node.op.body for node in graph.nodes if isinstance(node.op, Loop))
    dead_code(backward)
    assert [type(node.op) for node in backward.nodes if isinstance(node.op, MatMul | Pad)] == [MatMul, MatMul]


def test_dropout_in_a_loop_drops_the_same_on_the_way_back():
    text = """g (float[64] x) => (y) <int64 two = {2}> {
        y = Loop(two, , x) <body = b (i, go, h0) => (on, h1) { on = Identity(go)  z = Mul(h0, w)  h1 = Dropout(z) }>
    }"""
    model = with_weights(text, w=np.ones(64, np.float32))
    trainer = Trainer(model, loss="y", optimizer=SGD(0.1), trainable=["w"], summaries=["w.grad", "y"], seed=0)
    trainer.step({"x": np.ones(64, np.float32)})
    assert set(trainer.summaries["y"]) == {0, 4}
    np.testing.assert_allclose(trainer.summaries["w.grad"] * 64, 2 * trainer.summaries["y"])


def test_a_loop_whose_carried_value_grows_is_refused():
    text = """g (double[2] x, int64 count) => (y) {
        [growing] y = Loop(count, , x) <body = b (i, go, h0) => (on, h1) {
            on = Identity(go)  h1 = Concat<axis = 0>(h0, x)
        }>
    }"""
    with pytest.raises(Unsupported, match=r": 'growing' \(loop\)$"):
        differentiated(text, [normal(2)])
