import numpy as np
import pytest

from gearline.cpu.pipeline import PIPELINE
from gearline.fallback.interpreter import interpret
from gearline.passes.pipeline import optimise
from gearline.passes.rewrite import Settings
from gearline.target import find_target
from tests.support import assert_same, imported, one_node


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "znver4", "neoverse-n1"])
@pytest.mark.parametrize(("op_type", "dtype"), [("MatMul", np.float32), ("MatMulInteger", np.int8)])
def test_the_numpy_meaning_of_a_product_in_several_panels(op_type, dtype, target):
    x, w = (np.random.default_rng(0).integers(-9, 9, shape) for shape in ((3, 10), (10, 150)))
    graph = imported(one_node(op_type, x.astype(dtype), w.astype(dtype), constants=[1])[0])
    optimise(graph, Settings(find_target(target)), PIPELINE)
    assert_same(interpret(graph, [x.astype(dtype)]), [(x @ w).astype(np.int32 if dtype == np.int8 else dtype)], 0, 0)
