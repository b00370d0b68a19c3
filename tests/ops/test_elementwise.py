"""Machine code and NumPy agree on every function of `Map`, and on every cast, for every type."""

import itertools

import numpy as np
import pytest
from onnx import helper

from gearline.graph import dtypes
from gearline.onnx_io.registry import CONVERTERS
from gearline.ops.elementwise import FUNCTIONS
from gearline.system.cpus import host_architecture
from tests.support import interpreted, one_node, run

TARGETS = ["host", "x86-64-v2"] if host_architecture() == "x86_64" else ["host"]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64]
TYPES = [dtypes.BOOL, *INTEGERS, *FLOATS]
BINARY = {
    "add", "sub", "mul", "div", "fmod", "mod", "pow", "max", "min", "and", "or", "xor", "shift_left", "shift_right",
    "equal", "less", "less_equal", "logaddexp",
}  # fmt: skip
TOLERANCES = {dtypes.F16: 2**-10, dtypes.BF16: 2**-7, dtypes.F32: 2e-6, dtypes.F64: 1e-14}  # 1 ulp for the narrow ones


def samples(dtype):
    if dtype == dtypes.BOOL:
        return np.array([False, True, True])
    if dtype in INTEGERS:
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
        numbers = [0, 1, 2, 3, 7, 100, bits - 1, bits, high, high - 1, high // 3, -1, -2, -7, low, low + 1]
        return np.array([n for n in numbers if n >= low], dtype)
    numbers = [0.0, 1, 0.5, 1.5, 2.5, 3, 0.3, 1e-3, 7.7, 60, 2049, 65504, 1e-40, np.inf]
    return np.array([np.nan, *numbers, *(-n for n in numbers)]).astype(dtype)


@pytest.fixture
def compare(monkeypatch):
    """Runs `build(b, *inputs)`, which gives named values, on both engines. No ONNX operator takes all types."""

    def compare(build, inputs, target, *, exact):
        names = []

        def converter(b, *values):
            results = build(b, *values)
            # Joined by type, they need few kernels.
            groups = {x.dtype: [y for y in results.values() if y.dtype == x.dtype] for x in results.values()}
            names[:] = [[name for name, y in results.items() if y.dtype == dtype] for dtype in groups]
            joined = [b.concat([b.unsqueeze(x, 0) for x in group], 0) for group in groups.values()]
            return (joined * len(b.wanted))[: len(b.wanted)]

        monkeypatch.setitem(CONVERTERS, ("test", "Probe"), converter)
        model, feeds = one_node("Probe", *inputs, domain="test", outputs=len(TYPES) if exact else 2)
        wanted = interpreted(model, feeds)
        for group, gots, wants in zip(names, run(model, feeds, target=target), wanted, strict=False):
            assert gots.dtype == wants.dtype
            for name, got, want in zip(group, gots, wants, strict=True):
                if want.dtype not in FLOATS:
                    np.testing.assert_array_equal(got, want, name)
                    continue
                # GELU's bound is looser where its result is tiny.
                rtol, atol = (0, 0) if exact else (TOLERANCES[want.dtype], 1e-6 if name == "gelu" else 2e-45)
                np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol, err_msg=name)

    return compare


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_functions(compare, dtype, target):
    kind = "f" if dtype in FLOATS else "i" if dtype in INTEGERS else "b"

    def build(b, x, y):
        names = [name for name, function in FUNCTIONS.items() if kind in function.kinds]
        return {name: b.map(name, x, *[y] * (name in BINARY)) for name in names}

    pairs = np.array(list(itertools.product(samples(dtype), repeat=2)), dtype)
    compare(build, [np.resize(column, -(-len(pairs) // 16) * 16) for column in pairs.T], target, exact=False)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_casts(compare, dtype, target):
    def build(b, x, small):
        # A float outside an integer type's range has no defined result.
        return {to.name: b.cast(small if dtype in FLOATS and to in INTEGERS else x, to) for to in TYPES}

    inputs = [np.resize(samples(dtype), 32), np.linspace(0, 127, 32).astype(dtype)]
    compare(build, inputs, target, exact=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [dtypes.F16, dtypes.BF16], ids=str)
def test_narrow_floats_round_to_even(dtype, target):
    last = int(np.array(np.inf, dtype).view(np.uint16))
    every = np.arange(1, last, dtype=np.uint16).view(dtype).astype(np.float32)
    ties = every[:-1] + np.diff(every) / 2
    x = np.concatenate([every, -ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))])
    (got,) = run(*one_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype)), target=target)
    np.testing.assert_array_equal(got.view(np.uint16), x.astype(dtype).view(np.uint16))
