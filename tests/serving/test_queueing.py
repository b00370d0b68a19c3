"""What a busy service relies on: equal bits, flat memory, other processes, and a clean exit."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gearline
from tests.api.models import counting, dense, rows

ENDLESS = {"trips": 2**62, "x": [0] * 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    gearline.compile(dense(), disable=["fusion"]).save(folder / "dense.gear")  # so that runs need work memory
    gearline.compile(counting(), engines=["native"]).save(folder / "counting.gear")
    return folder


def printed(folder, script):
    (folder / "script.py").write_text(script)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "script.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) << 12


def test_all_ways_of_calling_at_once_give_the_bits_of_serial_calls(folder):
    with gearline.load(folder / "dense.gear") as model, gearline.Session() as session:
        session.add("dense", folder / "dense.gear", instances=3)
        feeds = [rows(count) for count in (0, 1, 7, 300, 4000)] * 10
        ways = [
            lambda: map(model.run, feeds),
            lambda: model.map(feeds),
            lambda: [future.result() for future in list(map(model.submit, feeds))],
            lambda: [session.run("dense", each) for each in feeds],
        ]

        def bits(way):
            return [results["y"].tobytes() for results in way()]

        expected = bits(ways[0])
        with ThreadPoolExecutor(8) as pool:
            assert all(got == expected for got in pool.map(bits, ways * 2))


@pytest.mark.linux
def test_closed_models_hold_no_memory(folder):
    feeds, closed, before = rows(1 << 15), [], 0  # 2 MB of work memory, so that 30 leaks would be 60
    y = np.empty((1 << 15, 16), np.float32)
    for cycle in range(35):
        if cycle == 5:
            gc.collect()
            before = resident_bytes()
        with gearline.load(folder / "dense.gear") as model:
            model.run(feeds, out={"y": y})
        closed.append(model)
    assert model.info.weight_bytes > 0
    assert resident_bytes() - before < 12 << 20


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.linux), "spawn"])
def test_a_model_can_be_handed_to_workers(folder, method):
    script = f"""import multiprocessing, gearline
def count(model, trips):
    return model.submit({{"trips": trips, "x": [0] * 4}}).result()["y"][0]
if __name__ == "__main__":
    model = gearline.load("counting.gear")
    count(model, 1)
    with multiprocessing.get_context({method!r}).Pool(1) as pool:
        print(*pool.starmap(count, [(model, 2), (model, 3)]))"""
    assert printed(folder, script) == ["2.0", "3.0"]


@pytest.mark.linux
def test_fork_and_exit_with_runs_in_flight(folder):
    script = f"""import os, time, gearline
model, session = gearline.load("counting.gear"), gearline.Session(memory_limit=0)
session.add("g", "counting.gear", instances=1)
futures = [model.submit({ENDLESS}), session.submit("g", {ENDLESS}), session.submit("g", {ENDLESS})]
while not (futures[0].running() and session.graphs["g"]):
    time.sleep(0.001)
if os.fork() == 0:
    short = {{"trips": 3, "x": [0] * 4}}
    with model, session:
        for results in model.run(short), model.submit(short).result(), session.submit("g", short).result():
            print(results["y"][0])
else:
    print(os.wait()[1])"""
    assert printed(folder, script) == ["3.0", "3.0", "3.0", "0"]


@pytest.mark.linux
def test_ctrl_c_stops_the_runs_that_it_was_waiting_for(folder):
    script = f"""import queue, signal, gearline
signal.signal(signal.SIGALRM, signal.default_int_handler)
inbox, outbox = queue.Queue(), queue.Queue()
inbox.put({ENDLESS})
with gearline.load("counting.gear") as model, gearline.Session() as session:
    session.add("g", "counting.gear")
    waits = lambda: list(model.map([{ENDLESS}] * 9)), lambda: model.serve(inbox, outbox)
    for wait in *waits, lambda: session.run("g", {ENDLESS}):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            wait()
        except KeyboardInterrupt:
            print(model.run({{"trips": 3, "x": [0] * 4}})["y"][0])
print(outbox.qsize())"""
    assert printed(folder, script) == ["3.0", "3.0", "3.0", "0"]
