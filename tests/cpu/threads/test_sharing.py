"""Sharing of chunks, and runs that pause inside a task. A slice of 1 ns makes each pause overdue at once."""

import ctypes

import numpy as np
import pytest

import gearline
from gearline.program.abi import INVITE, Context, Pool, Status, WorkerSlot, WorkerState
from gearline.runtime import context, instance
from gearline.runtime.image import LoadedImage
from tests.runtime.toy import in_new_process
from tests.support import parse

ONE_TASK = "g (float[n] x) => (y) { y = Tanh(x) }"
# In place, so that a chunk which ran twice would show as well as one that never ran.
BRANCHES = """g (float[n, 64] x) => (y) {
    a = Softmax(x)  b = LogSoftmax(a)  c = Softmax<axis = 0>(x)  d = LogSoftmax(c)  y = Add(b, d)
}"""
X = np.linspace(-3, 3, 1 << 18, dtype=np.float32)


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    for module in context, instance:
        monkeypatch.setattr(module, "SLICE_NANOSECONDS", 1)


def watch(model, after_each):
    """Calls `after_each(status, words)` whenever the machine code returns."""
    model._executor._idle.append(running := model._executor._new_instance())
    native = running.resume

    def resume(pointer):
        status = native(pointer)
        after_each(status, running.words)
        return status

    running.resume = resume


@pytest.mark.parametrize("threads", [1, 2])
def test_a_long_task_returns_to_python_between_chunks(threads):
    model, statuses = gearline.compile(parse(ONE_TASK), threads=threads), []
    watch(model, lambda status, words: statuses.append(status))
    np.testing.assert_allclose(model.run({"x": X})["y"], np.tanh(X), atol=1e-6)
    assert len(model.info.tasks) == 1
    assert statuses.count(Status.SLICE_OVER) > 4


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("streams", [1, 2])
def test_pauses_and_abandoned_runs_change_no_result(threads, streams, monkeypatch):
    source = parse(BRANCHES)
    for number, node in enumerate(source.graph.node):
        node.name = f"n{number}"
    marks = {f"n{number}": {"stream": "ab"[number // 2]} for number in range(4)} if streams > 1 else None
    model, x = gearline.compile(source, threads=threads, streams=streams, marks=marks), X.reshape(-1, 64)
    assert model.info.streams == streams
    with monkeypatch.context() as patch:
        for module in context, instance:
            patch.setattr(module, "SLICE_NANOSECONDS", 1 << 50)
        whole = gearline.compile(source, threads=1, streams=1)
        wanted = {rows: whole.run({"x": x[:rows]})["y"] for rows in (300, len(x))}
    pauses_left = None

    def interrupt(status, words):
        nonlocal pauses_left
        if pauses_left is not None and words[Context.POSITION] < 0:
            pauses_left -= 1
            if not pauses_left:
                raise KeyboardInterrupt

    watch(model, interrupt)
    for stop_at in range(1, 20):
        pauses_left = stop_at
        with pytest.raises(KeyboardInterrupt):
            model.run({"x": x})
        pauses_left = None
        for rows, want in wanted.items():
            np.testing.assert_array_equal(model.run({"x": x[:rows]})["y"], want)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_fault_in_an_early_chunk_is_not_lost_in_a_pause(threads):
    model = gearline.compile(parse("g (float[n] x, int64[m] i) => (y) { y = Gather(x, i) }"), threads=threads)
    indices = np.zeros(1 << 18, np.int64)
    indices[0] = 7
    with pytest.raises(gearline.InvalidInput, match="7"):
        model.run({"x": X[:3], "i": indices})
    assert (model.run({"x": X[:8], "i": indices})["y"][1:] == X[0]).all()


def test_each_chunk_runs_once_with_more_threads_than_ranges():
    script = """
import numpy as np, gearline
from gearline.runtime import executor
from tests.cpu.threads.test_sharing import BRANCHES, X, parse
executor.usable_cpus = lambda: 70
alone, shared = (gearline.compile(parse(BRANCHES), threads=count) for count in (1, 70))
for rows in 4096, 70, 1000:
    feeds = dict(x=X.reshape(-1, 64)[:rows])
    np.testing.assert_array_equal(shared.run(feeds)["y"], alone.run(feeds)["y"])
print(shared.info.threads)
"""
    assert in_new_process(script) == "70"


def test_invitations_go_to_the_slots_own_worker_and_else_on_from_the_last_search():
    workers, busy = 8, (1, 2, 3, 5)
    image = LoadedImage(gearline.compile(parse(ONE_TASK)).program)
    invite = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(image.function(INVITE))
    pool, slots = (
        np.zeros(Pool.WORKERS + workers * WorkerState.WORDS, np.int64),
        np.zeros((7, WorkerSlot.WORDS), np.int64),
    )
    given = pool[Pool.WORKERS + WorkerState.SLOT :: WorkerState.WORDS]
    pool[Pool.SIZE], given[list(busy)], slots[:, WorkerSlot.NUMBER] = workers, 1, range(7)
    for number in 5, 2, 3, 4, 6:
        invite(pool.ctypes.data, slots[number].ctypes.data)
    assert [given[worker] for worker in (4, 6, 7, 0)] == [slots[number].ctypes.data for number in (5, 2, 3, 4)]
    assert slots[:, WorkerSlot.TAKEN].tolist() == [0, 0, 1, 1, 1, 1, 0]
