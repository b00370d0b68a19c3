import numpy as np
import pytest

from gearline.runtime.arrays import address_of, dense

BLOCK = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("array", [BLOCK, BLOCK[1, ::-1], BLOCK.view(np.ma.MaskedArray), np.frombuffer(b"ab", "u1")])
def test_the_address_read_from_an_arrays_header_is_the_one_that_numpy_reports(array):
    """`address_of` relies on the layout of CPython's and NumPy's objects. This fails if either changes."""
    assert id(array) % 8 == 0
    assert address_of(array) == array.ctypes.data


def test_dense_copies_only_what_kernels_cannot_read():
    assert dense(BLOCK, BLOCK.dtype) is BLOCK
    copy = dense(BLOCK.T, BLOCK.dtype)
    assert copy.flags.c_contiguous
    np.testing.assert_array_equal(copy, BLOCK.T)
