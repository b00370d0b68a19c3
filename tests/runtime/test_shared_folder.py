"""A state that several processes share."""

import copy
import errno
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

import gearline
from gearline.runtime import shared_folder
from tests.support import parse

LOG = """g (float[1, 1] x, float[1, n] log, int64 runs) => (longer, later) <int64 one = {1}> {
    longer = Concat<axis = 1>(log, x)
    later = Add(runs, one)
}"""
STATE = {"log": "longer", "runs": "later"}
WORKER = """
import os, signal, sys, gearline
model, state = gearline.load(sys.argv[1], threads=1), gearline.State(shared=sys.argv[2])
"""


@pytest.fixture(scope="module")
def model():
    return gearline.compile(parse(LOG), state=STATE, threads=1)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def worker(model, folder, tmp_path):
    model.save(tmp_path / "log.gear")
    return lambda code: subprocess.Popen([sys.executable, "-c", WORKER + code, tmp_path / "log.gear", folder])


def values(state):
    return {name: x.tolist() for name, x in state.items()}


def buffers(folder):
    names = {path.name for path in folder.glob("*.bin")}
    if sys.platform == "win32":  # where a file that is no longer used stays for as long as some state maps it
        index = (folder / "gearline-state.json").read_text()
        return {name for name in names if str(int(name[-20:-4], 16)) in index}
    return names


def test_states_that_name_one_folder_are_one_state(model, folder):
    early, state = gearline.State(shared=folder), model.new_state(shared=folder)
    assert values(early) == {"log": [[]], "runs": 0}
    twin, private = pickle.loads(pickle.dumps(state)), copy.deepcopy(state)
    for x, each in enumerate([state, early, twin, private]):
        model.run({"x": [[x]]}, state=each)
    assert (values(state), values(private)) == ({"log": [[0, 1, 2]], "runs": 3}, {"log": [[3]], "runs": 1})

    before = buffers(folder)
    early.truncate(1)
    model.run({"x": [[7]]}, state=twin)
    assert (len(before), len(before & buffers(folder))) == (2, 1)  # the log has grown in place
    twin["runs"] = 10
    assert values(early) == {"log": [[0, 7]], "runs": 10}
    early.reset()
    assert (values(state), buffers(folder)) == ({"log": [[]], "runs": 0}, set())
    assert sys.platform == "win32" or folder.stat().st_mode & 0o077 == 0


def test_files_do_not_pile_up(model, folder):
    state = model.new_state(shared=folder)
    for x in range(20):
        model.run({"x": [[x]]}, state=state)
    assert len(list(folder.glob("*.bin"))) <= 4  # those in use, and at most those of the run before


def test_processes_take_turns_and_lose_nothing(folder, worker):
    workers = [
        worker(f"for _ in range(60): model.run({{'x': [[{n}]]}}, state=state, timeout={n or None})") for n in (0, 60)
    ]
    with gearline.Session(shared=folder) as session:
        session.add("log", parse(LOG), state=STATE, threads=1)
        for _ in range(60):
            session.run("log", {"x": [[1]]})
    assert [each.wait(120) for each in workers] == [0, 0]
    state = gearline.State(shared=folder)
    assert (state["runs"], sorted(state["log"][0])) == (180, [0] * 60 + [1] * 60 + [60] * 60)


def test_a_process_that_is_killed_in_a_change_leaves_no_trace(model, folder, worker):
    model.run({"x": [[1]]}, state=(state := model.new_state(shared=folder)))
    dying = worker("""
from gearline.runtime import shared_folder
shared_folder.saving = lambda *_, **__: os._exit(9)
model.run({"x": [[2]]}, state=state)""")
    assert dying.wait(120) == 9
    assert values(state) == {"log": [[1]], "runs": 1}
    model.run({"x": [[3]]}, state=state, timeout=60)
    assert (values(state), len(buffers(folder))) == ({"log": [[1, 3]], "runs": 2}, 2)


def test_a_full_folder_or_a_long_wait_changes_nothing(model, folder, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    model.run({"x": [[1]]}, state=(state := model.new_state(shared=folder)))
    with gearline.State(shared=folder)._turn(), pytest.raises(gearline.Timeout):
        model.run({"x": [[2]]}, state=state, timeout=0.01)
    monkeypatch.setattr(shared_folder, "saving", full)
    with pytest.raises(gearline.InvalidFile, match="No space left"):
        model.run({"x": [[2]]}, state=state)
    assert (values(state), len(buffers(folder))) == ({"log": [[1]], "runs": 1}, 2)


def test_a_reader_holds_nobody_up_and_keeps_the_values_of_its_start(folder):
    def meanwhile(x):
        (thread := threading.Thread(target=other.update, args=[{"v": [5, 5]}])).start()
        thread.join(60)
        return x

    gearline.register_op("Meanwhile", domain="sharing", shapes=lambda x: (x.dtype, x.shape), function=meanwhile)
    text = "g (float[2] x, float[2] v) => (y) <float[2] v = {1, 2}> { z = sharing.Meanwhile(x) y = Add(z, v) }"
    reader = gearline.compile(parse(text, sharing=1), state={"v": "v"}, threads=1)
    state, other = reader.new_state(shared=folder), gearline.State(shared=folder)
    other["v"] = [3, 4]
    assert [reader.run({"x": [0, 0]}, state=state)["y"].tolist() for _ in range(2)] == [[3, 4], [5, 5]]
    other.reset()
    assert other["v"].tolist() == [1, 2]


def test_types_are_widened_for_all_processes(model, folder):
    half = gearline.compile(parse(LOG), state=STATE, input_types={"log": "f16"}, threads=1)
    narrow, wide = half.new_state(shared=folder), gearline.State(shared=folder)
    for each, state, x in (half, narrow, 1), (model, wide, 0.1), (half, narrow, 2):
        each.run({"x": [[x]]}, state=state)
    wide.truncate(2)
    model.run({"x": [[0.3]]}, state=wide)
    half.run({"x": [[4]]}, state=narrow)
    assert wide["log"].tolist() == np.float32([[1, 0.1, 0.3, 4]]).tolist()


def test_a_damaged_folder_is_refused(model, folder):
    model.run({"x": [[1]]}, state=model.new_state(shared=folder))
    index = folder / "gearline-state.json"
    for path in folder.glob("*.bin"):
        path.write_bytes(b"cut")
    for text in index.read_text(), "{", "[]", '{"format": 2}':
        index.write_text(text)
        with pytest.raises(gearline.InvalidFile, match="cannot be read"):
            gearline.State(shared=folder)
    with pytest.raises(gearline.InvalidFile):
        gearline.State(shared=index)
    with pytest.raises(gearline.InvalidOption):
        gearline.State(shared=True)
