import pickle
import warnings

import numpy as np
import onnx
import pytest

import gearline
from gearline.system.cpus import host_architecture
from tests.support import parse

FOREIGN = "x86-64-v3" if host_architecture() == "aarch64" else "aarch64"
PIXELS = {"x": np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARLINE_CACHE_DIR", str(tmp_path / "cache"))
    model = parse("g (float[n, 3, 8, 8] x) => (y) { f = Flatten(x)  y = MatMul(f, w) }")
    weights = np.random.default_rng(0).standard_normal((192, 64), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    return tmp_path / "m.onnx"


def test_a_foreign_file_is_compiled_once_with_all_its_options(source, tmp_path):
    options = {
        "gears": [{"n": np.int64(2)}],
        "preprocess": {"x": gearline.Image(mean=100, std=50)},
        "output_types": {"y": np.float64},
        "precision": "int8",
        "calibration": [{"x": PIXELS["x"] // 2}],  # it clips, so that other scales would give other results
    }
    want = gearline.compile(source, threads=1, **options).run(PIXELS)["y"]
    gearline.compile(source, target=FOREIGN, keep_source=True, **options).save(tmp_path / "m.gear")
    source.unlink()
    (tmp_path / "m.data").unlink()
    with pytest.warns(RuntimeWarning, match="The model is compiled for .* Compiling its source") as caught:
        first = gearline.load(tmp_path / "m.gear", threads=1)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        second = gearline.load(tmp_path / "m.gear", threads=1)
    for model in first, second:
        assert model.info.gears == [{"n": 2}]
        np.testing.assert_array_equal(model.run(PIXELS)["y"], want, strict=True)


def test_a_file_that_fits_is_used_as_it_is(source, tmp_path):
    gearline.compile(source, keep_source=True).save(tmp_path / "m.gear")
    with warnings.catch_warnings(action="error"):
        model = gearline.load(tmp_path / "m.gear")
    assert model.info.weight_bytes == gearline.compile(source).info.weight_bytes
    assert not (tmp_path / "cache" / "models").exists()


@pytest.mark.parametrize("mmap", [False, True])
def test_a_source_takes_no_memory_and_survives_saving_again(source, tmp_path, mmap):
    gearline.compile(source, keep_source=True).save(tmp_path / "m.gear")
    contents = (tmp_path / "m.gear").read_bytes()
    for given in contents, tmp_path / "m.gear":
        model = gearline.load(given, mmap=mmap)
        assert model.program.weights.nbytes == gearline.compile(source).program.weights.nbytes
        pickle.loads(pickle.dumps(model)).save(tmp_path / "again.gear")
        assert (tmp_path / "again.gear").read_bytes() == contents
    with (tmp_path / "m.gear").open("r+b") as file:
        file.seek(-100, 2)
        file.write(b"damage")
    with pytest.raises(gearline.InvalidFile, match="checksum of its source"):
        model.save(tmp_path / "again.gear")


def test_a_damaged_source_is_refused(source, tmp_path):
    gearline.compile(source, target=FOREIGN, keep_source=True).save(tmp_path / "m.gear")
    contents = bytearray((tmp_path / "m.gear").read_bytes())
    contents[-100] ^= 1
    with pytest.raises(gearline.InvalidFile, match="checksum of its source"):
        gearline.load(contents)
