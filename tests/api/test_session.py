import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gearline
from gearline.api import create
from gearline.api import model as model_module
from gearline.system import budget, memory
from tests.api.models import assert_computes_dense, dense, rows
from tests.runtime.toy import Mode, feeds, toy_program
from tests.support import parse

WAIT = 60


@pytest.fixture
def toy(tmp_path):
    gearline.Model(toy_program(seed=1)).save(tmp_path / "toy.gear")
    return tmp_path / "toy.gear"


@pytest.fixture
def compiles(monkeypatch):
    sources, real = [], create.compile

    def counted(source, *, threads=None, state=None):
        sources.append(source)
        return real(source, threads=1, state=state)

    monkeypatch.setattr(create, "compile", counted)
    return sources


class Held:
    """Plays the toy's host: a run in the mode HOST says that it is there, and waits to be released."""

    def __init__(self):
        self.arrived, self.release = threading.Semaphore(0), threading.Event()

    def __call__(self, values):
        self.arrived.release()
        assert self.release.wait(WAIT)
        return values

    def start(self, session, name):
        future = session.submit(name, feeds(mode=Mode.HOST))
        assert self.arrived.acquire(timeout=WAIT)
        return future


@pytest.fixture
def held(monkeypatch):
    host = Held()
    monkeypatch.setattr(model_module, "_prepare_host_call", lambda *_: host)
    yield host
    host.release.set()


class Named:
    def __init__(self, session, name):
        self.run = lambda feeds: session.run(name, feeds)


def loaded(session):
    return {name for name, size in session.graphs.items() if size}


def test_threads_that_add_the_same_graph_cause_one_compile(compiles):
    with gearline.Session() as session, ThreadPoolExecutor(6) as pool:

        def add_and_run(count):
            session.add("dense", dense())
            assert_computes_dense(Named(session, "dense"), count)

        list(pool.map(add_and_run, range(6)))
        assert len(compiles) == 1


def test_a_name_is_for_one_graph_until_it_is_removed(toy):
    with gearline.Session() as session:
        session.add("g", toy, threads=1)
        for source, options in (dense(), {}), (toy, {}), (toy, {"threads": 1, "instances": 1}):
            with pytest.raises(gearline.InvalidOption, match="already"):
                session.add("g", source, **options)
        session.remove("g")
        with pytest.raises(gearline.InvalidInput, match="no graph 'g'"):
            session.run("g", feeds())
        session.add("g", toy.read_bytes(), threads=1)
        assert session.run("g", feeds())["y"].tolist() == [1, 2, 3, 4]
    for use in lambda: session.run("g", feeds()), lambda: session.add("g", toy):
        with pytest.raises(gearline.Error, match="closed"):
            use()


def test_add_refuses_what_it_can_see_is_wrong(toy, tmp_path):
    (tmp_path / "cut.gear").write_bytes(toy.read_bytes()[:100])
    session = gearline.Session()
    for source, options, error, message in [
        (tmp_path / "absent.onnx", {}, gearline.InvalidModel, "absent.onnx"),
        (tmp_path / "cut.gear", {}, gearline.InvalidFile, "cut.gear is truncated"),
        (7, {}, gearline.InvalidModel, "int"),
        (toy, {"dims": {"n": 1}}, gearline.InvalidOption, "compiled already"),
        (dense(), {"dimz": {}}, gearline.InvalidOption, "dimz"),
        (toy, {"instances": 0}, gearline.InvalidOption, "instances"),
        (toy, {"threads": 0}, gearline.InvalidOption, "threads"),
    ]:
        with pytest.raises(error, match=message):
            session.add("g", source, **options)
    assert session.graphs == {}
    with pytest.raises(gearline.InvalidOption, match="memory_limit"):
        gearline.Session(memory_limit="2 GB")


def test_a_graph_that_does_not_compile_fails_its_own_requests_only(toy):
    with gearline.Session() as session:
        session.add("bad", b"no model")
        session.add("toy", toy, threads=1)
        assert isinstance(session.submit("bad", {}).exception(WAIT), gearline.InvalidModel)
        with pytest.raises(gearline.InvalidModel):
            session.build("bad")
        assert session.run("toy", feeds(1))["y"] == 1


def test_requests_take_an_idle_instance_and_then_queue(toy, held):
    with gearline.Session(queue_limit=1) as session:
        session.add("g", toy, instances=2, threads=1)
        first = held.start(session, "g")
        assert [session.run("g", feeds(1))["y"] for _ in range(3)] == [1] * 3
        second = held.start(session, "g")
        with pytest.raises(gearline.Timeout):
            session.run("g", feeds(), timeout=0.01)
        waiting = session.submit("g", feeds())
        for ask in session.submit, session.run:
            with pytest.raises(gearline.Busy, match="'g' has 2 requests running and 1 waiting"):
                ask("g", feeds())
        assert not waiting.done()
        held.release.set()
        assert [future.result(WAIT)["y"].size for future in (first, second, waiting)] == [4] * 3
        assert session.run("g", feeds(1))["y"] == 1


def test_remove_lets_requests_finish(toy, held):
    with gearline.Session() as session, ThreadPoolExecutor(1) as pool:
        session.add("g", toy, instances=1, threads=1)
        futures = [held.start(session, "g"), session.submit("g", feeds())]
        removal = pool.submit(session.remove, "g")
        with pytest.raises(TimeoutError):
            removal.result(0.05)
        held.release.set()
        removal.result(WAIT)
        assert [future.result(0)["y"].size for future in futures] == [4, 4]


def test_the_least_recently_used_idle_graph_is_unloaded(toy, held):
    big = feeds(1 << 18)  # a megabyte of work memory
    with gearline.Session(memory_limit=5 << 19) as session:
        for name in "abc":
            session.add(name, toy, threads=1)
        toy.unlink()
        for name in "abac":
            session.run(name, big)
        assert loaded(session) == {"a", "c"}
        running = held.start(session, "a")
        session.run("c", big)
        assert session.run("b", big)["y"][-1] == 1 << 18
        assert loaded(session) == {"a", "b"}
        held.release.set()
        assert running.result(WAIT)["y"].size == 4


@pytest.mark.linux
def test_an_unloaded_graph_comes_back_without_a_compile_and_leaves_no_file(compiles, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with gearline.Session(memory_limit=0) as session:
        session.add("dense", dense())
        for _ in range(3):
            assert_computes_dense(Named(session, "dense"))
            assert (loaded(session), len(compiles), list(tmp_path.iterdir())) == (set(), 1, [])
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208


@pytest.mark.parametrize("keep_source", [False, True])
def test_a_graph_comes_back_as_it_was_though_its_file_is_overwritten(tmp_path, keep_source):
    gearline.compile(dense(), keep_source=keep_source).save(path := tmp_path / "dense.gear")
    with gearline.Session(memory_limit=1 << 20) as session:
        session.add("dense", path, threads=1)
        session.build("dense")
        path.write_bytes(bytes(path.stat().st_size))
        session._memory_limit = 0
        for _ in range(2):
            assert_computes_dense(Named(session, "dense"))
            assert loaded(session) == set()


def test_a_file_that_is_overwritten_before_its_first_use_is_refused(toy, tmp_path):
    gearline.compile(dense()).save(tmp_path / "other.gear")
    with gearline.Session() as session:
        session.add("g", toy, threads=1)
        toy.write_bytes((tmp_path / "other.gear").read_bytes())
        with pytest.raises(gearline.InvalidFile, match="overwritten before its first use"):
            session.build("g")


def test_a_mapped_graph_comes_back_from_its_own_file(toy, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(toy.parent / "absent"))
    with gearline.Session(memory_limit=0) as session:
        session.add("g", toy, threads=1, mmap=True)
        for _ in range(2):
            assert (session.run("g", feeds(1))["y"], loaded(session)) == (1, set())


def test_room_is_made_before_a_file_is_read(tmp_path, monkeypatch):
    gearline.Model(toy_program(weights=memoryview(bytes(1 << 20)))).save(tmp_path / "big.gear")
    with gearline.Session(memory_limit=3 << 19) as session:
        for name in "ab":
            session.add(name, tmp_path / "big.gear", threads=1)
        session.build("a")
        seen, load = [], create.load
        monkeypatch.setattr(create, "load", lambda source, **options: seen.append(loaded(session)) or load(source))
        session.build("b")
        assert seen == [set()]


def test_a_graph_that_cannot_be_saved_stays_loaded(tmp_path, monkeypatch):
    with gearline.Session(memory_limit=0) as session:
        session.add("dense", dense(), threads=1)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
        with pytest.warns(RuntimeWarning, match="stays loaded"):
            session.run("dense", rows(1))
        assert_computes_dense(Named(session, "dense"))


def test_unloading_does_not_restart_a_seeded_sequence(toy):
    with gearline.Session(memory_limit=0) as session, gearline.load(toy, threads=1) as model:
        session.add("g", toy, threads=1)
        for _ in range(3):
            assert session.run("g", feeds())["notes"][0] == model.run(feeds())["notes"][0]


def test_many_threads_under_a_limit_that_unloads_all_the_time(toy):
    with gearline.Session(memory_limit=0) as session, ThreadPoolExecutor(6) as pool:
        for name in "abc":
            session.add(name, toy, instances=2, threads=1)
        sums = pool.map(lambda n: session.run("abc"[n % 3], feeds(n))["y"].sum(), range(150))
        assert list(sums) == [n * (n + 1) / 2 for n in range(150)]
        assert loaded(session) == set()


def updating(operator):
    return parse(f"""g (float[2] x, float[2] total) => (float[2] y, float[2] next) {{
        next = {operator}(total, x)
        y = Neg(next)
    }}""")


def test_graphs_share_variables_in_the_order_of_their_requests_and_across_unloading():
    with gearline.Session(memory_limit=0) as session:
        for operator in "Add", "Mul":
            session.add(operator, updating(operator), state={"total": "next"}, threads=1)
        session.variables["total"] = total = np.float32([1, 2])
        steps = [("Add", np.add, n) if n % 2 else ("Mul", np.multiply, -1) for n in range(20)]
        futures = [session.submit(name, {"x": [x, x]}) for name, _, x in steps]
        for future, (_, update, x) in zip(futures, steps, strict=True):
            total = update(total, x)
            assert future.result(WAIT)["y"].tolist() == (-total).tolist()
        assert session.run("Add", {"x": [5, 5]}, state=gearline.State())["y"].tolist() == [-5, -5]
        assert session.variables["total"].tolist() == total.tolist()


def test_map_changes_variables_in_order_and_a_pickle_carries_them():
    with gearline.compile(updating("Add"), state={"total": "next"}, threads=1) as model:
        sums = [-results["y"][0] for results in model.map({"x": [n, n]} for n in range(100))]
        assert sums == np.arange(100).cumsum().tolist()
        twin = pickle.loads(pickle.dumps(model))
    assert twin.run({"x": [1, 1]})["y"].tolist() == [-4951] * 2


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A control group with room for two of the graphs "a" to "d", of 16 MB each, and a session without a limit."""
    gearline.Model(toy_program(weights=memoryview(bytes(16 << 20)))).save(tmp_path / "big.gear")
    monkeypatch.setattr(budget, "_ledger", budget._Ledger())
    with gearline.Session() as session:
        for name in "abcd":
            session.add(name, tmp_path / "big.gear", threads=1)
        limit = budget._RESERVE + (40 << 20)
        monkeypatch.setattr(budget._host, "free", lambda swap: limit - sum(session.graphs.values()))
        monkeypatch.setattr(budget, "_LONGEST_TRUST", 0)
        yield session


def test_without_a_limit_idle_graphs_give_way_when_memory_is_short(machine):
    for name, staying in ("a", "a"), ("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc"), ("d", "bd"), ("a", "ad"):
        assert machine.run(name, feeds(1))["y"] == 1
        assert loaded(machine) == set(staying)
    assert machine.run("a", feeds(5 << 19))["y"].size == 5 << 19  # so does a run's own memory
    assert loaded(machine) == {"a"}


def test_neither_a_running_graph_nor_a_hopeless_request_evicts(machine, held):
    running = [held.start(machine, name) for name in "ab"]
    with pytest.raises(gearline.OutOfMemory):
        machine.build("c")
    held.release.set()
    assert [future.result(WAIT)["y"].size for future in running] == [4, 4]
    with pytest.raises(gearline.OutOfMemory):
        memory.allocate(1 << 30)
    assert loaded(machine) == {"a", "b"}
    assert machine.run("c", feeds(1))["y"] == 1


@pytest.mark.linux
def test_graphs_take_turns_under_a_real_ulimit(tmp_path):
    gearline.Model(toy_program(weights=memoryview(bytes(32 << 20)))).save(tmp_path / "big.gear")
    script = f"""
import resource, gearline
from gearline.system.linux.memory import _sizes
session = gearline.Session()
for name in "abcde":
    session.add(name, {str(tmp_path / "big.gear")!r}, threads=1)
resource.setrlimit(resource.RLIMIT_AS, (_sizes("/proc/self/status", "VmSize")["VmSize"] + (130 << 20),) * 2)
for name in "abcde" * 3:
    session.build(name)
print(*(name for name, size in session.graphs.items() if size))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "d e\n", done.stderr


GROWTH = "g (float[n] x) => (y) { [grow] y = Exp(x) }"


def test_a_graph_is_profiled_and_dumped_by_name_across_unloading(tmp_path):
    with gearline.Session(memory_limit=0) as session:
        for name in "watched", "other":
            session.add(name, parse(GROWTH), threads=1)

        def run_all():
            for name in "watched", "other", "watched":
                session.run(name, {"x": [0.0]})
                assert loaded(session) == set()

        with session.profile("watched") as profile:
            run_all()
        with session.dump("watched", tmp_path, ["grow"], mode="all") as dump:
            run_all()
        run_all()
        assert (len(profile.runs), [row.nodes for row in profile.rows]) == (2, [("grow",)])
        assert [(file.step, np.load(file.path).item()) for file in dump.files] == [(0, 0), (0, 1), (1, 0), (1, 1)]

        with session.dump_exceptions("watched", tmp_path) as failures, session.detect_overflow("watched"):
            assert session.run("other", {"x": [100.0]})["y"] == np.inf
            assert isinstance(session.submit("watched", {"x": [100.0]}).exception(WAIT), gearline.Overflow)
            session.remove("watched")
        assert np.load(failures.folders[0] / "input.0.npy") == 100
        with pytest.raises(gearline.InvalidInput, match="no graph 'watched'"), session.profile("watched"):
            pass


def test_dumps_and_profiles_are_switched_while_requests_flow(tmp_path):
    stop, answered = threading.Event(), threading.Semaphore(0)

    def client(x):
        while not stop.is_set():
            np.testing.assert_allclose(session.run("g", {"x": [x]})["y"], np.exp(x), rtol=1e-6)
            answered.release()

    def some_requests():
        while answered.acquire(blocking=False):
            pass
        assert all(answered.acquire(timeout=WAIT) for _ in range(8))

    with gearline.Session() as session, ThreadPoolExecutor(3) as pool:
        session.add("g", parse(GROWTH), threads=1)
        clients, ended = [pool.submit(client, float(x)) for x in range(3)], []
        try:
            for number in range(3):
                with session.dump("g", tmp_path / str(number), mode="all") as dump:
                    some_requests()
                with session.profile("g") as profile:
                    some_requests()
                ended.append((dump, len(dump.files), profile, len(profile.runs)))
        finally:
            stop.set()
        assert [future.result(WAIT) for future in clients] == [None] * 3
    for number, (dump, files, profile, runs) in enumerate(ended):
        index = json.loads((tmp_path / str(number) / "index.json").read_text())
        assert files == len(dump.files) == len(index["files"]) == len(list(tmp_path.glob(f"{number}/*/*.npy"))) > 0
        assert runs == len(profile.runs) > 0
        for step in {file.step for file in dump.files}:
            x, y = (np.load(file.path) for file in dump.files if file.step == step)
            np.testing.assert_allclose(y, np.exp(x), rtol=1e-6)
