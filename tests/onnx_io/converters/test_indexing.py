import numpy as np
import pytest

import gearline
from tests.support import check, imported, one_node, run

UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float64"])
@pytest.mark.parametrize("reduction", UFUNCS)
def test_scatter_combines_repeated_indices(reduction, dtype):
    rng = np.random.default_rng(0)
    x, updates = (rng.integers(-2, 3, (n, 19)).astype(dtype) for n in (3, 5))
    indices, want = np.array([0, -1, 0, 2, 0]), x.copy()
    UFUNCS[reduction].at(want, indices, updates)
    check(*one_node("ScatterND", x, indices[:, None], updates, reduction=reduction), [want])


@pytest.mark.parametrize("shape", [(3, 2, 5), (2, 4, 3), (3, 0, 5)])
@pytest.mark.parametrize("symbolic", [False, True])
def test_scatter_and_gather_elements(shape, symbolic):
    rng = np.random.default_rng(0)
    x, updates, indices = rng.random((3, 4, 5)), rng.random(shape), rng.integers(-4, 4, shape)
    i, _, j = np.indices(shape)
    want = x.copy()
    np.add.at(want, (i, indices, j), updates)
    check(*one_node("ScatterElements", x, indices, updates, axis=1, reduction="add", symbolic=symbolic), [want])
    check(*one_node("GatherElements", x, indices, axis=1, symbolic=symbolic), [x[i, indices, j]])


def test_scatter_mean_of_integers_is_exact_and_rounds_down():
    big = (1 << 63) - 1
    model = one_node("ScatterElements", [big, -1, 5], [0, 0, 1], [big, big - 1, -2], reduction="mean", opset=29)
    check(*model, [np.array([big - 1, -2, 5])])


@pytest.mark.parametrize("index", [3, -4, 1 << 62])
def test_scatter_checks_its_indices(index):
    with pytest.raises(gearline.InvalidInput, match=f"'node'.*index {index} is out of range"):
        run(*one_node("ScatterND", np.zeros(3), [[1], [index]], np.ones(2)))


@pytest.mark.parametrize(("start", "message"), [(-1, "negative, but is -1"), (3, "out of range")])
def test_a_linear_cache_is_not_overrun(start, message):
    with pytest.raises(gearline.InvalidInput, match=message):
        run(*one_node("TensorScatter", np.zeros((1, 4, 2)), np.ones((1, 2, 2)), [start], opset=24))


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("ScatterND", (np.zeros((3, 2)), [[0]], np.ones((1, 3))), "must be equal"),
        ("GatherND", (np.zeros(3), [[0, 0]]), "2 components"),
        ("GatherElements", (np.zeros((3, 2)), [0]), "one rank"),
    ],
)
def test_shapes_that_do_not_fit(op_type, inputs, message):
    with pytest.raises(gearline.InvalidModel, match=message):
        imported(one_node(op_type, *inputs)[0])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("rows", "width", "count"), [(701, 333, 900), (2, 1003, 400)], ids=["bands", "strips"])
def test_a_scatter_that_threads_share_adds_in_order(rows, width, count, symbolic):
    rng = np.random.default_rng(0)
    x, updates = (rng.normal(size=(n, width)).astype(np.float32) for n in (rows, count))
    indices, want = rng.integers(-rows, rows, (count, 1)), x.copy()
    np.add.at(want, indices[:, 0], updates)
    model, feeds = one_node("ScatterND", x, indices, updates, reduction="add", symbolic=symbolic)
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_value = 1
    for threads in (1, 3):
        np.testing.assert_array_equal(run(model, feeds, threads=threads)[0], want)
