import numpy as np
import pytest

import gearline
from gearline.system import memory
from tests.runtime.toy import Mode, feeds, toy_executor, toy_program
from tests.support import parse

SUMS = np.arange(1, 33, dtype=np.float32)


@pytest.mark.parametrize(("offset", "size", "start"), [(0, 128, 0), (16, 128, 0), (16, 200, 48)])
def test_a_run_works_in_the_callers_memory_and_nowhere_else(offset, size, start):
    block, executor = np.frombuffer(memory.allocate(4096), np.uint8), toy_executor()
    expected = block.copy()
    expected[offset + start :][:128] = SUMS.view(np.uint8)
    before = executor.held_bytes
    assert executor.run(feeds(32), workspace=block[offset:][:size])["y"].tolist() == SUMS.tolist()
    assert (block == expected).all()
    assert executor.held_bytes == before


def test_runs_with_and_without_a_workspace_take_turns():
    executor, workspace = toy_executor(), np.zeros(32, np.float32)
    for _ in range(2):
        assert executor.run(feeds(32))["y"].tolist() == SUMS.tolist()
        assert not workspace.any()
        executor.run(feeds(32), workspace=workspace)
        assert workspace.tolist() == SUMS.tolist()
        workspace[:] = 0


@pytest.mark.parametrize(
    ("workspace", "message"),
    [
        (bytearray(127), "of 128 bytes, but it has 127"),
        (bytearray(), "but it has 0"),
        (bytes(256), "writable"),
        (np.zeros(512, np.uint8)[::2], "contiguous"),
        (np.zeros(512, np.uint8)[1:], "multiple of 16"),
        (np.empty(64, object), "Python objects"),
        (256, "int is not"),
    ],
)
def test_a_bad_workspace_is_refused(workspace, message):
    executor = toy_executor()
    with pytest.raises(gearline.InvalidInput, match=message):
        executor.run(feeds(32), workspace=workspace)
    assert executor.run(feeds(32))["y"].tolist() == SUMS.tolist()


def test_a_workspace_is_shared_with_nothing():
    given, y = feeds(32), np.zeros(32, np.float32)
    with pytest.raises(gearline.InvalidInput, match="overlaps input 'b'"):
        toy_executor().run(given, workspace=given["b"])
    with pytest.raises(gearline.InvalidInput, match=r"overlaps out\['y'\]"):
        toy_executor().run(given, {"y": y}, workspace=y)
    nested = toy_executor(lambda values: toy_executor().run(feeds(), workspace=y[16:]))
    with pytest.raises(gearline.Busy, match="Another run"):
        nested.run(feeds(mode=Mode.HOST), workspace=y)
    assert toy_executor().run(given, workspace=y)["y"].tolist() == SUMS.tolist()


def test_the_size_is_known_from_a_file_whose_weights_are_never_read(tmp_path):
    gearline.Model(toy_program(ranges={"n": (0, 1 << 40)})).save(tmp_path / "toy.gear")
    assert gearline.workspace_bytes(tmp_path / "toy.gear", dims={"n": 10}, threads=1) == 40
    assert gearline.workspace_bytes((tmp_path / "toy.gear").read_bytes(), threads=1) == 4 << 40


def test_a_compiled_model_fits_exactly_and_keeps_what_depends_on_values_apart(tmp_path):
    source = parse("""g (float[n, 64] x) => (y) {
        soft = Softmax(x)
        turned = Transpose(soft)
        square = MatMul(turned, soft)
        limit = Constant<value_float = 0.02>()
        large = Greater(square, limit)
        places = NonZero(large)
        floats = Cast<to = 1>(places)
        y = Softmax(floats)
    }""")
    with gearline.compile(source) as model:
        model.save(tmp_path / "model.gear")
        for n in 70, 3, 0:
            given = {"x": np.random.default_rng(n).standard_normal((n, 64), np.float32)}
            size = gearline.workspace_bytes(tmp_path / "model.gear", dims={"n": n})
            assert size == model.info.arena_bytes(n=n)
            block = np.frombuffer(memory.allocate(size + 4096), np.uint8)
            block[:] = 255
            np.testing.assert_array_equal(model.run(given, workspace=block[16:][:size])["y"], model.run(given)["y"])
            assert (np.concatenate([block[:16], block[16 + size :]]) == 255).all()
