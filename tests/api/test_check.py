import json

import numpy as np
import onnx
import pytest

import gearline
from tests.support import assert_same, parse

MIXED = """g (float[n, 3] x, int64[1] axes) => (string[] text, float[] total, float[] other) {
    [twice] both = Concat<axis = 0>(x, x)
    [write] text = Cast<to = 8>(both)
    [sum] total = ReduceSum(x, axes)
    [strange] other = my.Thing(x)
}"""


def test_each_node_has_an_engine_or_a_reason():
    report = gearline.check(parse(MIXED, my=1))
    placed = [(node.name, node.engine, node.deferred) for node in report.nodes]
    assert placed == [
        ("twice", "native", False),
        ("write", "host", False),
        ("sum", "native", True),
        ("strange", None, False),
    ]
    assert "the value of 'axes'" in report.nodes[2].reason
    assert not report.ok
    assert "register_op" in json.loads(json.dumps(report.to_dict()))["blockers"][0]["reason"]


def test_the_options_are_those_of_compile():
    model = parse(MIXED, my=1)
    assert [node.name for node in gearline.check(model, engines=["native"]).blockers] == ["write", "strange"]
    assert gearline.check(model, outputs=["both"], engines=["native"]).ok


def test_inferred_shapes_are_written_back():
    model = gearline.check(parse(MIXED, my=1)).with_shapes()
    (both,) = model.graph.value_info
    assert both.type == onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, ["2*n", 3])


def test_the_backend_runs_models_and_nodes():
    backend, x = gearline.backend, np.float32([1, 2])
    model = parse("g (float[n] x, float[1] w) => (float[] y) <float[1] w = {3}> { y = Mul(x, w) }")
    assert issubclass(backend, onnx.backend.base.Backend)
    assert backend.is_compatible(model)
    assert not backend.is_compatible(parse(MIXED, my=1))
    assert_same(backend.prepare(model).run([x])["y"], 3 * x)
    assert_same(backend.run_model(model, [x, x[1:]])[0], 2 * x)
    assert_same(backend.run_node(onnx.helper.make_node("Add", ["a", "a"], ["b"]), [x, x])[0], 2 * x)
    with pytest.raises(gearline.InvalidOption, match="CUDA"):
        backend.prepare(model, "CUDA")
