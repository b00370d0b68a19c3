import numpy as np
import pytest

import gearline
from gearline.passes.independent_rows import has_independent_rows
from tests.support import imported, with_weights

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "w": RANDOM.standard_normal((4, 4)).astype(np.float32),
    "filters": RANDOM.standard_normal((2, 3, 2)).astype(np.float32),
    "gates": RANDOM.standard_normal((1, 12, 4)).astype(np.float32),
    "zero": 0,
    "one": 1,
    "first": [0],
    "second": [1],
    "two": [2],
    "far": [1 << 40],
    "flat": [-1, 4],
    "heads": [0, 0, 2, 2],
}
SIZES = "s = Shape(x)  n = Gather(s, zero)  length = Gather(s, one)  rows = Range(zero, n, one)"
FLAT = f"{SIZES}  f = Reshape(x, flat)  starts = Mul(rows, length)"


def model(body, inputs="float[b, n, 4] x"):
    return with_weights(f"g ({inputs}) => (y) {{ {body} }}", **WEIGHTS)


INDEPENDENT = [
    "a = MatMul(x, w)  y = Softmax<axis = 1>(a)",
    "s = Shape(x)  f = Reshape(x, flat)  a = Gemm(f, w)  y = Reshape(a, s)",
    """t = Transpose<perm = [1, 0, 2]>(x)  s = Shape(t)  f = Reshape(t, flat)  a = MatMul(f, w)  r = Reshape(a, s)
    y = Transpose<perm = [1, 0, 2]>(r)""",
    """h = Reshape(x, heads)  q = Transpose<perm = [0, 2, 1, 3]>(h)  k = Transpose<perm = [0, 2, 3, 1]>(h)
    a = MatMul(q, k)  p = Softmax(a)  y = MatMul(p, q)""",
    "a = Conv(x, filters)  p = MaxPool<kernel_shape = [2]>(a)  y = Flatten(p)",
    f"""{SIZES}  u = Unsqueeze(rows, second)  m = ReduceMax<keepdims = 0>(x, two)  z = ArgMax<axis = 1>(m)
    i = Concat<axis = 1>(u, z)  y = GatherND(x, i)""",
    "y, i = TopK(x, two)",
    "i = ArgMax<axis = 1>(x)  y = GatherElements<axis = 1>(x, i)",
    "i = ArgMax<axis = 1>(x)  m = ReduceMin(x, second)  y = ScatterElements<axis = 1>(x, i, m)",
    "s = Shape(x)  c = ConstantOfShape(s)  j = Concat<axis = 1>(c, x)  y = CumSum(j, one)",
    f"{FLAT}  j = Range(zero, length, one)  u = Unsqueeze(starts, second)  i = Add(u, j)  y = Gather(f, i)",
    """t = Transpose<perm = [1, 0, 2]>(x)  r = Slice(gates, first, far, first)  o, h = GRU<hidden_size = 4>(t, gates, r)
    y = Transpose<perm = [2, 0, 1, 3]>(o)""",
]


@pytest.mark.parametrize("body", INDEPENDENT)
def test_rows_that_are_proved_independent_are_so(body):
    x = RANDOM.standard_normal((3, 3, 4)).astype(np.float32)
    with gearline.compile(model(body), threads=1) as compiled:
        assert compiled.program.independent_rows
        alone = [compiled.run({"x": row[None]})["y"] for row in x]
        np.testing.assert_allclose(compiled.run({"x": x})["y"], np.concatenate(alone), atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean(x, first)  y = Sub(x, m)",
        "y = Softmax<axis = 0>(x)",
        "y = CumSum(x, zero)",
        "y, scale, offset = DynamicQuantizeLinear(x)",
        "r = RandomUniformLike(x)  y = Add(x, r)",
        "r = RandomUniform<shape = [4]>()  y = Add(x, r)",
        f"{SIZES}  c = Cast<to = 1>(n)  y = Div(x, c)",
        f"{SIZES}  y = Identity(rows)",
        f"{SIZES}  u = Unsqueeze(n, first)  y = Slice(x, u, far, second)",
        f"{SIZES}  top = Sub(n, one)  back = Sub(top, rows)  y = Gather(x, back)",
        f"{SIZES}  y = Gather(w, rows)",
        f"{FLAT}  i = Sub(starts, one)  y = Gather(f, i)",
        f"{FLAT}  y = Gather(f, rows)",
        f"{SIZES}  u = Unsqueeze(rows, second)  z = Mul(u, zero)  i = Concat<axis = 1>(z, u)  y = GatherND(x, i)",
        "s = Shape(x)  t = Transpose<perm = [1, 0, 2]>(x)  y = Reshape(t, s)",
        "s = Shape(x)  r = Slice(x, first, second)  y = Expand(r, s)",
        "f = Flatten(x)  t = Transpose(f)  a = MatMul(f, t)  y = MatMul(a, f)",
        "y = Reshape(x, flat)",
        "y = Concat<axis = 0>(x, x)",
        "y = Transpose<perm = [1, 0, 2]>(x)",
        "m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 7>(m)  u = Unsqueeze(c, first)  y = Slice(x, first, u, second)",
        """m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(m)
        y = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>""",
        f"""{SIZES}  y = Loop(n, , x) <body = b (int64 i, bool c, float[b, n, 4] p) => (d, q) {{
        d = Identity(c)  q = Add(p, p) }}>""",
        f"""{SIZES}  y = Loop(length, , x) <body = b (int64 i, bool c, float[b, n, 4] p) => (d, q) {{
        d = Identity(c)  q = Softmax<axis = 0>(p) }}>""",
    ],
)
def test_rows_that_may_meet_are_not_proved(body):
    assert not has_independent_rows(imported(model(body)))


@pytest.mark.parametrize(
    ("inputs", "proved"),
    [
        ("float[b, 4] x, float[b, 4] z", True),
        ("float[?, 4] x, float[?, 4] z", True),
        ("float[b, 4] x, float[4] z", False),
        ("float[b, 4] x, float z", False),
        ("float[b, b] x, float[b, b] z", False),
        ("float[b, 4] x, float[n] z", False),
        ("float[2, 4] x, float[2, 4] z", False),
    ],
)
def test_every_input_must_have_the_batch_first(inputs, proved):
    assert has_independent_rows(imported(model("y = Add(x, z)", inputs))) == proved


def test_variables_carry_one_run_into_the_next():
    counter = model("y = Add(x, z)", "float[b, 4] x, float[b, 4] z")
    assert not gearline.compile(counter, state={"z": "y"}, outputs=["y"]).program.independent_rows


def test_a_file_keeps_the_proof(tmp_path):
    gearline.compile(model("y = Relu(x)")).save(tmp_path / "m.gear")
    assert gearline.load(tmp_path / "m.gear").program.independent_rows
