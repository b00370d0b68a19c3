"""Layers get the kernels that suit them, and those compute what NumPy does."""

import numpy as np
import pytest

import gearline
from gearline.cpu.kernels.microkernel import Tile
from gearline.target import find_target
from tests.cpu.kernels.comparing import RNG, assert_same_bits, compare, floats
from tests.support import check, one_node, onnxruntime_outputs, parse, run


def kinds(model):
    return [task.kind for task in gearline.compile(model).program.tasks]


@pytest.mark.parametrize("perm", [(0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2), (2, 3, 0, 1)])
@pytest.mark.parametrize(
    ("dtype", "symbolic"), [("f4", False), ("f4", True), ("f2", False), ("i8", True), ("u1", False)]
)
def test_a_stored_transpose_moves_whole_vectors(perm, dtype, symbolic):
    x = RNG.integers(0, 256, (2, 19, 17, 70)).astype(dtype)
    model, feeds = one_node("Transpose", x, perm=perm, symbolic=symbolic)
    compare(model, feeds, kinds={"mirror"}, bound=0)


def test_one_row_reads_fed_weights_in_place_and_many_rows_pack_them_by_squares():
    for rows, wanted in (1, ["reduce"]), (19, ["mirror", "matmul"]):
        model, feeds = one_node("Gemm", floats(rows, 300), floats(384, 300), transB=1)
        assert kinds(model) == wanted
        compare(model, feeds, kinds=set())


@pytest.mark.parametrize("constants", [[], [1]])
def test_float64_products_use_the_tile(constants):
    x, w = RNG.standard_normal((2, 31, 2500)), RNG.standard_normal((2500, 21))
    compare(*one_node("MatMul", x, w, constants=constants), kinds={"matmul"}, bound=1e-14)


@pytest.mark.parametrize("operator", ["ReduceSum", "ReduceMax"])
@pytest.mark.parametrize("length", [1 << 17, 140_001])
def test_one_long_row_is_reduced_in_pieces(operator, length):
    x = np.abs(floats(length))
    x[-1] = 1e4
    model, feeds = one_node(operator, x)
    assert kinds(model).count("reduce") == 2
    compare(model, feeds, kinds=set(), bound=2e-7)


@pytest.mark.parametrize(("operator", "outputs"), [("MaxPool", 2), ("AveragePool", 1)])
def test_a_large_pool_takes_one_axis_at_a_time(operator, outputs):
    attributes = {"kernel_shape": [13, 9], "pads": [6, 4, 2, 4], "strides": [1, 2]}
    model, feeds = one_node(operator, np.rint(floats(2, 5, 20, 21)), outputs=outputs, **attributes)
    check(model, feeds, onnxruntime_outputs(model, feeds))
    assert kinds(one_node(operator, feeds["x0"], **attributes)[0]).count("reduce") == 2


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u1"])
@pytest.mark.parametrize(("axis", "k", "largest"), [(1, 5, 1), (1, 11, 0), (2, 1, 1), (2, 30, 0), (0, 3, 0)])
def test_top_k_of_many_short_lists_keeps_the_first_of_equals(dtype, axis, k, largest):
    x = RNG.choice([0, 1, 2, 3, 255], (3, 11, 37)).astype(dtype)
    model, feeds = one_node("TopK", x, [k], outputs=2, constants=[1], axis=axis, largest=largest)
    order = np.argsort(x.astype(float) * (-1 if largest else 1), axis, kind="stable").take(range(k), axis)
    check(model, feeds, [np.take_along_axis(x, order, axis), order])


def test_suppression_among_many_boxes_with_equal_scores():
    corners = RNG.random((1, 700, 2), np.float32) * 100
    boxes, scores = np.concatenate([corners, corners + 20], -1), np.rint(floats(1, 2, 700) * 4)
    compare(*one_node("NonMaxSuppression", boxes, scores, [300], np.float32([0.3])), kinds={"suppress"}, bound=0)


def test_attention_reads_keys_that_are_stored_as_columns():
    model = parse("""g (float[2, q, 13] x, float[2, 13, k] key, float[2, k, 8] v) => (y) {
        s = MatMul(x, key)  p = Softmax(s)  y = MatMul(p, v) }""")
    sizes = [(1, 1), (1, 37), (9, 300), (4, 0)]
    feeds = ({"x": floats(2, q, 13), "key": floats(2, 13, k), "v": floats(2, k, 8)} for q, k in sizes)
    compare(model, *feeds, kinds={"attention"})


def test_quantised_weights_in_a_loop_are_packed_once_as_bytes():
    hidden, scale, zero = 128, np.float32([0.01]), np.int8([0])
    w, r = (RNG.integers(-127, 128, (1, depth, 4 * hidden), np.int8) for depth in (16, hidden))
    inputs = floats(5, 1, 16), w, r, *[None] * 5, scale, zero, scale, zero
    options = {"domain": "com.microsoft", "constants": [1, 2, 8, 9, 10, 11], "hidden_size": hidden}
    model, _ = one_node("DynamicQuantizeLSTM", *inputs, **options)
    assert gearline.compile(model).info.weight_bytes < 1.2 * (w.nbytes + r.nbytes)


@pytest.mark.parametrize(("columns", "shape"), [(96, (6, 2)), (256, (6, 2)), (768, (4, 3))])
def test_avx2_takes_wider_tiles_for_many_columns_that_fill_them(columns, shape):
    tile = Tile.choose(find_target("x86-64-v3"), columns)
    assert (tile.rows, tile.vectors) == shape


@pytest.mark.parametrize("length", [0, 63, 1024, 5000])
@pytest.mark.parametrize("share", [0, 0.01, 1])
def test_non_zero_lists_set_bits(length, share):
    mask = RNG.random((3, length)) < share
    model, feeds = one_node("NonZero", mask, symbolic=True)
    assert "compact" in kinds(model)
    check(model, feeds, [np.stack(np.nonzero(mask))])


@pytest.mark.parametrize("dtype", ["f4", "f2", "i4", "u1"])
@pytest.mark.parametrize(("operator", "last"), [("ArgMax", 0), ("ArgMin", 0), ("ArgMax", 1), ("ArgMin", 1)])
def test_arg_max_reads_its_input_once(dtype, operator, last):
    values = (
        [-np.inf, -1, -0.0, 0, 2, np.inf, np.nan]
        if dtype[0] == "f"
        else [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    )
    x = RNG.choice(np.array(values, dtype), (2, 4, 300))
    model, feeds = one_node(operator, x, axis=1, keepdims=0, select_last_index=last)
    find = getattr(np, operator.lower())
    check(model, feeds, [3 - find(x[:, ::-1], 1) if last else find(x, 1)])
    assert kinds(model) == ["reduce"]


@pytest.mark.parametrize(("rows", "depth", "columns"), [(49, 32, 49), (1, 3000, 5), (9, 7, 48)])
@pytest.mark.parametrize("symbolic", [False, True])
def test_many_small_products_pack_their_operands_as_they_go(rows, depth, columns, symbolic):
    x, w = floats(2, 3, rows, depth), floats(2, 3, depth, columns)
    model, feeds = one_node("MatMul", x, w, symbolic=symbolic)
    assert kinds(model) == ["matmul"]
    compare(model, feeds, kinds=set())


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_few_rows_read_fed_weights_in_place(dtype):
    model, feeds = one_node("Gemm", floats(3, 300).astype(dtype), floats(480, 300).astype(dtype), transB=1)
    assert gearline.compile(model).info.arena_bytes() < feeds["x1"].nbytes // 4
    assert "mirror" not in kinds(model)
    compare(model, feeds, kinds={"matmul"})


@pytest.mark.parametrize(("rows", "depth", "columns"), [((1, 1), 3003, 770), ((2, 3), 100, 9000), ((16,), 7000, 97)])
def test_a_few_rows_stream_a_large_fed_matrix_and_have_the_bits_of_many(rows, depth, columns):
    many, w = floats(40, depth), floats(depth, columns)
    model, feeds = one_node("MatMul", many[: np.prod(rows)].reshape(*rows, depth), w)
    compare(model, feeds, kinds={"streaming"})
    (got,), (want,) = run(model, feeds), run(*one_node("MatMul", many, w))
    assert_same_bits(got.reshape(-1, columns), want[: np.prod(rows)])


def test_a_few_rows_of_float64_pack_a_large_fed_matrix_as_they_go():
    model, feeds = one_node("MatMul", floats(4, 1500).astype("f8"), floats(1500, 770).astype("f8"))
    assert kinds(model) == ["matmul"]
    compare(model, feeds, kinds={"matmul"})


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("op_type", ["Conv", "ConvInteger"])
def test_dilated_taps_of_few_channels_are_merged(op_type, symbolic):
    x, w = floats(2, 3, 20, 23), floats(19, 3, 3, 5)
    x, w = (x, w) if op_type == "Conv" else ((x * 40).astype("i1"), (w * 40).astype("i1"))
    attributes = {"dilations": [2, 3], "strides": [1, 2], "pads": [1, 4, 0, 2]}
    compare(*one_node(op_type, x, w, constants=[1], symbolic=symbolic, **attributes), kinds={"conv"})
