import threading
import time

import pytest

import gearline
from gearline.serving.batching import Batcher, Item
from gearline.system.deadline import stop_if_abandoned

WAIT = 60


class Held:
    """A batcher of one lane, whose first run lasts until `release`. It doubles numbers, and refuses negative ones."""

    def __init__(self):
        self.batches, self.started, self.gate = [], threading.Event(), threading.Event()
        self.batcher = Batcher(self.run, 1, "It is closed.")
        self.first = self.submit(0)
        assert self.started.wait(WAIT)  # so a lone request waits for nobody

    def run(self, values):
        self.batches.append(values)
        self.started.set()
        while len(self.batches) == 1 and not self.gate.is_set():
            stop_if_abandoned()
            time.sleep(0.001)
        if min(values) < 0:
            raise gearline.InvalidInput("negative")
        return [2 * value for value in values]

    def submit(self, *values, share=0.25, group=None):
        return self.batcher.submit([Item(value, share, group) for value in values])

    def release(self):
        self.gate.set()
        self.batcher.close()
        return self.batches[1:]


def test_requests_that_wait_are_merged_up_to_the_budget():
    held = Held()
    futures = [held.submit(value) for value in range(1, 7)]
    assert held.release() == [[1, 2, 3, 4], [5, 6]]
    assert [future.result(0) for future in futures] == [[2], [4], [6], [8], [10], [12]]
    with pytest.raises(gearline.Error, match="It is closed"):
        held.submit(1)


def test_only_equal_groups_are_merged_and_a_full_share_runs_alone():
    held = Held()
    for value, share, group in (1, 0.1, "a"), (2, 0.1, "b"), (3, 1, "a"), (4, 0.1, "a"), (5, 7, "b"):
        held.submit(value, share=share, group=group)
    assert held.release() == [[1, 4], [2], [3], [5]]


def test_a_small_request_passes_a_large_one():
    held = Held()
    large, _ = held.submit(*range(10, 20)), held.submit(1)
    assert held.release() == [[10, 11, 12, 13], [1, 14, 15, 16], [17, 18, 19]]
    assert large.result(0) == list(range(20, 40, 2))


def test_one_bad_request_fails_alone():
    held = Held()
    futures = [held.submit(*values, share=0.1) for values in ([1], [2, 3], [-4, 5], [6])]
    held.release()
    assert isinstance(futures.pop(2).exception(0), gearline.InvalidInput)
    assert [future.result(0) for future in futures] == [[2], [4, 6], [12]]


def test_cancelling_drops_what_waits_and_stops_a_run_that_nobody_needs():
    held = Held()
    dropped, kept = held.submit(1), held.submit(2)
    assert dropped.cancel()
    assert held.first.cancel()
    assert kept.result(WAIT) == [4]
    assert held.release() == [[2]]
