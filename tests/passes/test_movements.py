import numpy as np
import pytest

from gearline.passes.movements import movements
from gearline.passes.rewrite import Settings
from gearline.target import find_target
from tests.support import check, imported, one_node


@pytest.mark.parametrize(
    ("indices", "sliced"),
    [([1, 3, 5], True), ([[-4, -3], [-2, -1]], True), ([-2, 0, 2], False), ([0, 2, 3], False), ([4, 2], False)],
)
def test_a_gather_in_equal_steps_is_a_slice(indices, sliced):
    x = np.arange(21, dtype=np.float32).reshape(3, 7)
    model, feeds = one_node("Gather", x, np.array(indices), constants=[1], axis=1)
    check(model, feeds, [x.take(indices, 1)])
    movements(graph := imported(model), Settings(find_target("host")))
    assert ("gather" not in [node.op.kind for node in graph.nodes]) == sliced
