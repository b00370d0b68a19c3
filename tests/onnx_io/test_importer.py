import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import gearline
from gearline.onnx_io.order import MAX_NESTING
from gearline.ops.control import Host
from tests.support import assert_same, check, imported, interpreted, one_node, parse, run

X = np.array([1, -2, 3], np.float32)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = Relu<alpha=1.0>(x)", "no attribute 'alpha'"),
        ("y = LeakyRelu<alpha=1>(x)", "'alpha' must be of type FLOAT, but is of type INT"),
        ("y = Concat(x, x)", "'axis' is required"),
        ("y = Add(x)", "number of inputs must be 2 in opset 21, but is 1"),
        ("y, z = Relu(x)", "number of outputs must be 1"),
        ("y = Add(, x)", r"input 0 \(A\) is required"),
        ("y = Add(x, i)", r"'x' and 'i' must have one type, but are tensor\(float\) and tensor\(int64\)"),
        ("y = Exp(i)", r"'i' \(input\) is a tensor\(int64\)"),
        ("y = Add(x, w)", r"\[3\] and \[2\]"),
        ("y = RMSNormalization(x, x)", "no such operator in opset 21"),
        ("y = other.Thing(x)", "imports no opset for the domain 'other'"),
    ],
)
def test_a_bad_node_is_named_with_the_values_at_fault(node, message):
    model = parse(f"g (float[3] x, int64[3] i, float[2] w) => (float y) {{ [culprit] {node} }}")
    with pytest.raises(gearline.InvalidModel, match=f"Node 'culprit'.*{message}"):
        imported(model)


def test_all_blockers_are_listed_even_behind_others_and_in_subgraphs():
    model = parse(
        """g (float[3] x, bool c) => (float y, float z) {
            [first] a = my.One(x)
            [second] y = my.Two(a)
            z = If(c) <then_branch = t () => (float p) { [third] p = my.Three(x) },
                       else_branch = e () => (float q) { [fourth] q = my.Four(x) }>
        }""",
        my=1,
    )
    with pytest.raises(gearline.Unsupported, match=r"(?s)first.*second.*third.*fourth"):
        imported(model)


def test_a_model_is_judged_by_the_nodes_that_it_needs():
    model = parse("g (float[3] x) => (float y) { unused = my.Thing(x)\n y = Neg(x) }", my=1, never_used=7)
    assert_same(interpreted(model, {"x": X}), [-X])


def test_an_old_opset_is_refused_only_where_the_meaning_differs():
    assert_same(interpreted(parse("g (float[3] x) => (float y) { y = Neg(x) }", 6), {"x": X}), [-X])
    with pytest.raises(gearline.Unsupported, match="older than opset 7"):
        imported(parse("g (float[3] x) => (float y) { y = Add(x, x) }", 6))


FUNCTIONS = """
    <domain: "my", opset_import: ["": 21]>
    Leak <slope: float = 0.5> (a) => (b, same) { b = LeakyRelu<alpha: float = @slope>(a)\n same = Identity(a) }
    <domain: "my", opset_import: ["": 21, "my": 1]>
    Twice <slope> (x, low) => (y) { t = my.Leak<slope: float = @slope>(x)\n u = my.Leak(t)\n y = Clip(u, low) }
"""


def test_local_functions_take_attributes_defaults_and_missing_inputs():
    text = "g (float[n] x) => (float y, float t) { [a] t = my.Twice<slope = 0.25>(x)\n [b] y = my.Twice(t) }"
    model = parse(text + FUNCTIONS, my=1)
    check(model, {"x": X}, [np.float32([1, -1 / 16, 3]), np.float32([1, -1 / 4, 3])])
    assert {node.origin for node in imported(model).nodes} == {("a",), ("b",)}


def test_a_call_must_fit_its_function():
    with pytest.raises(gearline.InvalidModel, match=r"'call'.*no attribute 'tilt'"):
        imported(parse("g (float[n] x) => (float y) { [call] y = my.Leak<tilt = 1.0>(x) }" + FUNCTIONS, my=1))


def test_recursive_functions_are_refused():
    text = """g (float[3] x) => (float y) { y = my.A(x) }
        <domain: "my", opset_import: ["my": 1]> A (x) => (y) { y = my.B(x) }
        <domain: "my", opset_import: ["my": 1]> B (x) => (y) { y = my.A(x) }"""
    with pytest.raises(gearline.InvalidModel, match=r"recursive.*'A', 'B', 'A'"):
        imported(parse(text, my=1))


@pytest.mark.parametrize("op_type", ["HardSwish", "Softplus", "LogSoftmax", "Selu"])
def test_an_operator_without_a_converter_uses_its_definition(op_type, monkeypatch):
    monkeypatch.delitem(gearline.onnx_io.registry.CONVERTERS, ("", op_type), raising=False)
    model, feeds = one_node(op_type, X, symbolic=True)
    check(model, feeds)
    assert {node.origin for node in imported(model).nodes} == {("node",)}


@pytest.mark.parametrize(("indices", "valid"), [([1, 5], True), ([[0, 1], [1, 2]], True), ([1, 6], False)])
def test_sparse_initializers(indices, valid):
    model = parse("g () => (float y) { y = Neg(s) }")
    values = numpy_helper.from_array(np.float32([1, 2]), "s")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    if valid:
        assert_same(interpreted(model, {}), [np.float32([[0, -1, 0], [0, 0, -2]])])
    else:
        with pytest.raises(gearline.InvalidModel, match="index 6"):
            imported(model)


def test_cutting_the_graph_drops_the_inputs_that_it_no_longer_needs():
    model = parse("g (float[n] x, float[n] z) => (float y) { t = Neg(x)\n y = Add(t, z) }")
    assert_same(run(model, {"x": X}, outputs=["t"]), [-X])


def test_a_long_chain_in_reverse_order_needs_no_recursion():
    count = 50_000
    nodes = [helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(count))]
    ends = [[helper.make_tensor_value_info(f"v{i}", TensorProto.FLOAT, ["n"])] for i in (0, count)]
    graph = imported(helper.make_model(helper.make_graph(nodes, "chain", *ends)))
    assert len(graph.nodes) == count


def nested_ifs(depth):
    leaf = helper.make_graph([], "leaf", [], [onnx.ValueInfoProto(name="x")])
    node = helper.make_node("Neg", ["x"], ["y0"])
    for level in range(depth):
        inner = helper.make_graph([node], "inner", [], [onnx.ValueInfoProto(name=f"y{level}")])
        node = helper.make_node("If", [f"c{level}"], [f"y{level + 1}"], then_branch=inner, else_branch=leaf)
    inputs = ", ".join(f"bool c{level}" for level in range(depth))
    model = parse(f"g (float[3] x, {inputs}) => (float y{depth}) {{}}")
    model.graph.node.append(node)
    return model


def test_subgraphs_nest_up_to_the_limit():
    feeds = {"x": X} | {f"c{level}": np.array(True) for level in range(MAX_NESTING)}
    assert_same(interpreted(nested_ifs(MAX_NESTING), feeds), [-X])
    with pytest.raises(gearline.Unsupported, match=f"more than {MAX_NESTING} deep"):
        imported(nested_ifs(MAX_NESTING + 1))


def test_sequences_and_optionals_that_are_known_stay_native():
    model = parse("""g (float[3, n] x, int64 i) => (float y, float picked, int64 count, bool has) {
        zero = Constant<value_int = 0>()
        rows = SplitToSequence<keepdims = 0>(x)
        last = SequenceErase(rows, zero)
        first = SequenceAt(rows, zero)
        turned = SequenceInsert(last, first)
        maybe = Optional(turned)
        has = OptionalHasElement(maybe)
        again = OptionalGetElement(maybe)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(again)
        picked = SequenceAt(turned, i)
        count = SequenceLength(turned)
    }""")
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    assert not any(isinstance(node.op, Host) for node in imported(model).nodes)
    check(model, {"x": x, "i": np.array(-1)}, [x[[1, 2, 0]], x[0], np.array(3), np.array(True)])


def test_an_opset_newer_than_any_known_is_refused():
    model = parse("g (float[3] x) => (y) { y = Softmax(x) }", opset=onnx.defs.onnx_opset_version() + 1)
    with pytest.raises(gearline.Unsupported, match=r"opset \d+ is not known"):
        gearline.compile(model)


def test_the_error_of_a_bad_node_can_leave_a_process():
    with pytest.raises(gearline.InvalidModel) as caught:
        imported(parse("g (float[2] x) => (float[2] y) { y = Relu(x, x) }"))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (isinstance(copy, gearline.InvalidModel), str(copy)) == (True, str(caught.value))
