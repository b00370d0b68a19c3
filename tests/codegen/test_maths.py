"""The error bounds and special values of the vector maths, in machine code."""

import math

import numpy as np
import onnx.defs
import pytest

from gearline.codegen.maths import ERROR_BOUNDS, GELU_BOUNDS
from gearline.system.cpus import host_architecture
from tests.support import one_node, run

TARGETS = ["host", "x86-64-v2"] if host_architecture() == "x86_64" else ["host"]
EXACT = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": np.vectorize(lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
    "sin": np.sin,
    "cos": np.cos,
    "pow": np.power,
}
UNARY = sorted(set(ERROR_BOUNDS) - {"pow"})
TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max


def both(name, target, *operands):
    """The compiled result, and the exact one as float64."""
    operands = [np.asarray(x, np.float32) for x in operands]
    if not onnx.defs.has(name.capitalize()):
        pytest.skip("this release of onnx lacks the operator")
    opset = min(29, onnx.defs.onnx_opset_version())
    (got,) = run(*one_node(name.capitalize(), *operands, opset=opset, symbolic=True), target=target)
    with np.errstate(all="ignore"):
        return got, EXACT[name](*(x.astype(np.float64) for x in operands))


def worst_error(got, exact):
    normal = (abs(exact) > 2 * TINY) & (abs(exact) < HUGE)
    assert normal.sum() > normal.size / 10
    return np.max(abs(got[normal] / exact[normal] - 1))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", UNARY)
def test_error_bound(name, target):
    every_size = np.arange(0x00800000, 0x7F800000, 30011, dtype=np.uint32).view(np.float32)
    near_zeros = np.arange(1, 1 << 23, 401) * (math.pi / 2)
    dense = np.concatenate([np.linspace(0, 2, 40001), np.linspace(2, 89, 40001)])
    x = np.concatenate([every_size, near_zeros, dense])
    assert worst_error(*both(name, target, np.concatenate([x, -x]))) <= ERROR_BOUNDS[name]


@pytest.mark.parametrize("target", TARGETS)
def test_error_bound_of_pow(target):
    rng = np.random.default_rng(0)
    base = np.exp(rng.uniform(-1, 1, 100_000) * rng.choice([1e-4, 0.5, 87], 100_000)).astype(np.float32)
    with np.errstate(divide="ignore"):
        exponent = rng.uniform(-88, 88, base.size) / np.log(base)
    assert worst_error(*both("pow", target, base, exponent)) <= ERROR_BOUNDS["pow"]


@pytest.mark.parametrize("target", TARGETS)
def test_error_bounds_of_gelu(target):
    x = np.concatenate([np.linspace(-20, 20, 200_000), np.geomspace(1e-30, 1e30, 999), -np.geomspace(1e-30, 1e30, 999)])
    got, exact = both("gelu", target, x)
    assert np.max(abs((got - exact) / x)) <= GELU_BOUNDS[0]
    assert worst_error(got[x > -5.5], exact[x > -5.5]) <= GELU_BOUNDS[1]


def assert_rounded(got, exact):
    """Equal to the nearest float32, with the sign of a zero too."""
    with np.errstate(over="ignore"):
        want = exact.astype(np.float32)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", [*UNARY, "gelu"])
def test_special_values(name, target):
    saturating = [200, -200, 1e30, -1e30]
    extra = {"log": [1, -1], "log1p": [-1, -2], "sin": [], "cos": []}.get(name, saturating)
    assert_rounded(*both(name, target, [np.nan, np.inf, -np.inf, 0.0, -0.0, *extra]))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "start"), [("tanh", 10), ("erf", 4.5), ("sigmoid", 18)])
def test_saturates_to_exactly_one(name, start, target):
    got, _ = both(name, target, np.linspace(0, 40, 40001))
    assert got.max() == 1
    assert (got[int(start * 1000) :] == 1).all()


@pytest.mark.parametrize("target", TARGETS)
def test_special_values_of_pow(target):
    bases = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 4, -4, 0.25, -0.25, 9]
    exponents = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -1.5, 2**24 - 1, 1e30]
    assert_rounded(*both("pow", target, *(grid.ravel() for grid in np.meshgrid(bases, exponents))))
