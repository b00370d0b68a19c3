import pytest

from gearline.errors import InternalError
from gearline.plan.streams import Order
from gearline.schedule.uses import Buffer, Use
from tests.plan.checker import check_memory, check_streams

A, B, C = Buffer(64), Buffer(64), Buffer(64)
LOW, MIDDLE, HIGH = range(64), range(32, 96), range(64, 128)
CHAIN = [Use((), (A,)), Use((A,), (B,)), Use((B,), (C,))]
IN_PLACE = [Use((), (A,)), Use((A,), (B,), (A,))]


def test_dead_buffers_may_be_overwritten():
    check_memory(CHAIN, {A: LOW, B: HIGH, C: LOW})
    check_memory(IN_PLACE, {A: LOW, B: LOW})


@pytest.mark.parametrize(
    ("uses", "places"),
    [
        pytest.param(CHAIN, {A: LOW, B: LOW, C: HIGH}, id="over its own input"),
        pytest.param([*CHAIN, Use((A,))], {A: LOW, B: HIGH, C: LOW}, id="over a later input"),
        pytest.param([*CHAIN, Use((), (A,))], {A: LOW, B: HIGH, C: LOW}, id="between two parts"),
        pytest.param(IN_PLACE, {A: LOW, B: MIDDLE}, id="in place, but shifted"),
        pytest.param([*IN_PLACE, Use((A,))], {A: LOW, B: LOW}, id="in place of a live input"),
        pytest.param([Use((A,))], {A: LOW}, id="never written"),
    ],
)
def test_bad_plans_are_caught(uses, places):
    with pytest.raises(InternalError):
        check_memory(uses, places)


APART = {A: LOW, B: HIGH, C: range(128, 192)}


def test_streams_that_events_order_pass():
    check_streams(CHAIN, Order((0, 1, 0), ((), (0,), (1,))), {A: LOW, B: HIGH, C: LOW})
    check_streams(CHAIN, Order((0, 1, 1), ((), (), ()), frozenset({1})), APART)
    check_streams([Use((), (A,), in_part=True)] * 2 + [Use((A,))], Order((0, 1), ((), ())), APART)


@pytest.mark.parametrize(
    ("uses", "streams", "waits", "places"),
    [
        pytest.param(CHAIN, (0, 1, 1), ((), (), ()), APART, id="a read that does not wait"),
        pytest.param(CHAIN, (0, 1, 0), ((1,), (0,), (1,)), APART, id="deadlock"),
        pytest.param([*CHAIN[:2], Use((), (C,))], (0, 0, 1), ((), (), (0,)), {**APART, C: LOW}, id="early reuse"),
        pytest.param([Use((), (A,))] * 2, (0, 1), ((), ()), APART, id="two writers"),
    ],
)
def test_races_are_caught(uses, streams, waits, places):
    with pytest.raises(InternalError):
        check_streams(uses, Order(streams, waits), places)
