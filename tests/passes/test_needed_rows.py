import numpy as np
import pytest

import gearline
from gearline.ops.products import MatMul
from gearline.passes.needed_rows import needed_rows
from gearline.passes.norms import norms
from tests.support import check, imported, run, with_weights

RANDOM = np.random.default_rng(0)
X, W, ROWS = (RANDOM.standard_normal(shape).astype(np.float32) for shape in ((2, 5, 8), (8, 8), (5, 1)))
FEEDS = {"x": X, "i": np.array(-2)}


def layer(pick, outputs="y", middle="Tanh(a)"):
    return with_weights(
        f"""g (float[b, n, 8] x, int64 i) => ({outputs}) {{
            a = MatMul(x, w)  t = {middle}  c = MatMul(t, w)  s = Add(a, c)  z = LayerNormalization(s, scale)
            y = {pick} }}""",
        w=W,
        scale=W[0],
        rows=ROWS,
        first=0,
        one=[1],
        two=[2],
        last=[-1],
    )


def shapes_of_products(model):
    norms(graph := imported(model), None)
    needed_rows(graph, None)
    return [node.output.shape for node in graph.nodes if isinstance(node.op, MatMul)]


@pytest.mark.parametrize("middle", ["Tanh(a)", "Mul(a, a)"])
@pytest.mark.parametrize("pick", ["Gather<axis = 1>(z, first)", "Gather<axis = 1>(z, i)", "Gather<axis = 1>(z, last)"])
def test_products_compute_only_the_picked_row(pick, middle):
    model = layer(pick, middle=middle)
    assert [shape[1] for shape in shapes_of_products(model)] == [1, 1]
    check(model, FEEDS, atol=1e-5)


def test_a_slice_picks_too():
    model = with_weights(
        "g (float[2, 5, 8] x) => (y) { a = MatMul(x, w)  z = Mul(a, rows)  y = Slice(z, one, two, one) }",
        w=W,
        rows=ROWS,
        one=[1],
        two=[2],
    )
    assert shapes_of_products(model) == [(2, 1, 8)]
    check(model, {"x": X}, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "whole"),
    [
        (layer("Gather<axis = 2>(z, first)"), [True, True]),
        (layer("Gather<axis = 1>(z, first)", outputs="y, z"), [True, True]),
        (layer("Gather<axis = 1>(z, first)", outputs="y, t"), [True, False]),
        (layer("Gather<axis = 1>(z, first)", middle="Softmax<axis = 1>(a)"), [True, False]),
    ],
)
def test_rows_that_others_need_are_kept(model, whole):
    assert [shape[1] != 1 for shape in shapes_of_products(model)] == whole
    check(model, FEEDS, atol=1e-5)


def test_the_index_is_still_checked():
    with pytest.raises(gearline.InvalidInput, match="Gather:y"):
        run(layer("Gather<axis = 1>(z, i)"), FEEDS | {"i": np.array(5)})
