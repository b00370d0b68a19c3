import numpy as np
import pytest

import gearline
from tests.support import check, one_node, run


@pytest.mark.parametrize("shape", [(3, 4, 21), (2, 0, 3), (1, 1, 1)])
@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_nonzero(shape, share):
    x = np.where(np.random.default_rng(0).random(shape) < share, np.nan, -0.0)
    check(*one_node("NonZero", x, symbolic=True), [np.array(np.nonzero(x))])


def test_nonzero_of_a_scalar():
    check(*one_node("NonZero", np.float32(2)), [np.zeros((0, 1), np.int64)])


def test_compress_checks_a_long_condition():
    x = np.arange(3)
    check(*one_node("Compress", x, [False, True, False, False]), [x[1:2]])
    with pytest.raises(gearline.InvalidInput, match="out of range"):
        run(*one_node("Compress", x, [False, True, False, True]))


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "float64"])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_is_stable(dtype, largest):
    for n, k in [(1, 1), (2, 0), (37, 5), (64, 64), (1000, 333)]:
        x = np.random.default_rng(n).integers(-9, 9, (n, 3)).astype(dtype)
        order = np.argsort(x.astype(np.float64) * (-1 if largest else 1), 0, kind="stable")[:k]
        model, feeds = one_node("TopK", x, [k], outputs=2, axis=0, largest=largest, symbolic=True)
        check(model, feeds, [np.take_along_axis(x, order, 0), order])


def test_top_k_when_every_element_beats_those_before():
    order = np.arange(499, 492, -1)
    check(*one_node("TopK", np.arange(500), [7], outputs=2, constants=[1]), [order, order])


def test_top_k_orders_special_values():
    x, order = np.float32([-0.0, np.inf, -np.nan, 0.0, -np.inf]), np.array([2, 1, 0, 3, 4])
    check(*one_node("TopK", x, outputs=2, k=5, opset=7), [x[order], order])


def test_top_k_checks_k():
    with pytest.raises(gearline.InvalidInput, match="at most the length 3, but is 4"):
        run(*one_node("TopK", np.zeros(3), [4], outputs=2))


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
def test_arg_extremes_find_nan_and_infinity(op_type):
    x = np.float32([[1, np.nan, 3, np.nan], [-np.inf] * 4, [np.inf] * 4, [0, 5, 5, 0]])
    check(*one_node(op_type, x, axis=1, keepdims=0, symbolic=True), [getattr(x, op_type.lower())(1)])
    with pytest.raises(gearline.InvalidInput, match="must not be empty"):
        run(*one_node(op_type, x[:, :0], axis=1, keepdims=0, symbolic=True))


def test_hardmax_flattens_in_old_opsets():
    check(*one_node("Hardmax", np.random.default_rng(0).random((2, 3, 4), np.float32), opset=11))


@pytest.mark.parametrize("n", [0, 1, 50])
@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("ascending", [0, 1])
def test_unique(n, axis, ascending):
    x = np.random.default_rng(0).integers(-1, 2, (n, 3)).astype(np.float32)
    values, firsts, groups, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if ascending else np.argsort(firsts)
    want = [values[order], firsts[order], np.argsort(order)[groups.ravel()], counts[order]]
    check(*one_node("Unique", x, outputs=4, symbolic=True, axis=axis, sorted=ascending), want)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("most", [0, 3, 1000])
def test_non_max_suppression(centred, most):
    rng = np.random.default_rng(0)
    inputs = rng.random((2, 90, 4), np.float32), rng.random((2, 3, 90), np.float32), most, *np.float32([0.4, 0.2])
    check(*one_node("NonMaxSuppression", *inputs, center_point_box=centred, symbolic=True))


@pytest.mark.parametrize(("threshold", "kept"), [([0.5], [1]), ([0], [1, 0]), ([], [1, 0, 3, 2])])
def test_a_box_must_exceed_the_score_threshold(threshold, kept):
    boxes, scores = np.arange(16, dtype=np.float32).reshape(1, 4, 4), np.float32([[[0.5, 0.7, -np.inf, 0]]])
    model, feeds = one_node("NonMaxSuppression", boxes, scores, 9, *np.float32([0.5, *threshold]))
    check(model, feeds, [np.int64([[0, 0, box] for box in kept])])


def test_a_box_with_a_negative_width_overlaps_nothing():
    boxes, scores = np.float32([[[0, 0, 1, 1], [0, 0, -1, 1]]]), np.float32([[[0.7, 0.5]]])
    model, feeds = one_node("NonMaxSuppression", boxes, scores, 9, np.float32(0.5), center_point_box=1)
    check(model, feeds, [np.int64([[0, 0, 0], [0, 0, 1]])])


@pytest.mark.parametrize("length", [40, 1003])
@pytest.mark.parametrize("largest", [0, 1])
def test_a_small_top_k_of_long_rows(length, largest):
    x = np.random.default_rng(0).integers(200, size=(4, length)).astype(np.float32)
    x[1], x[2], x[3, -1] = np.sort(x[1]), 7, 999 if largest else -1
    check(*one_node("TopK", x, np.int64([3]), outputs=2, constants=[1], symbolic=True, largest=largest))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u1", "u4", "i8"])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_long_rows_with_few_or_many_ties_at_the_types_limits(dtype, largest):
    random, limits = np.random.default_rng(0), (np.finfo if "f" in dtype else np.iinfo)(dtype)
    x = np.frombuffer(random.bytes(6 * 1500 * np.dtype(dtype).itemsize), dtype).reshape(6, 1500).copy()
    x[x != x] = 0
    x[0], x[1], x[2], x[3] = limits.min, limits.max, np.sort(x[2]), random.choice(x[3, :3], 1500)
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape) * (-1 if largest else 1)
    compiled = gearline.compile(one_node("TopK", x, [1], outputs=2, largest=largest, symbolic=True)[0])
    for length, k in (1500, 1), (1500, 8), (1500, 9), (1499, 50), (1500, 370), (1500, 1500), (33, 2), (65, 16), (9, 0):
        _, places = compiled.run({"x0": x[:, :length], "x1": np.int64([k])}).values()
        np.testing.assert_array_equal(places, np.argsort(ranks[:, :length], kind="stable")[:, :k])


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "k"),
    [("float32", (2, 19, 37), 1, 5), ("float16", (40, 16), 1, 16), ("float64", (9, 3, 11), 0, 1),
     ("uint8", (21, 20), 0, 12), ("int64", (3, 3, 3, 3), 1, 2)],
)  # fmt: skip
def test_top_k_of_many_short_lists(dtype, shape, axis, k, largest):
    limits = np.iinfo(dtype) if "int" in dtype else None
    special = [limits.min, limits.max] if limits else [np.nan, -np.nan, np.inf, -np.inf, -0.0, -1.5]
    choices = np.array([0, 1, 2, *special], dtype)
    ranks, random = np.unique(choices, return_inverse=True)[1], np.random.default_rng(k)
    picks = random.integers(len(choices), size=shape)
    x, order = choices[picks], np.argsort(ranks[picks] * (-1 if largest else 1), axis, kind="stable")
    order = order.take(range(k), axis)
    model, feeds = one_node("TopK", x, [k], outputs=2, constants=[1], axis=axis, largest=largest)
    check(model, feeds, [np.take_along_axis(x, order, axis), order])
    assert {task.kind for task in gearline.compile(model).program.tasks} - {"loop"} == {"topk"}
