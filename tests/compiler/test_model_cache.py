import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import gearline
from gearline.compiler import model_cache
from gearline.compiler.progress import watching
from gearline.system.disk_cache import ModelCache
from tests.support import parse

X = {"x": np.ones((2, 4), np.float32)}


def adding(amount):
    model = parse("g (float[n, 4] x) => (y) { y = Add(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.arange(4, dtype=np.float32) + amount, "w"))
    return model


def outcome(source, cache, **options):
    """Whether the compiler ran, and the amount that the model adds."""
    stages = []
    with watching(lambda stage, *_: stages.append(stage)):
        model = gearline.compile(source, cache=cache, **options)
    return bool(stages), model.run(X)["y"][0, 0] - 1


def test_an_entry_follows_the_contents_and_not_the_name(tmp_path):
    path, cache = tmp_path / "model.onnx", tmp_path / "new" / "cache"
    onnx.save(adding(1), path)
    assert outcome(path, cache) == (True, 1)
    for same in (path, str(path), path.read_bytes(), adding(1)):
        assert outcome(same, cache, threads=1) == (False, 1)
    onnx.save(adding(2), path)
    assert outcome(path, cache) == (True, 2)


def test_external_data_counts(tmp_path):
    path, cache = tmp_path / "model.onnx", tmp_path / "cache"
    onnx.save(adding(1), path, save_as_external_data=True, location="data", size_threshold=0)
    assert [outcome(path, cache) for _ in range(2)] == [(True, 1), (False, 1)]
    (tmp_path / "data").write_bytes(np.arange(5, 9, dtype=np.float32).tobytes())
    assert [outcome(path, cache) for _ in range(2)] == [(True, 5), (False, 5)]
    (tmp_path / "data").unlink()
    with pytest.raises(gearline.InvalidModel, match="does not exist"):
        outcome(path, cache)


@pytest.mark.parametrize(
    "options",
    [{"dims": {"n": (1, 4)}}, {"shapes": {"x": [2, 4]}}, {"seed": 1}, {"freeze": True}, {"disable": ["fusion"]}],
)
def test_options_count(tmp_path, options):
    outcome(adding(1), tmp_path)
    assert [outcome(adding(1), tmp_path, **options) for _ in range(2)] == [(True, 1), (False, 1)]


def test_the_target_and_the_package_count(tmp_path, monkeypatch):
    for target in ("x86-64-v2", "aarch64", "x86-64-v2"):
        assert gearline.compile(adding(1), cache=tmp_path, target=target).info.target == target
    outcome(adding(1), tmp_path)
    monkeypatch.setattr(model_cache, "package_digest", lambda: "a later commit")
    assert outcome(adding(1), tmp_path) == (True, 1)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:200], lambda data: data[:-64] + b"\xff" * 64],
    ids=["empty", "truncated", "weights"],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    outcome(adding(1), tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [outcome(adding(1), tmp_path) for _ in range(2)] == [(True, 1), (False, 1)]


def test_the_least_recently_used_model_leaves_a_full_cache(tmp_path, monkeypatch):
    outcome(adding(1), tmp_path)
    (entry,) = ModelCache(tmp_path, None).entries()
    monkeypatch.setattr(model_cache, "model_cache", lambda folder: ModelCache(folder, 2 * entry.size))
    compiled = []
    for amount in 2, 1, 3, 1, 2:
        for path in tmp_path.iterdir():  # so that the order does not rest on the clock's resolution
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
        compiled.append(outcome(adding(amount), tmp_path)[0])
    assert compiled == [True, False, True, False, True]


def test_concurrent_compiles_leave_one_whole_entry(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert [amount for _, amount in pool.map(lambda _: outcome(adding(3), tmp_path), range(4))] == [3] * 4
    assert len(list(tmp_path.iterdir())) == 1
    assert outcome(adding(3), tmp_path) == (False, 3)


def test_a_model_that_calls_a_users_code_is_not_kept(tmp_path):
    gearline.register_op("Cached", domain="cached", shapes=lambda x: (x.dtype, x.shape), function=lambda x: x + 4)
    model = parse("g (float[n, 4] x) => (y) { y = cached.Cached(x) }", cached=1)
    assert outcome(model, tmp_path) == (True, 4)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="could not be cached"):
        assert outcome(adding(1), tmp_path / "file" / "cache") == (True, 1)


def test_mistakes_get_the_same_errors_as_without_a_cache(tmp_path):
    with pytest.raises(gearline.InvalidOption, match="dims"):
        gearline.compile(adding(1), cache=tmp_path, dims={"n": object()})
    for source in (tmp_path / "missing.onnx", b"text", 3):
        with pytest.raises(gearline.InvalidModel):
            gearline.compile(source, cache=tmp_path)


def test_a_hit_in_another_process_imports_no_compiler(tmp_path):
    onnx.save(adding(1), tmp_path / "model.onnx")
    outcome(tmp_path / "model.onnx", tmp_path)
    script = """import sys, gearline
gearline.compile("model.onnx", cache=".")
print({"onnx", "llvmlite", "gearline.graph"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "set()\n"
