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
    monkeypatch.setattr(module.pool, "limit", given.append)
    return given


@pytest.fixture
def admission(monkeypatch, limits):
    """Those of a process with two CPUs and so room for three runs, whose leases outlast the test."""
    monkeypatch.setattr(module, "usable_cpus", lambda: 2)
    monkeypatch.setattr(module, "LEASE", WAIT)
    return module.Admission()


def fill(admission):
    for thread in range(3):
        admission.enter(thread, math.inf)


def test_the_pool_gets_the_cpus_that_callers_leave(admission, limits, monkeypatch):
    monkeypatch.setattr(module, "usable_cpus", lambda: 3)
    fill(admission)
    assert limits == [1, 0]
    for thread in range(3):
        admission.leave(thread)
    assert limits == [1, 0, 1, None]


def test_those_who_wait_are_admitted_in_order_as_others_leave(admission):
    fill(admission)
    threads = [threading.Thread(target=admission.enter, args=(number, math.inf)) for number in (3, 4, 5)]
    for count, thread in enumerate(threads, 1):
        thread.start()
        while len(admission._waiting) < count:
            time.sleep(0.001)
    for leaver, thread in enumerate(threads):
        admission.leave(leaver)
        thread.join(WAIT)
        assert [number for number in range(6) if admission.is_admitted(number)] == [leaver + 1, leaver + 2, leaver + 3]


def test_nobody_waits_beyond_their_patience(admission):
    fill(admission)
    admission.enter(3, 0.01)
    assert admission.is_admitted(3)
    assert not admission._waiting


def test_nobody_waits_for_long_runs(admission, monkeypatch):
    monkeypatch.setattr(module, "LEASE", 0.01)
    fill(admission)
    admission.enter(3, math.inf)
    assert all(map(admission.is_admitted, range(4)))


def test_a_run_inside_another_leaves_the_outer_one_its_turn():
    thread, seen = threading.get_ident(), []

    def nested(values):
        toy_executor().run(feeds())
        seen.append(module.admission.is_admitted(thread))
        return values

    toy_executor(nested).run(feeds(mode=Mode.HOST))
    assert (seen, module.admission.is_admitted(thread)) == ([True], False)
