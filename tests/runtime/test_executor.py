import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gearline import Error, InvalidInput
from gearline.runtime.executor import Executor
from tests.runtime.toy import Mode, feeds, toy_executor, toy_program


def test_runs_overlap():
    meeting = threading.Barrier(3, timeout=60)

    def meet(values):
        meeting.wait()
        return values

    executor = toy_executor(meet)
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda n: executor.run(feeds(n, mode=Mode.HOST))["y"].tolist(), [1, 2, 3])
        assert list(results) == [[1], [1, 2], [1, 2, 3]]


def test_many_callers_with_mixed_shapes_get_their_own_results():
    executor = toy_executor()
    sizes = np.random.default_rng(0).choice([0, 5, 5, 5, 3000], 1000)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda n: np.array_equal(executor.run(feeds(n))["y"], np.arange(n) + 1), sizes))


def test_a_call_site_is_prepared_once_on_first_use():
    prepared = []
    executor = Executor(toy_program(), lambda program, call: prepared.append(call.nodes) or list, 1)
    executor.run(feeds())
    assert prepared == []
    for _ in range(2):
        executor.run(feeds(mode=Mode.HOST))
    assert prepared == [("odd",)]


def test_close_waits_for_a_run_in_flight():
    inside, release = threading.Event(), threading.Event()

    def pause(values):
        inside.set()
        release.wait(60)
        return values

    executor = toy_executor(pause)
    with ThreadPoolExecutor(2) as pool:
        run = pool.submit(executor.run, feeds(mode=Mode.HOST))
        inside.wait(60)
        closing = pool.submit(executor.close)
        with pytest.raises(TimeoutError):
            closing.result(0.05)
        release.set()
        assert run.result()["y"].tolist() == [1, 2, 3, 4]
    with pytest.raises(Error, match="closed"):
        executor.run(feeds())


def test_close_lets_go_of_the_weights():
    executor = toy_executor()
    weights = weakref.ref(executor.program.weights.obj)
    executor.run(feeds())
    executor.close()
    assert weights() is None


def test_arena_bytes_needs_no_memory():
    assert toy_executor().arena_bytes({"n": 1 << 40}) == 4 << 40
    assert toy_executor(ranges={"n": (0, 10)}).arena_bytes({}) == 40


@pytest.mark.parametrize(
    ("dims", "message"),
    [({}, "no upper bound"), ({"nn": 1}, "did you mean 'n'"), ({"n": -1}, "at least 0"), ({"n": 1.5}, "integer")],
)
def test_arena_bytes_checks_its_dims(dims, message):
    with pytest.raises(InvalidInput, match=message):
        toy_executor(ranges={}).arena_bytes(dims)
