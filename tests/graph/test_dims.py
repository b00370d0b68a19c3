"""Every simplification and proof, against evaluation by brute force."""

import itertools
import operator
import random

import pytest

from gearline.graph import dims
from gearline.graph.dims import Symbol

A, B, C = Symbol("a", 0, 9), Symbol("b", 1, 4), Symbol("c", -3, 3)
BELOW = Symbol("i", below=B.dim)
POINTS = [
    {A: a, B: b, C: c, BELOW: i}
    for a, b, c in itertools.product((0, 1, 2, 5, 8, 9), range(1, 5), (-3, -1, 0, 2, 3))
    for i in range(b)
]
FUNCTIONS = [
    (operator.add, operator.add, 2),
    (operator.sub, operator.sub, 2),
    (operator.mul, operator.mul, 2),
    (dims.minimum, min, 2),
    (dims.maximum, max, 2),
    (dims.select, lambda test, a, b: a if test >= 0 else b, 3),
]


def random_dim(rng, depth):
    """A dim, and its value at each point by plain arithmetic."""
    if depth == 0 or rng.random() < 0.1:
        leaf = rng.choice([A, B, C, BELOW, rng.randint(-4, 8)])
        return leaf.dim if isinstance(leaf, Symbol) else leaf, [point.get(leaf, leaf) for point in POINTS]
    if rng.random() < 0.3:
        (x, xs), (n, ns) = random_dim(rng, depth - 1), random_dim(rng, rng.randrange(2))
        n, ns = (n, ns) if min(ns) > 0 else (4, [4] * len(POINTS))
        function = rng.choice([operator.floordiv, operator.mod])
        return function(x, n), list(map(function, xs, ns))
    symbolic, plain, count = rng.choice(FUNCTIONS)
    args, values = zip(*(random_dim(rng, depth - 1) for _ in range(count)), strict=True)
    return symbolic(*args), list(map(plain, *values))


@pytest.mark.parametrize("seed", range(10))
def test_values_bounds_and_proofs_hold(seed):
    rng = random.Random(seed)
    for _ in range(100):
        (x, xs), (y, ys) = random_dim(rng, 3), random_dim(rng, 2)
        for n in rng.sample(range(len(POINTS)), 12):
            assert dims.substitute(x, POINTS[n]) == xs[n], x
        low, high = dims.bounds(x)
        assert low <= min(xs) <= max(xs) <= high, x
        gaps = list(map(operator.sub, xs, ys))
        assert not dims.at_most(x, y + max(gaps) - 1), (x, y)
        assert not dims.at_most(y + min(gaps) + 1, x), (x, y)
        if (quotient := dims.exact_quotient(x, y)) is not None:
            assert quotient * y == x


def test_an_index_taken_apart_comes_together_again():
    shape, position = (A.dim, B.dim, 6), Symbol("p").dim
    assert dims.dot(dims.unravel(position, shape), dims.dense_strides(shape)) == position


def test_lengths_of_slices_of_slices_do_not_nest():
    n = length = Symbol("n").dim
    for _ in range(100):
        length = dims.maximum(length - dims.minimum(length, 1), 0)
    assert length == dims.maximum(n - 100, 0)


def test_repeated_halving_keeps_divisors_in_a_register():
    length = Symbol("n").dim
    for _ in range(100):
        length = (length + 1) // 2 + 1
    atom = dims.as_atom(length - dims.terms_of(length).get((), 0))
    assert atom is None or atom.args[1] < 1 << 63


def test_the_text_of_a_deep_dim_is_short():
    length = Symbol("n").dim
    for _ in range(60):
        length = dims.select(C.dim, length, length // 3)
    assert len(str(length)) < 100


@pytest.mark.parametrize("seed", range(3))
def test_four_functions_compute_every_dim(seed):
    functions = {"floordiv": operator.floordiv, "min": min, "max": max, "select": lambda t, a, b: a if t >= 0 else b}

    def value(dim, point):
        def factor(atom):
            return point[atom] if atom in point else dims.compute(atom, lambda arg: value(arg, point), functions)

        return sum(c * dims.product(map(factor, monomial)) for monomial, c in dims.terms_of(dim).items())

    rng = random.Random(seed)
    for _ in range(50):
        (x, xs), n = random_dim(rng, 3), rng.randrange(len(POINTS))
        assert value(x, POINTS[n]) == xs[n], x
    for point in POINTS:
        assert value(dims.broadcast(A.dim, B.dim), point) == (point[B] if point[A] == 1 else point[A])


def test_a_bound_beyond_the_range_of_floats_can_be_divided():
    symbols = [dims.Symbol(f"n{i}") for i in range(32)]
    third = dims.product(symbol.dim for symbol in symbols) // 3
    assert dims.substitute(third, dict.fromkeys(symbols, 2)) == 2**32 // 3
