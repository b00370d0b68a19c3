import numpy as np
import pytest
from onnx import numpy_helper

import gearline
from tests.support import parse


@pytest.mark.parametrize("gears", [None, [{"w": 8}]])
def test_the_greatest_width_of_nv12_is_even(gears):
    source = parse("g (float[1, 3, h, w] x) => (y) { a = Softmax(x) y = Softmax<axis = 1>(a) }")
    image = gearline.Image(format="NV12", size=(4, "w"))
    info = gearline.compile(source, preprocess={"x": image}, dims={"w": (2, 641)}, gears=gears, threads=1).info
    assert info.arena_bytes() == info.arena_bytes(w=640) > info.arena_bytes(w=8)
    with pytest.raises(gearline.InvalidInput, match="must be even"):
        info.arena_bytes(w=641)


def test_a_session_does_not_count_the_weights_that_a_pool_lets_go(tmp_path):
    layers = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(16))
    source = parse(f"g (float[1, 128] x0) => (x16) {{ {layers} }}")
    weights = np.random.default_rng(0).standard_normal((16, 128, 128), np.float32) / 12
    source.graph.initializer.extend(numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(weights))
    options = {"weight_pool": 2 * weights[0].nbytes, "threads": 1}
    gearline.compile(source, **options).save(tmp_path / "m.gear")
    with gearline.Session() as session:
        session.add("mapped", tmp_path / "m.gear", threads=1)
        session.add("in memory", source, **options)
        for name in session.graphs:
            session.run(name, {"x0": weights[0, :1]})
        assert session.graphs["in memory"] - session.graphs["mapped"] == weights.nbytes
        assert session.graphs["mapped"] > options["weight_pool"]
