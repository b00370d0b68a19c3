import math

import numpy as np
import pytest

import gearline
from tests.support import check, imported, one_node, parse, run, with_weights


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("constants", [(), (1,)])
@pytest.mark.parametrize(
    ("old", "asked", "new"),
    [
        ((2, 3, 4), (0, -1), (2, 12)),
        ((2, 3, 4), (-1, 2), (12, 2)),
        ((2, 3, 4), (8, 0), (8, 3)),
        ((0, 3, 4), (-1, 6), (0, 6)),
    ],
)
def test_reshape(old, asked, new, constants):
    x = counting(*old)
    check(*one_node("Reshape", x, np.array(asked), symbolic=bool(constants), constants=constants), [x.reshape(new)])


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ((-1, -1), "at most one"),
        ((-2, -12), "-1 or more"),
        ((5, -1), "cannot be reshaped"),
    ],
)
def test_reshape_checks_a_shape_that_is_data(asked, message):
    with pytest.raises(gearline.InvalidInput, match=message):
        run(*one_node("Reshape", counting(2, 3, 4), np.array(asked)))


def test_reshape_is_not_fooled_by_a_size_that_wraps_around():
    asked = [(1 << 32) + 1, (1 << 32) - 1, (1 << 32) + 1, (1 << 32) - 1]
    assert math.prod(asked) % (1 << 64) == 1
    with pytest.raises(gearline.OutOfMemory, match="too large"):
        run(*one_node("Reshape", counting(1), asked))


def test_a_computed_zero_copies_the_old_length():
    model = parse("g (float[a, b] x, float[c, d] like) => (y) { s = Shape(like) y = Reshape(x, s) }")
    check(model, {"x": counting(2, 3), "like": counting(3, 2)})
    check(model, {"x": counting(3, 0), "like": counting(0, 0)})
    check(model, {"x": counting(2, 3), "like": counting(0, 3)})
    model = parse("""g (float[a, b] x, float[c] like) => (y) <int64[1] rest = {-1}> {
        s = Shape(like)  to = Concat<axis = 0>(s, rest)  y = Reshape(x, to) }""")
    for length in 0, 3:
        check(model, {"x": counting(2, 3), "like": counting(length)})


def test_reshape_does_not_mistake_the_zero_of_an_empty_tensor():
    model = parse("""g (float[a, b] x) => (y) <int64[1] rest = {-1}> {
        s = Shape<start = 1>(x)  to = Concat<axis = 0>(s, rest)  y = Reshape(x, to) }""")
    with pytest.raises(gearline.InvalidInput, match="without allowzero"):
        run(model, {"x": counting(3, 0)})


def test_splitting_heads_keeps_the_symbols():
    graph = imported(
        parse("g (float[b, s, 64] x) => (y) <int64[4] to = {0, 0, -1, 16}> { y = Reshape(x, to) }"),
    )
    assert graph.outputs[0].shape == (*graph.inputs[0].shape[:2], 4, 16)
    assert len(graph.nodes) == 1


def test_squeeze_without_axes_follows_each_run():
    with gearline.compile(parse("g (float[a, 1, b] x) => (y) { y = Squeeze(x) }"), engines=["native"]) as model:
        assert model.run({"x": counting(2, 1, 3)})["y"].shape == (2, 3)
        assert model.run({"x": counting(1, 1, 3)})["y"].shape == (3,)


@pytest.mark.parametrize("repeats", [(2, 3), (1, 0)])
def test_tile(repeats):
    x = counting(3, 5)
    check(*one_node("Tile", x, np.array(repeats), symbolic=True, constants=[1]), [np.tile(x, repeats)])


@pytest.mark.parametrize("op_type", ["DepthToSpace", "SpaceToDepth"])
def test_blocks_on_symbolic_dims(op_type):
    check(*one_node(op_type, counting(2, 8, 4, 6), symbolic=True, blocksize=2))
    with pytest.raises(gearline.InvalidInput, match="multiple of"):
        run(*one_node(op_type, counting(2, 7, 3, 6), symbolic=True, blocksize=2))


@pytest.mark.parametrize(
    ("dtype", "cases"),
    [
        ("int64", [(0, 10, 3), (10, 0, -3), (5, 5, 1), (5, 0, 2), (1 << 60, (1 << 60) + 3, 1), (0, 1 << 60, 1 << 58)]),
        ("int16", [(-30000, 30000, 20000)]),
        ("float32", [(0, 1, 0.25), (1, -1, -0.75), (1, 0, 1)]),
    ],
)
def test_range_from_data(dtype, cases):
    for case in cases:
        want = np.arange(*case) if dtype == "float32" else np.array(range(*case))
        check(*one_node("Range", *np.array(case, dtype)), [want.astype(dtype)])
    with pytest.raises(gearline.InvalidInput, match="delta must not be 0"):
        run(*one_node("Range", *np.array([0, 1, 0], dtype)))


def test_range_over_a_length_needs_no_new_symbol():
    graph = imported(
        parse("g (float[n] x) => (y) <int64 zero = {0}, int64 one = {1}> { n = Size(x) y = Range(zero, n, one) }")
    )
    assert graph.outputs[0].shape == graph.inputs[0].shape


@pytest.mark.parametrize(("opset", "last"), [(9, 0), (11, 1)])
def test_one_hot_counts_from_the_end_from_opset_11(opset, last):
    model = one_node("OneHot", np.array([-1, 3, 0]), np.array(3), np.array([0, 1]), opset=opset)
    check(*model, [np.array([[0, 0, last], [0, 0, 0], [1, 0, 0]])])


def test_many_numbers_are_compared_with_one_length():
    text = "g (float[n] x) => (y) { length = Size(x) y = Less(steps, length) }"
    check(with_weights(text, steps=np.arange(256)), {"x": np.zeros(70, np.float32)})
