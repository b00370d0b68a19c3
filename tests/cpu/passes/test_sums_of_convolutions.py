import pytest

import gearline
from tests.cpu.kernels.comparing import compare, floats
from tests.support import with_weights


@pytest.mark.parametrize(("bias", "outputs", "convolutions"), [(", s", "y", 1), ("", "y", 1), ("", "y, p", 2)])
def test_two_results_that_are_only_added_come_from_one_product(bias, outputs, convolutions):
    text = f"""g (float[n, 16, 80, 90] a, float[n, 24, 80, 90] c) => ({outputs}) {{
        p = Conv(a, u{bias})  q = Conv(c, w, t)  sum = Add(p, q)  y = Relu(sum) }}"""
    model = with_weights(text, u=floats(160, 16, 1, 1), w=floats(160, 24, 1, 1), s=floats(160), t=floats(160))
    compare(model, {"a": floats(2, 16, 80, 90), "c": floats(2, 24, 80, 90)}, kinds=set())
    assert sum(task.kind in ("conv", "matmul") for task in gearline.compile(model).program.tasks) == convolutions
