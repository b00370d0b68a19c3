"""Compiled models among threads, processes and signals."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gearline
from tests.api.models import counting, dense, rows, trips

ENDLESS = 2**62


def test_concurrent_runs_give_what_single_runs_do():
    model = gearline.compile(dense(), disable=["fusion"])  # so that each run needs work memory of its own
    feeds = {count: rows(count) for count in (0, 1, 7, 300, 4000)}
    expected = {count: model.run(feeds[count])["y"] for count in feeds}

    def is_right(count):
        return np.array_equal(model.run(feeds[count])["y"], expected[count])

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(is_right, list(feeds) * 60))


@pytest.mark.linux
def test_a_forked_child_runs_and_compiles(tmp_path):
    (tmp_path / "model.onnx").write_bytes(dense().SerializeToString())
    script = """import os, numpy as np, gearline
model, feeds = gearline.compile("model.onnx"), {"x": np.ones((5000, 32), np.float32)}
expected = model.run(feeds)["y"]
if os.fork() == 0:
    models = model, gearline.compile("model.onnx")
    os._exit(0 if all(np.array_equal(each.run(feeds)["y"], expected) for each in models) else 1)
print(os.wait()[1], np.array_equal(model.run(feeds)["y"], expected))"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120) == "0 True\n"


@pytest.mark.parametrize("engine", ["native", "host"])
def test_timeout_ends_an_endless_loop(engine):
    model = gearline.compile(counting(), engines=[engine])
    with pytest.raises(gearline.Timeout, match=r"0\.05 s"):
        model.run(trips(ENDLESS), timeout=0.05)
    assert model.run(trips(3), timeout=600)["y"].tolist() == [3] * 4


@pytest.mark.linux
def test_ctrl_c_ends_an_endless_loop(tmp_path):
    gearline.compile(counting(), engines=["native"]).save(tmp_path / "model.gear")
    script = f"""import signal, threading, gearline
signal.signal(signal.SIGINT, signal.default_int_handler)
model = gearline.load("model.gear")
try:
    threading.Timer(0.1, print, ["running"], {{"flush": True}}).start()
    model.run({{"trips": {ENDLESS}, "x": [0] * 4}})
except KeyboardInterrupt:
    print(model.run({{"trips": 3, "x": [0] * 4}})["y"][0])"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "running\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "3.0\n"
        finally:
            child.kill()


def test_results_outlive_their_model():
    with gearline.compile(counting()) as model:
        result = model.run(trips(2))["y"]
    with pytest.raises(gearline.Error, match="closed"):
        model.run(trips(2))
    assert result.tolist() == [2] * 4
