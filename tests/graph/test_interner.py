import numpy as np
import pytest

from gearline.graph.dtypes import BF16
from gearline.graph.interner import Interner


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.int8, np.complex128])
def test_equal_arrays_become_one_whatever_their_strides(dtype):
    interner, x = Interner(), np.arange(12).reshape(3, 4).astype(dtype)
    assert interner.intern(x) is interner.intern(np.asfortranarray(x)[None])
    assert interner.intern(x[:1, :1]) is interner.intern(x[0, 0, ...].copy())


def test_bits_decide_even_outside_the_sample():
    interner, zeros = Interner(), np.zeros(1000, np.float32)
    signed = zeros.copy()
    signed[1] = -0.0
    distinct = [interner.intern(x) for x in (zeros, signed, zeros.view(np.int32), zeros.reshape(10, 100))]
    assert len(set(map(id, distinct))) == 4
    assert interner.intern(zeros + np.nan) is interner.intern(zeros + np.nan)
