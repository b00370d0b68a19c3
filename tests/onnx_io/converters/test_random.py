"""The statistical limits are about five standard deviations, and all seeds are fixed."""

import numpy as np
import pytest

import gearline
from tests.support import assert_same, interpreted, one_node, parse, run

N = 40_000


def draw(op_type, *inputs, **attributes):
    return run(*one_node(op_type, *inputs, **attributes), seed=1)


def two_runs(model, **options):
    with gearline.compile(model, engines=["native"], **options) as compiled:
        return [compiled.run({})["y0"].tolist() for _ in range(2)]


def test_each_run_is_fresh_and_a_seed_repeats_them():
    model, _ = one_node("RandomUniform", shape=[8])
    first, second = two_runs(model, seed=1)
    assert first != second
    assert two_runs(model, seed=1) == [first, second]
    assert two_runs(model, seed=2)[0] != first
    assert two_runs(model)[0] != two_runs(model)[0]


def test_a_node_with_a_seed_is_the_same_on_every_run_and_engine():
    model, _ = one_node("RandomUniform", shape=[3, 37], seed=5.0)
    assert two_runs(model) == [interpreted(model, {})[0].tolist()] * 2
    assert two_runs(one_node("RandomUniform", shape=[3, 37], seed=6.0)[0]) != two_runs(model)


def test_twins_are_independent_and_all_readers_see_one_draw():
    model = parse("""g (float[n] x) => (a, b, minus) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  minus = Neg(a)
    }""")
    a, b, minus = run(model, {"x": np.zeros(N, np.float32)}, seed=1)
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.025
    assert abs(np.corrcoef(a[1:], a[:-1])[0, 1]) < 0.025
    assert_same(minus, -a)


def test_rounds_of_a_loop_differ():
    model = parse("""g (int64 n) => (ys) {
        ys = Loop(n, "") <body = body (int64 i, bool go) => (bool again, float[2] y) {
            again = Identity(go)  y = RandomUniform<shape = [2], seed = 1.0>()
        }>
    }""")
    assert len(np.unique(run(model, {"n": np.array(4)})[0])) == 8


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_uniform(dtype):
    (x,) = draw("RandomUniformLike", np.zeros(N, dtype), low=-1.0, high=3.0)
    assert x.dtype == dtype
    assert -1 <= x.min() < x.max() < 3
    assert abs(np.histogram(x.astype(np.float64), 8, (-1, 3))[0] / N - 1 / 8).max() < 0.01


@pytest.mark.parametrize("seed", [None, 3.0])
def test_normal(seed):
    z = (draw("RandomNormal", shape=[N], mean=2.0, scale=3.0, seed=seed)[0] - 2) / 3
    assert abs(z.mean()) < 0.025
    assert abs(z.std() - 1) < 0.02
    assert abs((abs(z) < 1).mean() - 0.6827) < 0.012


def test_bernoulli():
    never, some, always = draw("Bernoulli", np.tile(np.float32([0, 0.3, 1]), (N, 1)))[0].mean(0)
    assert (never, always) == (0, 1)
    assert abs(some - 0.3) < 0.012


def test_multinomial():
    (x,) = draw("Multinomial", np.float32([[-np.inf, 500, 500 + np.log(3), -np.inf]]), sample_size=N)
    assert set(x.ravel()) == {1, 2}
    assert abs((x == 2).mean() - 0.75) < 0.012


@pytest.mark.parametrize(("training", "kept"), [(True, 0.75), (False, 1)])
def test_dropout(training, kept):
    y, mask = draw("Dropout", np.ones(N, np.float32), np.float32(0.25), training, outputs=2)
    assert abs(mask.mean() - kept) < 0.012
    assert_same(y, (mask / kept).astype(np.float32))
