import random
from dataclasses import replace

import pytest

from gearline.errors import InternalError
from gearline.plan.streams import Cost, choose_streams, dependencies, order_of
from gearline.schedule.uses import Buffer, Use
from tests.plan.checker import check_streams


def chains(count, length):
    return [[n - 1] if n % length else [] for n in range(count * length)]


@pytest.mark.parametrize("seed", range(10))
def test_every_event_that_is_left_is_needed(seed):
    rng, buffers = random.Random(seed), [Buffer(64) for _ in range(25)]
    uses = [Use(tuple(rng.sample(buffers[:n], min(n, 3))), (buffer,)) for n, buffer in enumerate(buffers)]
    order = order_of([rng.randrange(4) for _ in uses], dependencies(uses))
    check_streams(uses, order, {})
    assert any(order.waits)
    for step, waits in enumerate(order.waits):
        for wait in waits:
            fewer = (*order.waits[:step], tuple(set(waits) - {wait}), *order.waits[step + 1 :])
            with pytest.raises(InternalError):
                check_streams(uses, replace(order, waits=fewer), {})


@pytest.mark.parametrize("most", [2, 3, 4])
def test_chains_of_small_tasks_stay_whole_and_are_spread_evenly(most):
    streams = choose_streams([Cost(2000, 1)] * 600, chains(12, 50), most)
    assert [streams.count(n) for n in range(most)] == [600 // most] * most
    assert not any(order_of(streams, chains(12, 50)).waits)


@pytest.mark.parametrize(
    ("costs", "needs"),
    [
        pytest.param([Cost(2000, 1)] * 400, chains(1, 400), id="one chain"),
        pytest.param([Cost(500_000, 16)] * 40, chains(4, 10), id="tasks that threads can share"),
        pytest.param([Cost(100, 1)] * 40, chains(4, 10), id="too little work"),
        pytest.param([Cost(2000, 1)] * 100 + [Cost(9_000_000, 64)], [*chains(2, 50), [49, 99]], id="a small share"),
    ],
)
def test_one_stream_is_kept_where_more_do_not_pay(costs, needs):
    assert set(choose_streams(costs, needs, 4)) == {0}
