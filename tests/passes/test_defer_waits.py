import numpy as np
import pytest

import gearline
from gearline.onnx_io.custom import HOST_OPERATORS, HostOperator
from tests.support import parse


@pytest.mark.parametrize(
    ("disable", "order"),
    [([], "start start note wait note wait"), (["defer_waits"], "start wait start wait note note")],
)
def test_a_wait_stands_before_the_first_node_that_needs_it(disable, order):
    log, begun = [], {}

    def slow(*inputs, ticket, node=""):
        log.append("start" if inputs else "wait")
        return [] if begun.setdefault(ticket, inputs) is inputs else [begun[ticket][0] * 2]

    def same(x):
        return x.dtype, x.shape

    gearline.register_op("Slow", domain="waits", shapes=same, function=slow)
    gearline.register_op("Note", domain="waits", shapes=same, function=lambda x: log.append("note") or x)
    HOST_OPERATORS["waits", "Slow"] = HostOperator(same, slow, overlaps=True)
    text = """g (float[n] x) => (float[n] a, float[n] y) {
        a = waits.Slow(x)  minus = Neg(x)  b = waits.Slow(minus)  c = waits.Note(x)  d = Add(b, c)  y = waits.Note(d)
    }"""
    results = gearline.compile(parse(text, waits=1), threads=1, disable=disable).run({"x": [1.0, 2.0]})
    np.testing.assert_array_equal([*results.values()], [[2, 4], [-1, -2]])
    assert log == order.split()
