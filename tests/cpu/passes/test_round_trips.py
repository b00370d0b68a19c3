import numpy as np
import pytest

from gearline.cpu.passes.round_trips import round_trips
from gearline.fallback.interpreter import interpret
from gearline.passes.rewrite import Settings
from gearline.target import find_target
from tests.cpu.kernels.comparing import assert_same_bits
from tests.support import imported, with_weights


@pytest.mark.parametrize(
    ("source", "steps", "casts"),
    [
        ("int32", "r = Round(s)  z = Add(r, zero)  c = Clip(z, zero, top)", 1),
        ("float", "r = Round(s)  z = Add(r, zero)  c = Clip(z, zero, top)", 2),  # it may be NaN
        ("int32", "r = Round(s)  c = Clip(r, zero, top)", 3),  # or -0
        ("int32", "z = Add(s, zero)  c = Clip(z, zero, top)", 3),  # or a fraction
        ("int32", "r = Round(s)  z = Add(r, zero)  c = Max(z, zero)", 3),  # or too large
    ],
)
def test_only_casts_that_change_nothing_go(source, steps, casts):
    text = f"""g ({source}[6] x) => (y) {{
        f = Cast <to = 1> (x)  s = Mul(f, scale)  {steps}  q = Cast <to = 2> (c)  y = Cast <to = 1> (q) }}"""
    graph = imported(with_weights(text, scale=np.float32(0.3), zero=np.float32(0), top=np.float32(255)))
    x = np.array([-900, -1, 0, 5, 850, 853], "f4" if source == "float" else "i4")
    (wanted,) = interpret(graph, [x])
    round_trips(graph, Settings(find_target("host")))
    assert [node.op.kind for node in graph.nodes].count("cast") == casts
    assert_same_bits(interpret(graph, [x])[0], wanted)
