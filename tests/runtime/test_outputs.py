import numpy as np

import gearline
from tests.support import parse


def test_a_huge_output_takes_the_memory_of_one_that_is_gone_and_of_no_other():
    text = "g (float[1] x, int64[1] n) => (y) { y = Expand(x, n) }"
    with gearline.compile(parse(text)) as model:

        def filled(value, length=9 << 20):
            return model.run({"x": np.float32([value]), "n": np.int64([length])})["y"]

        first = filled(1)
        address, kept = first.ctypes.data, first[5:][::2]
        del first
        second = filled(2)
        assert not np.shares_memory(second, kept)
        assert (kept == 1).all()
        del kept
        third, longer = filled(3, (9 << 20) - 7), filled(4, 10 << 20)
        assert third.ctypes.data == address
        assert third.flags.carray
        assert [np.unique(y).tolist() for y in (second, third, longer)] == [[2], [3], [4]]
