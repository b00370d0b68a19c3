import math
import threading
import time

import pytest

from gearline.runtime import admission as module
from tests.runtime.toy import Mode, feeds, toy_executor

WAIT = 60


@pytest.fixture
def limits(monkeypatch):
    given = []
    monkeypatch.setattr(module.team, "limit", given.append)
    return given


@pytest.fixture
def turns(monkeypatch, limits):
    """Those of a process with two CPUs and so three turns, whose leases outlast the test."""
    monkeypatch.setattr(module, "usable_cpus", lambda: 2)
    monkeypatch.setattr(module, "LEASE", WAIT)
    return module.Turns()


def fill(turns):
    for thread in range(3):
        turns.take(thread, math.inf)


def test_the_team_gets_the_cpus_that_callers_leave(turns, limits, monkeypatch):
    monkeypatch.setattr(module, "usable_cpus", lambda: 3)
    fill(turns)
    assert limits == [1, 0]
    for thread in range(3):
        turns.leave(thread)
    assert limits == [1, 0, 1, None]


def test_those_who_wait_are_admitted_in_order_as_others_leave(turns):
    fill(turns)
    threads = [threading.Thread(target=turns.take, args=(number, math.inf)) for number in (3, 4, 5)]
    for count, thread in enumerate(threads, 1):
        thread.start()
        while len(turns._waiting) < count:
            time.sleep(0.001)
    for leaver, thread in enumerate(threads):
        turns.leave(leaver)
        thread.join(WAIT)
        assert [number for number in range(6) if turns.has_turn(number)] == [leaver + 1, leaver + 2, leaver + 3]


def test_nobody_waits_beyond_their_patience(turns):
    fill(turns)
    turns.take(3, 0.01)
    assert turns.has_turn(3)
    assert not turns._waiting


def test_nobody_waits_for_long_runs(turns, monkeypatch):
    monkeypatch.setattr(module, "LEASE", 0.01)
    fill(turns)
    turns.take(3, math.inf)
    assert all(map(turns.has_turn, range(4)))


def test_a_run_inside_another_leaves_the_outer_one_its_turn():
    thread, seen = threading.get_ident(), []

    def nested(values):
        toy_executor().run(feeds())
        seen.append(module.turns.has_turn(thread))
        return values

    toy_executor(nested).run(feeds(mode=Mode.HOST))
    assert (seen, module.turns.has_turn(thread)) == ([True], False)
