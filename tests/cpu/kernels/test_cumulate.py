import pytest

import gearline
from tests.cpu.kernels.comparing import assert_same_bits, floats
from tests.support import parse


@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("double", "f8"), ("float16", "f2"), ("int64", "i8")])
def test_many_rows_are_summed_in_order_as_one_is(tiles, kind, dtype):
    model = parse(f"g ({kind}[3, n, t] x) => (y) <int64 last = {{2}}> {{ y = CumSum(x, last) }}")
    compiled = gearline.compile(model)
    for shape in (3, 13, 37), (3, 16, 16), (3, 1, 5), (3, 0, 4), (3, 7, 0):
        x = (floats(*shape) * 30).astype(dtype)
        if dtype == "f4" and x.size:
            x[..., :2] = 1e30, -1e30  # which any other order would let swallow their neighbours
        want = x.cumsum(-1, "i8" if dtype == "i8" else "f8").astype(dtype)
        assert_same_bits(compiled.run({"x": x})["y"], want)
