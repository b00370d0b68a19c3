import random

import pytest

from gearline.graph import dims
from gearline.plan.checker import check_memory
from gearline.plan.memory import Buffer, Use, lay_out


@pytest.mark.parametrize("seed", range(20))
def test_an_order_chosen_at_typical_sizes_is_sound_at_all_others(seed):
    rng, n = random.Random(seed), dims.Symbol("n")
    buffers, uses = [], []
    for _ in range(40):
        reads = tuple(rng.sample(buffers, min(len(buffers), rng.randint(0, 2))))
        buffers.append(Buffer(rng.choice([4, 1000, n.dim * 4, n.dim * n.dim])))
        uses.append(Use(reads, (buffers[-1],), tuple(x for x in reads if x.size == buffers[-1].size)))
    layout = lay_out(uses, set(buffers))
    for length in (0, 1, 128, 5000):

        def number(dim, length=length):
            return dims.substitute(dim, {n: length})

        starts, _ = layout.offsets(number, int.__add__, lambda ends: max(ends, default=0))
        check_memory(uses, {x: range(starts[x], starts[x] + number(x.size)) for x in buffers})
