import numpy as np

import gearline
from gearline.program.opcodes import Private
from tests.support import assert_same, parse


def test_a_repeated_run_does_not_inherit_the_last_segments_scratch_stride():
    """Threads would share scratch memory. That race may not show, so the register is spoilt on purpose."""
    x = np.random.default_rng(0).standard_normal((512, 64), np.float32)
    with gearline.compile(parse("g (float[n, 64] x) => (float[] y) { y = Softmax(x) }")) as model:
        first = model.run({"x": x})["y"]
        (instance,) = model._executor._instances
        words = instance._context.words
        stride, words[Private.SCRATCH_STRIDE] = words[Private.SCRATCH_STRIDE], 0
        assert_same(model.run({"x": x})["y"], first, 0, 0)
        assert words[Private.SCRATCH_STRIDE] == stride > 0
