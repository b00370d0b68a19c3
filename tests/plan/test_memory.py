import random

import pytest

from gearline.graph import dims
from gearline.plan import memory
from gearline.plan.memory import lay_out
from gearline.plan.streams import dependencies, order_of
from gearline.schedule.uses import Buffer, Use
from tests.plan.checker import check_memory, check_streams


@pytest.fixture(params=[1000, 7], ids=["packed", "shelved"])
def most_packed(request, monkeypatch):
    monkeypatch.setattr(memory, "_MOST_PACKED", request.param)


@pytest.mark.parametrize("seed", range(20))
def test_an_order_chosen_at_typical_sizes_is_sound_at_all_others(most_packed, seed):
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


def placed(uses, order=None):
    buffers = {buffer for use in uses for buffer in use.writes}
    starts, total = lay_out(uses, buffers, order).offsets(int, int.__add__, lambda ends: max(ends, default=0))
    return {x: range(starts[x], starts[x] + x.size) for x in buffers}, total


def chain(*sizes):
    buffers = [Buffer(size) for size in sizes]
    return [Use(tuple(buffers[n - 1 : n]), (buffer,)) for n, buffer in enumerate(buffers)]


@pytest.mark.parametrize("seed", range(40))
def test_random_streams_share_bytes_only_where_events_order_them(most_packed, seed):
    rng = random.Random(seed)
    buffers, uses = [], []
    for _ in range(40):
        reads = tuple(rng.sample(buffers[-8:], min(len(buffers), rng.randint(0, 2))))
        buffers.append(Buffer(rng.choice([64, 128, 192, 1024])))
        uses.append(Use(reads, (buffers[-1],), tuple(x for x in reads if x.size == buffers[-1].size)))
    streams = [rng.randrange(2 + seed % 3) for _ in uses]
    order = order_of(streams, dependencies(uses), rng.sample(range(1, 40), seed % 2))
    uses.append(Use(tuple(rng.sample(buffers, 2))))
    check_streams(uses, order, placed(uses, order)[0])


def test_each_stream_reuses_its_own_memory():
    uses = chain(*[64] * 50) + chain(*[64] * 50)
    assert placed(uses)[1] == 2 * 64
    assert placed(uses, order_of([0] * 50 + [1] * 50, dependencies(uses)))[1] == 4 * 64


def test_a_chain_that_defeats_largest_first_is_packed_tightly():
    uses = chain(640, 384, 384, 640)
    places, total = placed(uses)
    check_memory(uses, places)
    assert total == 640 + 384


def test_shelves_are_reused_within_each_stream(monkeypatch):
    monkeypatch.setattr(memory, "_MOST_PACKED", 1)
    uses = chain(*[128, 192] * 50) + chain(*[128, 192] * 50)
    assert placed(uses)[1] <= 3 * 192
    assert placed(uses, order_of([0] * 100 + [1] * 100, dependencies(uses)))[1] <= 5 * 192


@pytest.mark.parametrize("all_live", [False, True])
def test_the_work_of_planning_is_linear_in_the_buffers(monkeypatch, all_live):
    monkeypatch.setattr(memory, "_MOST_PACKED", 100)
    conflicts, steps = memory._Lifetimes.conflicts, []
    monkeypatch.setattr(memory._Lifetimes, "conflicts", lambda lives, n: steps.append(n) or conflicts(lives, n))

    def work(count):
        """The pairs of buffers that are compared, and the terms in the offsets."""
        uses = chain(*[64] * count)
        buffers = tuple(use.writes[0] for use in uses)
        steps.clear()
        layout = lay_out([*uses, Use(buffers if all_live else ())], set(buffers))
        total = layout.offsets(int, int.__add__, lambda ends: steps.append(len(all_ := [*ends])) or max([0, *all_]))[1]
        assert total <= 64 * (count if all_live else 4)
        return sum(steps)

    assert work(4000) <= 4 * work(1000)
