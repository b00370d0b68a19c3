"""The work of compiling a split is linear in its parts."""

import numpy as np
import pytest

import gearline
from gearline.graph import dims
from gearline.ops.movement import Slice
from tests.support import assert_same, check, imported, one_node, parse

X = np.random.default_rng(0).standard_normal((5, 300), np.float32)


def test_the_parts_of_a_split_share_a_kernel():
    model, feeds = one_node("Split", X, outputs=100, axis=1, num_outputs=100)
    with gearline.compile(model, threads=1) as compiled:
        assert_same(list(compiled.run(feeds).values()), np.split(X, 100, axis=1))
        assert len({task.kernel for task in compiled.program.tasks}) == 1
        assert {task.nodes for task in compiled.program.tasks} == {("node",)}


def test_they_do_when_they_go_straight_into_a_concatenation():
    names = [f"p{n}" for n in range(100)]
    model = parse(f"""g (float[n, 300] x) => (float[] y) {{
        {", ".join(names)} = Split<axis = 1, num_outputs = 100>(x)  y = Concat<axis = 0>({", ".join(names)}) }}""")
    with gearline.compile(model, threads=1) as compiled:
        assert_same(compiled.run({"x": X})["y"], np.concatenate(np.split(X, 100, axis=1)))
        assert len({task.kernel for task in compiled.program.tasks}) == 1


def test_parts_whose_lengths_are_data_have_short_starts():
    lengths = np.random.default_rng(0).multinomial(300, [0.01] * 100)
    model, feeds = one_node("Split", X, lengths, outputs=100, axis=1)
    starts = [node.op.starts[1] for node in imported(model).nodes if isinstance(node.op, Slice)]
    assert max(len(dims.terms_of(start)) for start in starts) <= 32
    check(model, feeds, np.split(X, lengths.cumsum()[:-1], axis=1))
    with pytest.raises(gearline.InvalidInput, match="the sum of the parts"):
        gearline.compile(model).run(feeds | {"x1": lengths + 1})
