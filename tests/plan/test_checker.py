import pytest

from gearline.errors import InternalError
from gearline.plan.checker import check_memory
from gearline.plan.memory import Buffer, Use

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
