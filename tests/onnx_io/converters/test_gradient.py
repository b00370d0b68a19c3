"""ONNX's Gradient operator, and through it the backward graphs in machine code."""

import numpy as np
import onnx
import pytest
from onnx import helper

import gearline
from gearline.ops.differentiate import BACKWARD
from tests.support import assert_same, check, interpreted, parse, run

TRAINING = "ai.onnx.preview.training"
X = np.float32([1, 2, 3])


def model_of(text):
    return parse(text.replace("Gradient", f"{TRAINING}.Gradient"), ai_onnx_preview_training=1)


def test_two_variables():
    model = model_of("""g (float a, float b) => (d, da, db) {
        c = Add(a, b)  d = Mul(c, a)  da, db = Gradient<xs = ["a", "b"], y = "d">(a, b) }""")
    check(model, {"a": np.float32(1), "b": np.float32(2)}, list(np.float32([3, 4, 1])))


@pytest.mark.parametrize("engines", [["native"], ["host"]])
def test_constants_inner_values_and_other_points(engines):
    model = model_of("""g (float[n] x) => (dw, dh) <float[3] w = {2, 2, 2}, float five = {5}> {
        "", dw = Gradient<xs = ["x", "w"], y = "y">(x, w)
        h = Mul(x, w)  square = Mul(h, h)  y = Mul(square, five)
        dh = Gradient<xs = ["h"], y = "y">(x) }""")
    assert_same(run(model, {"x": X}, engines=engines), [20 * X * X, 10 * X])


def test_a_value_in_zs_is_held_fixed():
    model = model_of(
        'g (float[3] x, float[3] z) => (dx) { y = Mul(x, z)  dx = Gradient<xs=["x"], zs=["z"], y="y">(x, x) }'
    )
    check(model, {"x": X, "z": -X}, [X])


def test_a_second_derivative():
    model = model_of("""g (float[3] x) => (first, second) {
        square = Mul(x, x)  y = Mul(square, x)
        first = Gradient<xs = ["x"], y = "y">(x)  second = Gradient<xs = ["x"], y = "first">(x) }""")
    check(model, {"x": X}, [3 * X * X, 6 * X])


def test_the_gradient_has_the_dropout_of_its_result():
    model = model_of("""g (float[n] x) => (y, dx) <float ratio = {0.5}, bool on = {1}> {
        y = Dropout(x, ratio, on)  dx = Gradient<xs = ["x"], y = "y">(x) }""")
    y, dx = run(model, {"x": np.ones(200, np.float32)})
    assert set(dx.tolist()) == {0, 2}
    assert_same(dx, y)


def test_top_k_passes_the_gradient_to_the_chosen():
    model = model_of("""g (float[3] x) => (dx) <int64[1] k = {2}> {
        y, where = TopK(x, k)  dx = Gradient<xs = ["x"], y = "y">(x) }""")
    check(model, {"x": X}, [np.float32([0, 1, 1])])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('dx = Gradient<xs = ["x"], y = "absent">(x)', "'absent'"),
        ('dx = Gradient<xs = ["x", "n"], y = "y">(x)', "one for each of the 1 inputs"),
        ('dx, extra = Gradient<xs = ["x"], y = "y">(x)', "one for each of the 2 outputs"),
        ('dx = Gradient<xs = ["x", "x"], y = "y">(x, x)', "distinct"),
        ('dx = Gradient<xs = ["n"], y = "y">(n)', "only tensors of floats"),
        ('dx = Gradient<xs = ["x"]>(x)', "'y' is required"),
        ('dx = Gradient<xs = ["x"], y = "dx">(x)', "cycle"),
    ],
)
def test_bad_nodes(node, message):
    with pytest.raises(gearline.InvalidModel, match=message):
        gearline.compile(model_of(f"g (float[3] x, int64 n) => (dx) {{ y = Neg(x)  {node} }}"))


def test_a_node_without_a_gradient_is_named():
    model = model_of("""g (float[3] x, int64 n) => (dx) {
        [growing] y = Loop(n, , x) <body = b (int64 i, bool c, float[m] a) => (d, r) {
            d = Identity(c)  r = Concat <axis = 0> (a, a) }>
        dx = Gradient<xs = ["x"], y = "y">(x) }""")
    with pytest.raises(gearline.Unsupported, match=r"no gradient.*'growing'"):
        gearline.compile(model)


MLP = """g (float[n, 10] x, int64[n] labels) => (loss) {
    [first] a = Gemm<transB = 1>(x, w1, b1)  h = Relu(a)  scores = MatMul(h, w2)
    loss = SoftmaxCrossEntropyLoss(scores, labels) }"""
CONVOLUTIONAL = """g (float[n, 2, 12, 10] x, int64[n] labels) => (loss) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    b, mean, variance = BatchNormalization<training_mode = 1>(a, scale, shift, shift, scale)  c = Relu(b)
    d = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(c)
    e = Conv<group = 8, strides = [2, 2], pads = [1, 1, 1, 1]>(d, depthwise)
    f = ConvTranspose<strides = [2, 2]>(e, up)
    g = Conv<group = 2, dilations = [2, 1], strides = [1, 2]>(f, grouped)
    h = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(g)  flat = Flatten(h)  scores = MatMul(flat, w2)
    loss = SoftmaxCrossEntropyLoss(scores, labels) }"""
TRANSFORMER = """g (int64[n, s] x, int64[n] labels) => (loss)
    <int64[4] heads = {0, 0, 2, 6}, int64[3] whole = {0, 0, 12}, int64 zero = {0},
     float ratio = {0.25}, bool on = {1}> {
    e = Gather(table, x)  h = LayerNormalization(e, scale, shift)  all = MatMul(h, qkv)
    q0, k0, v0 = Split<axis = 2, num_outputs = 3>(all)
    q1 = Reshape(q0, heads)  k1 = Reshape(k0, heads)  v1 = Reshape(v0, heads)
    q = Transpose<perm = [0, 2, 1, 3]>(q1)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
    v = Transpose<perm = [0, 2, 1, 3]>(v1)
    logits = MatMul(q, k)  p = Softmax(logits)  kept = Dropout<seed = 1>(p, ratio, on)  mixed = MatMul(kept, v)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)  joined = Reshape(back, whole)  sum = Add(joined, h)
    wide = MatMul(sum, w1)  bent = Gelu(wide)  first = Gather<axis = 1>(bent, zero)  scores = MatMul(first, w2)
    loss = SoftmaxCrossEntropyLoss(scores, labels) }"""
NETWORKS = {
    "mlp": (MLP, (5, 10), {"w1": (20, 10), "b1": (20,), "w2": (20, 4)}),
    "convolutional": (CONVOLUTIONAL, (3, 2, 12, 10), {
        "w1": (8, 2, 3, 3), "b1": (8,), "scale": (8,), "shift": (8,), "depthwise": (8, 1, 3, 3), "up": (8, 4, 3, 3),
        "grouped": (6, 2, 2, 2), "w2": (12, 4),
    }),
    "transformer": (TRANSFORMER, (3, 7), {
        "table": (9, 12), "scale": (12,), "shift": (12,), "qkv": (12, 36), "w1": (12, 20), "w2": (20, 4),
    }),
}  # fmt: skip


def network(name):
    """A model that gives its loss and the gradients of its weights, and feeds for it."""
    text, shape, weights = NETWORKS[name]
    model, rng = model_of(text), np.random.default_rng(0)
    x = rng.integers(0, 9, shape) if name == "transformer" else rng.normal(size=shape).astype(np.float32)
    feeds = {"x": x, "labels": rng.integers(0, 4, len(x))}
    for weight, lengths in weights.items():
        feeds[weight] = rng.normal(0, 0.4, lengths).astype(np.float32)
        model.graph.input.append(helper.make_tensor_value_info(weight, onnx.TensorProto.FLOAT, lengths))
        model.graph.output.add(name=f"d_{weight}")
    outputs = [f"d_{weight}" for weight in weights]
    model.graph.node.append(helper.make_node("Gradient", weights, outputs, domain=TRAINING, xs=weights, y="loss"))
    return model, feeds


@pytest.mark.parametrize("name", NETWORKS)
def test_compiled_gradients_agree_with_interpreted_ones(name):
    model, feeds = network(name)
    expected = interpreted(model, feeds)
    assert all(np.abs(dx).max() > 1e-3 for dx in expected[-2:])
    assert_same(run(model, feeds), expected, 1e-4, 1e-5)


def test_weight_gradients_at_sizes_around_whole_vectors_and_blocks():
    model = model_of("""g (float[n, d] x, float[d, 3] w, float[n, 3] c) => (dw) {
        h = MatMul(x, w)  y = Mul(h, c)  dw = Gradient<xs = ["w"], zs = ["x", "c"], y = "y">(w, x, c) }""")
    rng = np.random.default_rng(0)
    with gearline.compile(model, threads=1) as compiled:
        for n, d in [(0, 5), (1, 1), (16, 64), (64, 21), (75, 128), (131, 70)]:
            x, w, c = (rng.integers(-9, 9, shape).astype(np.float32) for shape in [(n, d), (d, 3), (n, 3)])
            assert_same(compiled.run({"x": x, "w": w, "c": c})["dw"], x.T @ c, 0, 0)


def test_a_profile_tells_forward_from_backward():
    model, _ = network("mlp")
    with gearline.compile(model, threads=1) as compiled:
        names = {name for task in compiled.info.tasks for name in task.nodes}
    assert {"first", "first" + BACKWARD} <= names
