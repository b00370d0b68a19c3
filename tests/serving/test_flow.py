"""`submit`, `map` and `serve`, on the toy program, whose host call lets a test hold a run where it likes."""

import itertools
import queue
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

import gearline
from gearline.api import model as model_module
from tests.runtime.toy import Mode, feeds, toy_program

WAIT = 60


@pytest.fixture
def model():
    with gearline.Model(toy_program(), 1) as model:
        yield model


@pytest.fixture
def release(monkeypatch):
    """Runs in the mode HOST wait for this event."""
    event = threading.Event()
    monkeypatch.setattr(model_module, "_prepare_host_call", lambda *_: lambda values: event.wait(WAIT) and values)
    yield event
    event.set()


def length(results):
    assert results["y"].tolist() == list(range(1, results["y"].size + 1))
    return results["y"].size


def test_each_future_gets_its_own_result_or_error(model):
    good, bad, late = model.submit(feeds(3)), model.submit({}), model.submit(feeds(mode=Mode.ENDLESS), timeout=0.01)
    assert isinstance(bad.exception(WAIT), gearline.InvalidInput)
    with pytest.raises(gearline.Timeout, match=r"of 0\.01 s"):
        late.result(WAIT)
    assert length(good.result(WAIT)) == 3


def test_bad_options_are_refused_at_once(model):
    with pytest.raises(gearline.InvalidOption, match="timeout"):
        model.submit(feeds(), timeout=-1)
    with pytest.raises(gearline.InvalidOption, match="timeuot"):
        model.submit(feeds(), timeuot=1)
    with pytest.raises(gearline.InvalidOption, match="in_flight"):
        model.map([], in_flight=0)
    with pytest.raises(gearline.InvalidOption, match="share 'out'"):
        model.map([], out={})
    with pytest.raises(gearline.InvalidInput, match="iterable of feeds"):
        model.map(feeds())
    with pytest.raises(gearline.InvalidInput, match="outbox"):
        model.serve(queue.Queue(), [])


def test_a_full_queue_is_busy_and_close_finishes_what_it_took(release, monkeypatch):
    monkeypatch.setattr(model_module, "QUEUE_LIMIT", 2)
    model, futures = gearline.Model(toy_program(), 1), []
    with pytest.raises(gearline.Busy, match="2 waiting"):
        futures.extend(model.submit(feeds(mode=Mode.HOST)) for _ in range(1000))
    assert futures.pop().cancel()
    futures.append(model.submit(feeds()))
    release.set()
    model.close()
    assert {length(future.result(0)) for future in futures} == {4}
    with pytest.raises(gearline.Error, match="closed"):
        model.submit(feeds())


def test_a_short_request_passes_long_ones(release, model):
    held = [model.submit(feeds(mode=Mode.HOST)) for _ in range(model._executor.cpus + 1)]
    assert length(model.submit(feeds(2)).result(WAIT)) == 2
    assert not any(future.done() for future in held)
    release.set()


def test_a_callback_may_close_the_model(release, model):
    closed = threading.Event()
    model.submit(feeds(mode=Mode.HOST)).add_done_callback(lambda _: (model.close(), closed.set()))
    release.set()
    assert closed.wait(WAIT)


def test_idle_threads_do_not_keep_a_model_alive():
    model, gone = gearline.Model(toy_program(), 1), threading.Event()
    weakref.finalize(model, gone.set)
    model.submit(feeds()).result(WAIT)
    del model
    assert gone.wait(4)


def test_ctrl_c_in_a_with_block_stops_queued_runs():
    with pytest.raises(KeyboardInterrupt), gearline.Model(toy_program(), 1) as model:  # noqa: PT012
        futures = [model.submit(feeds(mode=Mode.ENDLESS)) for _ in range(20)]
        raise KeyboardInterrupt
    for future in futures:
        with pytest.raises(CancelledError):
            future.result(0)


def test_map_is_lazy_bounded_and_in_order(model):
    taken = []
    results = model.map((taken.append(n) or feeds(n) for n in itertools.count()), in_flight=3)
    assert taken == []
    for n in range(20):
        assert length(next(results)) == n
        assert len(taken) == n + 3


class Foreign:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


@pytest.mark.parametrize("wrap", [np.asarray, lambda array: np.broadcast_to(array, array.shape), Foreign])
def test_map_copies_a_buffer_that_is_refilled(model, wrap):
    given = feeds(1)

    def refilled():
        for n in range(50):
            given["a"][0] = n
            yield given | {"a": wrap(given["a"])}

    assert [results["y"][0] for results in model.map(refilled())] == list(range(1, 51))


def test_errors_of_map_come_in_their_place(model):
    def items():
        yield from (feeds(1), feeds(mode=Mode.FAULT), None, feeds(2))
        raise OSError("no more")

    results = model.map(items())
    assert length(next(results)) == 1
    for message in "dislikes", "pass a dict":
        with pytest.raises(gearline.InvalidInput, match=message):
            next(results)
    assert length(next(results)) == 2
    with pytest.raises(OSError, match="no more"):
        next(results)
    assert list(results) == []


def test_dropping_a_map_stops_its_runs(model):
    results = model.map(itertools.chain([feeds(1)], itertools.repeat(feeds(mode=Mode.ENDLESS))))
    assert length(next(results)) == 1
    del results
    model.close()  # which would wait for ever


def test_map_ends_with_an_error_if_the_model_is_closed(model):
    results = model.map(itertools.repeat(feeds()), in_flight=2)
    next(results)
    model.close()
    assert length(next(results)) == 4
    with pytest.raises(gearline.Error, match="closed"):
        next(results)
    assert list(results) == []


@pytest.mark.parametrize("ending", ["none", "close"])
def test_serve_answers_each_item_without_waiting_for_the_next(model, ending):
    inbox, outbox = queue.Queue(), queue.Queue(1)
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(model.serve, inbox, outbox)
        inbox.put(feeds(7))
        assert length(outbox.get(timeout=WAIT)) == 7
        for item in [{}, *map(feeds, range(20))]:
            inbox.put(item)
        assert isinstance(outbox.get(timeout=WAIT), gearline.InvalidInput)
        assert [length(outbox.get(timeout=WAIT)) for _ in range(20)] == list(range(20))
        model.close() if ending == "close" else inbox.put(None)
        assert serving.result(WAIT) is None
    assert outbox.empty()


def test_serve_raises_what_the_outbox_does(model):
    class Broken:
        def put(self, item):
            raise BrokenPipeError

    inbox = queue.Queue()
    inbox.put(feeds())
    with pytest.raises(BrokenPipeError):
        model.serve(inbox, Broken())


def test_submit_writes_to_the_callers_array(model):
    y = np.zeros(4, np.float32)
    assert model.submit(feeds(), out={"y": y}).result(WAIT)["y"] is y


def test_a_staged_item_that_is_cancelled_or_fails_holds_up_no_other():
    with gearline.Model(toy_program(stages=3), 1) as model:
        results = model.map([feeds(1), {}, feeds(2), feeds(mode=Mode.ENDLESS), feeds(3), feeds(4)])
        assert length(next(results)) == 1
        with pytest.raises(gearline.InvalidInput):
            next(results)
        assert length(next(results)) == 2
        results.close()
