import numpy as np

from gearline.fallback.interpreter import interpret
from gearline.graph.checks import verify
from gearline.ops.control import Loop
from gearline.passes.hoist import hoist
from tests.support import assert_same, imported, parse

X = np.float32([1, -2, 3])


def hoisted(body, before="", inputs="int64 most"):
    """The graph after the pass, and the names of the nodes that are left in its loop."""
    graph = imported(
        parse(f"""g (float[n] x, float[m] w, int64 far, {inputs}) => (float[] y) {{
            {before}
            y = Loop(most, , x) <body = b (int64 i, bool c, float[] v) => (bool c, float[] u) {{ {body} }}>
        }}""")
    )
    for part in graph.walk():
        hoist(part)
    verify(graph, "hoisting")
    (loop,) = (node.op for node in graph.nodes if isinstance(node.op, Loop))
    return graph, {name for node in loop.body.nodes for name in node.origin} - {"Loop:y"}


def test_work_that_every_round_repeats_moves_out():
    graph, left = hoisted("[neg] a = Neg(x)\n [abs] b = Abs(a)\n [add] u = Add(v, b)")
    assert left == {"add"}
    assert_same(interpret(graph, [X, X, np.array(0), np.array(2)]), [X + 2 * abs(X)])


def test_work_that_depends_on_the_round_stays():
    assert hoisted("[cast] a = Cast<to = 1>(i)\n [mul] u = Mul(x, a)")[1] == {"cast", "mul"}


def test_work_that_may_fail_does_not_run_without_rounds():
    graph, left = hoisted("[pick] a = Gather(x, far)\n [dot] b = MatMul(x, w)\n s = Add(a, b)\n u = Add(v, s)")
    assert {"pick", "dot"} <= left
    assert_same(interpret(graph, [X, X[:2], np.array(9), np.array(0)]), [X])


def test_a_guard_moves_with_its_work_when_there_is_a_round():
    graph, _ = hoisted("b = MatMul(x, w)\n u = Add(v, b)", "most = Constant<value_int = 2>()", "bool unused")
    assert {"require", "matmul"} <= {node.op.kind for node in graph.nodes}


def test_inputs_that_have_become_constants_move_in():
    graph, _ = hoisted("u = Add(v, k)", "k = ReduceSum<keepdims = 0>(w)")
    node = graph.nodes[-1]
    node.inputs[1].data = np.array(2, np.float32)
    hoist(graph)
    verify(graph, "hoisting")
    assert len(node.inputs) == len(node.op.body.inputs) == 1
    assert_same(interpret(graph, [X, X, np.array(0), np.array(2)]), [X + 4])
