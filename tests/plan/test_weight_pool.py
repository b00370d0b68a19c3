import dataclasses

import numpy as np

import gearline
from gearline.plan.weight_pool import ring
from tests.cpu.kernels.comparing import floats
from tests.support import with_weights


def test_slots_lie_end_to_end_and_wrap():
    slots = ring([40, 40, 30, 30, 30, 100], 100)
    assert [slot.place.start for slot in slots] == [0, 40, 0, 30, 60, 0]
    assert [slot.overwrites for slot in slots] == [(), (), (0,), (1,), (), (2, 3, 4)]


def test_a_constant_that_two_jobs_fetch_counts_once_and_a_file_that_counted_it_twice_loads(tmp_path):
    text = "g (float[4, 64] x) => (y) { a = MatMul(x, u)  b = Add(a, bias)  c = MatMul(b, w)  y = Add(c, bias) }"
    source = with_weights(text, u=floats(64, 64), w=floats(64, 64), bias=floats(64))
    model, feeds = gearline.compile(source, weight_pool=1 << 16), {"x": floats(4, 64)}
    assert model.program.pooled_bytes == model.program.weights.nbytes
    overcounted = dataclasses.replace(model.program, pooled_bytes=model.program.pooled_bytes + 256)
    for program in model.program, overcounted:
        gearline.Model(program, 1).save(tmp_path / "model.gear")
        with gearline.load(tmp_path / "model.gear") as loaded:
            np.testing.assert_equal(loaded.run(feeds), model.run(feeds))
