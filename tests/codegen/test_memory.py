"""The instructions that loads and stores become."""

import numpy as np
import pytest

from gearline.codegen.builder import routine
from gearline.graph.dtypes import F32
from gearline.target import find_target
from tests.support import check, one_node

AVX2 = find_target("x86-64-v3")


@pytest.mark.parametrize(
    "index", [lambda i: 2 * i, lambda i: 3 * i + 1, lambda i: 99 - i, lambda i: i // 2 + i % 2 * 500]
)
def test_small_strides_reversals_and_repeats_are_not_gathered(index):
    def body(k, x, y):
        for i in k.vectors(45):
            y[i] = x[index(i)]

    assert "llvm.masked" not in routine("f", AVX2, [F32, F32], body).text


def test_small_strides_are_not_scattered_where_masked_stores_are_fast():
    def body(k, x, y):
        for i in k.vectors(45):
            y[3 * i + 1] = x[i]

    assert "scatter" not in routine("f", find_target("x86-64-v4"), [F32, F32], body).text


@pytest.mark.parametrize("dtype", ["f4", "u1", "i8", "f2", "?"])
@pytest.mark.parametrize("channels", [2, 3])
def test_planes_are_interleaved(dtype, channels):
    x = np.random.default_rng(0).integers(0, 99, (2, channels, 45)).astype(dtype)
    check(*one_node("Transpose", x, perm=[0, 2, 1]), [x.swapaxes(1, 2)])


@pytest.mark.parametrize("dtype", ["f4", "u1", "i8", "f2", "?"])
@pytest.mark.parametrize("step", [-3, -1, 1, 2, 4])
def test_strided_slices_of_any_length(dtype, step):
    for length in 7, 45, 67:
        x = np.random.default_rng(0).integers(0, 99, (3, length)).astype(dtype)
        bounds = ([-1], [-99]) if step < 0 else ([0], [99])
        check(*one_node("Slice", x, *bounds, [1], [step], constants=[1, 2, 3, 4]), [x[:, ::step]])


def test_interleaved_rounds_take_turns_after_what_they_share():
    def body(k, x, y):
        factor = x[0]
        for i in k.interleaved([1, 2]):
            y[i] = k.intrinsic("sqrt", x[i] * (factor + factor))

    lines = routine("f", AVX2, [F32, F32], body).text.splitlines()
    found = [word for line in lines for word in ("fadd", "fmul", "= call", "store") if word in line]
    assert found == ["fadd", "fmul", "fmul", "= call", "= call", "store", "store"]
