import numpy as np
import pytest

from gearline.fallback.interpreter import interpret
from gearline.passes.recompute import recompute
from gearline.passes.rewrite import Settings
from gearline.target import find_target
from tests.support import imported, parse

READERS = "a = ReduceSum(d)  b = ReduceMax(d)  y = Mul(a, b)"


@pytest.mark.parametrize(
    ("body", "copies"),
    [
        (f"m = ReduceMin(x)  d = Sub(x, m)  {READERS}", 2),
        (f"m = ReduceMin(x)  e = Exp(x)  d = Sub(e, m)  {READERS}", 2),
        (f"m = ReduceMin(x)  e = Softmax(x)  d = Sub(e, m)  {READERS}", 1),  # `e` would be stored in its place
        ("e = Exp(x)  d = Sub(x, e)  a = ReduceSum(d)  b = ReduceMax(d)  c = ReduceMin(e)  y = Sum(a, b, c)", 2),
        (f"e = Softmax(x)  d = Sub(x, e)  {READERS}", 1),  # each reader would read two tensors
        ("m = ReduceMin(x)  y = Sub(x, m)  a = ReduceSum(y)", 1),  # it is stored anyway
    ],
)
def test_a_step_is_repeated_only_if_that_saves_memory(body, copies):
    graph, x = imported(parse(f"g (float[64, 64] x) => (y) {{ {body} }}")), np.eye(64, dtype=np.float32) + 1
    (wanted,) = interpret(graph, [x])
    recompute(graph, Settings(find_target("host")))
    assert [node.op.kind for node in graph.nodes].count("sub") == copies
    np.testing.assert_array_equal(interpret(graph, [x])[0], wanted)
