import numpy as np

from gearline.passes.merge_equals import equal_constants
from gearline.passes.rewrite import Settings
from gearline.target import find_target
from tests.support import imported, with_weights


def test_halves_that_only_round_alike_stay_apart():
    text = """g (float16[n] x) => (a, b, c) {
        p = Add(one, small)  q = Add(one, small)  a = Sub(x, one)  b = Sub(x, p)  c = Sub(x, q) }"""
    graph = imported(with_weights(text, one=np.float16(1), small=np.float16(1e-4)))
    equal_constants(graph, Settings(find_target("host")))
    exact, first, second = (y.producer.inputs[1] for y in graph.outputs)
    assert exact.data == first.data
    assert exact is not first
    assert first is second
