import numpy as np
import pytest

import gearline
from gearline.onnx_io.registry import Context
from gearline.ops.control import If, Loop
from tests.support import assert_same, check, imported, parse, run

X = np.array([1, -2, 3], np.float32)
TRUE, FALSE = np.array(True), np.array(False)


def ops(model, kind):
    return [node.op for graph in imported(model).walk() for node in graph.nodes if isinstance(node.op, kind)]


def branching(then, otherwise, inputs="float[n] x, bool c", before=""):
    return parse(f"""g ({inputs}) => (float[] y) {{
        {before}
        [choice] y = If(c) <then_branch = t () => (float[] a) {{ {then} }},
                            else_branch = e () => (float[] b) {{ {otherwise} }}>
    }}""")


@pytest.mark.parametrize("c", [TRUE, FALSE])
def test_branches_read_outer_values_and_may_differ_in_length(c):
    model = branching("a = Concat<axis = 0>(x, x)", "b = Neg(x)")
    check(model, {"x": X, "c": c}, [np.tile(X, 2) if c else -X])


def test_a_condition_that_can_be_proved_leaves_only_the_live_branch():
    before = "n = Size(x)\n low = Constant<value_int = -1>()\n c = Greater(n, low)"
    model = branching("k = Constant<value_float = 2.0>()\n a = Mul(x, k)", "b = Det(x)", "float[n] x", before)
    assert not ops(model, If)
    check(model, {"x": X}, [2 * X])


def test_a_branch_that_cannot_work_fails_only_when_taken():
    model = branching("[sum] a = Add(x, w)", "b = Neg(x)", "float[3] x, float[2] w, bool c")
    check(model, {"x": X, "w": X[:2], "c": FALSE}, [-X])
    with pytest.raises(gearline.InvalidInput, match=r"'choice'.*'sum'.*\[3\] and \[2\]"):
        run(model, {"x": X, "w": X[:2], "c": TRUE})


def test_a_guard_holds_only_in_its_branch():
    model = parse("""g (float[n] x, float[m] w, bool c) => (float[] y, float[] z) {
        y = If(c) <then_branch = t () => (float[] a) { [inner] a = MatMul(x, w) },
                   else_branch = e () => (float[] b) { b = ReduceSum<keepdims = 0>(x) }>
        [outer] z = MatMul(w, x)
    }""")
    assert_same(run(model, {"x": X, "w": X[:2], "c": FALSE}, outputs=["y"]), [X.sum()])
    with pytest.raises(gearline.InvalidInput, match="'outer'"):
        run(model, {"x": X, "w": X[:2], "c": FALSE})


def test_branches_of_different_ranks_are_compiled_when_taken():
    model = branching("a = ReduceSum<keepdims = 0>(x)", "b = Neg(x)")
    with gearline.compile(model, engines=["native"]) as compiled:
        for c, want in ((TRUE, X.sum()), (FALSE, -X), (TRUE, X.sum())):
            assert_same(compiled.run({"x": X, "c": c})["y"], want)


GROWING = """g (float[n] x, int64 most, bool go) => (float[] last, int64[] counted) {
    last, counted = Loop(most, go, x) <body = b (int64 i, bool c, float[] v) => (bool again, float[] w, int64 j) {
        w = Concat<axis = 0>(v, x)
        size = Size(w)
        limit = Constant<value_int = 12>()
        again = Less(size, limit)
        j = Identity(i)
    }>
}"""


@pytest.mark.parametrize(
    ("most", "go", "rounds"), [(2, TRUE, 2), (9, TRUE, 3), (0, TRUE, 0), (-1, TRUE, 0), (5, FALSE, 0)]
)
def test_a_carried_value_grows_until_the_count_or_the_condition_ends_the_loop(most, go, rounds):
    check(parse(GROWING), {"x": X, "most": np.array(most), "go": go}, [np.tile(X, rounds + 1), np.arange(rounds)])


def test_a_length_that_changes_only_in_later_rounds_is_found():
    model = parse("""g (float[1] x, int64 most) => (float[] a, float[] b) {
        a, b = Loop(most, , x, x) <body = b (int64 i, bool c, float[] u, float[] v) => (bool c, float[] v, float[] w) {
            w = Concat<axis = 0>(v, x)
        }>
    }""")
    check(model, {"x": X[:1], "most": np.array(3)}, [np.ones(3, np.float32), np.ones(4, np.float32)])


NESTED = """g (float[n] x) => (float[] sums) {
    n = Size(x)
    true = Constant<value = bool {1}>()
    sums = Loop(n, true) <body = outer (int64 i, bool c) => (bool c, float total) {
        zero = Constant<value_float = 0.0>()
        total = Loop(i, true, zero) <body = inner (int64 j, bool d, float s) => (bool d, float t) {
            [pick] item = Gather(x, j)
            t = Add(s, item)
        }>
    }>
}"""


@pytest.mark.parametrize("n", [0, 3])
def test_nested_loops_with_an_exact_count_stack_that_length(n):
    model = parse(NESTED)
    graph = imported(model)
    assert graph.outputs[0].shape == graph.inputs[0].shape
    assert ("pick",) in [node.origin for node in ops(model, Loop)[0].body.nodes]
    check(model, {"x": X[:n]}, [np.float32([0, 1, -1])[:n]])


def test_a_body_that_cannot_work_is_harmless_without_rounds():
    model = parse("""g (float[3] x, float[2] w, int64 most) => (float[] y) {
        y = Loop(most, , x) <body = b (int64 i, bool c, float[] v) => (bool c, float[] u) { [sum] u = Add(v, w) }>
    }""")
    check(model, {"x": X, "w": X[:2], "most": np.array(0)}, [X])
    with pytest.raises(gearline.InvalidInput, match="'sum'"):
        run(model, {"x": X, "w": X[:2], "most": np.array(1)})


def test_each_round_draws_new_random_numbers():
    model = parse("""g (int64 most) => (float[] y) {
        y = Loop(most, "") <body = b (int64 i, bool c) => (bool c, float[] r) { r = RandomUniform<shape = [2]>() }>
    }""")
    (y,) = run(model, {"most": np.array(3)}, seed=1)
    assert len(set(y.flat)) == 6


@pytest.mark.parametrize("engines", [["native"], ["host"]])
@pytest.mark.parametrize("shape", ["[3]", "[]"])  # of unknown rank, the loop is in a part that is compiled later
def test_an_endless_loop_ends_at_the_time_limit(engines, shape):
    model = parse(f"""g (float{shape} x, bool go) => (float[] y) {{
        y = Loop(, go, x) <body = b (int64 i, bool c, float[] v) => (bool c, float[] u) {{ u = Neg(v) }}>
    }}""")
    with gearline.compile(model, engines=engines) as compiled:
        assert_same(compiled.run({"x": X, "go": FALSE})["y"], X)
        with pytest.raises(gearline.Timeout):
            compiled.run({"x": X, "go": TRUE}, timeout=0.02)


SUMS = "body = b (float[] s, float[] item) => (float[] t, float[] u) { t = Add(s, item)\n u = Identity(t) }"


@pytest.mark.parametrize("steps", [0, 4])
def test_scan_follows_its_axes_and_directions(steps):
    model = parse(f"""g (float[n] s0, float[n, t] x) => (float[] last, float[] sums) {{
        last, sums = Scan(s0, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
                                  scan_output_axes = [1], scan_output_directions = [1], {SUMS}>
    }}""")
    x = np.arange(3 * steps, dtype=np.float32).reshape(3, steps)
    check(model, {"s0": X, "x": x}, [X + x.sum(1), X[:, None] + x[:, ::-1].cumsum(1)[:, ::-1]])


def test_scan_of_opset_8_has_a_batch_and_lengths():
    text = f"""g (int64[b] lengths, float[b, 1] s0, float[b, t, 1] x) => (float[] last, float[] sums) {{
        last, sums = Scan(lengths, s0, x) <num_scan_inputs = 1, directions = [1], {SUMS}>
    }}"""
    feeds = {"s0": np.zeros((2, 1), np.float32), "x": np.float32([[1, 2, 3], [4, 5, 6]])[..., None]}
    expected = [np.float32([[6], [9]]), np.float32([[3, 5, 6], [5, 9, 0]])[..., None]]
    check(parse(text, 8), feeds | {"lengths": np.array([3, 2])}, expected)
    with pytest.raises(gearline.InvalidInput, match="at most 3, but is 4"):
        run(parse(text, 8), feeds | {"lengths": np.array([3, 4])})


@pytest.fixture
def conversions(monkeypatch):
    """Gets an item each time that a subgraph is converted."""
    child, graphs = Context.child, []
    monkeypatch.setattr(Context, "child", lambda b, graph: graphs.append(graph) or child(b, graph))
    return graphs


def nested_loops(levels, rounds):
    """Each level appends `x` to what it carries. The loops have one name, and each body also has one that keeps `x`."""
    inner = "o0 = Neg(q1)"
    for d in range(1, levels + 1):
        start = "x" if d == levels else f"q{d + 1}"
        inner = f"""[same] o{d} = Loop(rounds, , {start}) <body = g (int64 i{d}, bool c{d}, s{d}) => (c{d}, o{d - 1}) {{
            [same] k{d} = Loop(rounds, , x) <body = g (int64 j, bool c, t) => (c, u) {{ u = Abs(t) }}>
            q{d} = Concat<axis = 0>(s{d}, k{d})
            {inner} }}>"""
    return parse(f"g (float[3] x) => (float[] o{levels}) <int64 rounds = {{{rounds}}}> {{ {inner} }}")


def test_nested_loops_remember_just_the_lengths_that_change():
    def expected(level, carried):
        for _ in range(2):
            grown = np.concatenate([carried, np.abs(X)])
            carried = expected(level - 1, grown) if level > 1 else -grown
        return carried

    check(model := nested_loops(3, rounds=2), {"x": X}, [expected(3, X)])
    assert sorted(len(op.binds) for op in ops(model, Loop)) == [0, 0, 0, 1, 1, 1]


def test_a_nested_body_is_converted_once_more_than_the_one_around_it(conversions):
    imported(nested_loops(levels := 14, rounds=1))
    assert len(conversions) == 2 * sum(range(2, levels + 2))


def test_nested_branches_whose_other_sides_cannot_work_are_converted_once(conversions):
    inner, levels = "o0 = Neg(x)", 12
    for d in range(1, levels + 1):
        inner = f"""c{d} = Greater(n, k{d})
            o{d} = If(c{d}) <then_branch = t () => (o{d - 1}) {{ {inner} }},
                             else_branch = e () => (b) {{ [sum] b = Add(x, w) }}>"""
    limits = ", ".join(f"int64 k{d} = {{{d}}}" for d in range(1, levels + 1))
    model = parse(f"g (float[3] x, float[2] w, int64 n) => (float[] o{levels}) <{limits}> {{ {inner} }}")
    imported(model)
    assert len(conversions) == 2 * levels
    check(model, {"x": X, "w": X[:2], "n": np.array(99)}, [-X])
    with pytest.raises(gearline.InvalidInput, match="'sum'"):
        run(model, {"x": X, "w": X[:2], "n": np.array(levels)})
