import numpy as np
import onnx
import pytest

import gearline
from gearline import OutOfMemory
from gearline.system import budget, memory
from tests.runtime.toy import in_new_process
from tests.support import parse, with_weights

MB = 1 << 20


@pytest.fixture
def leave(monkeypatch):
    """Sets what the system has left."""

    def leave(size):
        monkeypatch.setattr(budget._host, "free", lambda swap: size)
        monkeypatch.setattr(budget._ledger, "asked_at", 0.0)

    monkeypatch.setattr(budget, "_ledger", budget._Ledger())
    return leave


def product():
    return with_weights("g (float[n, 2048] x) => (y) { y = MatMul(x, w) }", w=np.ones((2048, 2048), np.float32))


@pytest.mark.linux
@pytest.mark.parametrize("size", [2 * MB, 40 * MB])
def test_blocks_count_until_they_are_filled_or_freed(leave, size):
    leave(budget._RESERVE + size * 3 // 2)
    block = memory.allocate(size)
    with pytest.raises(OutOfMemory, match="are available"):
        memory.allocate(size)
    del block
    block = memory.allocate(size)
    np.asarray(block).fill(1)  # a real system would now have less left
    assert len(memory.allocate(size)) == size


def test_a_repeated_run_asks_for_its_outputs_again(leave):
    model = gearline.compile(parse("g (float[n] x) => (y) { y = Neg(x) }"))
    feeds = {"x": np.ones(MB, np.float32)}
    model.run(feeds)
    leave(MB)
    with pytest.raises(OutOfMemory):
        model.run(feeds)
    leave(100 * MB)
    assert model.run(feeds)["y"][-1] == -1


def test_compiling_and_loading_are_refused(leave, tmp_path):
    gearline.compile(source := product()).save(tmp_path / "model.gear")
    leave(12 * MB)
    for work in lambda: gearline.compile(source), lambda: gearline.load(tmp_path / "model.gear"):
        with pytest.raises(OutOfMemory):
            work()


@pytest.mark.linux
@pytest.mark.parametrize(("limit", "field"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_under_every_ulimit_a_compile_ends_in_a_result_or_out_of_memory(tmp_path, limit, field):
    """The limit rises in small steps, so that each stage in turn is the one that finds too little."""
    onnx.save(product(), tmp_path / "model.onnx")
    script = f"""
import os, resource, numpy as np
from gearline import OutOfMemory, compile
from gearline.system.linux.memory import _sizes
os.environ["GEARLINE_CACHE_DIR"] = {str(tmp_path)!r}
start = _sizes("/proc/self/status", {field!r})[{field!r}]
for more in range(2, 1000, 2):
    resource.setrlimit(resource.{limit}, (start + (more << 20), resource.getrlimit(resource.{limit})[1]))
    try:
        result = compile({str(tmp_path / "model.onnx")!r}).run({{"x": np.ones((1, 2048), "f")}})["y"]
    except OutOfMemory:
        continue
    print(more > 2, result[0, 0])
    break
"""
    assert in_new_process(script) == "True 2048.0"


@pytest.mark.linux
def test_under_every_ulimit_a_file_with_host_nodes_gives_a_result_or_out_of_memory(tmp_path):
    gearline.compile(parse("g (string[n] x) => (float[n] y) { y = Cast<to = 1>(x) }")).save(tmp_path / "model.gear")
    script = f"""
import resource
from gearline import OutOfMemory, load
from gearline.system.linux.memory import _sizes
start = _sizes("/proc/self/status", "VmSize")["VmSize"]
for more in range(2, 1000, 2):
    resource.setrlimit(resource.RLIMIT_AS, (start + (more << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
    try:
        result = load({str(tmp_path / "model.gear")!r}).run({{"x": ["3"]}})["y"]
    except OutOfMemory:
        continue
    print(more > 2, result[0])
    break
"""
    assert in_new_process(script) == "True 3.0"
