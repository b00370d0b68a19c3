import numpy as np
import pytest

from gearline.ops.elementwise import Map
from gearline.ops.reduce import Reduce
from gearline.passes.broadcasts import broadcasts
from tests.support import check, imported, with_weights

RANDOM = np.random.default_rng(0)
FEEDS = {"x": RANDOM.standard_normal((3, 1)).astype(np.float32), "z": RANDOM.standard_normal((3, 5)).astype(np.float32)}


def spread(rest, columns="1"):
    text = f"g (float[n, {columns}] x, float[n, m] z) => (y) {{ s = Shape(z)  e = Expand(x, s)  {rest} }}"
    return with_weights(text, zero=0, one=1, first=[0], second=[1])


def sizes_of_work(model):
    broadcasts(graph := imported(model), None)
    return [str(node.inputs[-1].size) for node in graph.nodes if isinstance(node.op, Map | Reduce)]


@pytest.mark.parametrize(
    ("rest", "sizes"),
    [
        ("a = Exp(e)  y = Add(a, z)", ["n", "n*m"]),
        ("t = Transpose(e)  y = Neg(t)", ["n"]),
        ("y = ReduceSum(e, first)", ["n"]),
        ("y = ReduceSum(e, second)", ["n*m"]),
        ("m = Gather(s, one)  i = Range(zero, m, one)  t = LessOrEqual(zero, i)  u = Less(x, x)  y = And(t, u)", ["n"]),
        ("m = Gather(s, one)  i = Range(zero, m, one)  y = Less(zero, i)", ["m"]),
    ],
)
def test_work_comes_before_the_broadcast(rest, sizes):
    assert sizes_of_work(spread(rest)) == sizes
    check(spread(rest), FEEDS)


def test_a_length_that_may_be_one_is_still_stretched():
    check(spread("y = Add(e, z)", columns="k"), FEEDS)
