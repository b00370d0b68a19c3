"""Each mistake gets a typed error that names its cause, and leaves the model usable."""

import dataclasses
import struct

import numpy as np
import onnx
import pytest

import gearline
from gearline.system.cpus import host_architecture
from tests.api.models import assert_computes_dense, dense, rows
from tests.support import parse

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n"


@pytest.fixture(scope="module")
def model():
    with gearline.compile(dense(), dims={"n": (1, 64)}) as compiled:
        yield compiled


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model.gear")
    return tmp_path / "model.gear"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "not an ONNX"),
        (dense().SerializeToString()[:500], "cut short"),
        (LFS_POINTER, "git lfs pull"),
    ],
    ids=["empty", "html", "truncated", "lfs"],
)
def test_a_file_that_is_not_onnx(tmp_path, contents, message):
    (tmp_path / "model.onnx").write_bytes(contents)
    for source in (tmp_path / "model.onnx", contents):
        with pytest.raises(gearline.InvalidModel, match=message):
            gearline.compile(source)


def test_the_two_kinds_of_file_confused(saved):
    with pytest.raises(gearline.InvalidModel, match=r"gearline\.load"):
        gearline.compile(saved)
    with pytest.raises(gearline.InvalidFile, match="compile it first"):
        gearline.load(dense().SerializeToString())


def save_with_external_data(folder):
    folder.mkdir(parents=True)
    onnx.save(dense(), folder / "model.onnx", save_as_external_data=True, location="data")
    return folder / "model.onnx", folder / "data"


def test_external_data_that_is_short_or_missing(tmp_path):
    path, data = save_with_external_data(tmp_path / "model")
    assert_computes_dense(gearline.compile(path))
    data.write_bytes(b"short")
    with pytest.raises(gearline.InvalidModel, match="cut short"):
        gearline.compile(path)
    data.unlink()
    with pytest.raises(gearline.InvalidModel, match="data does not exist"):
        gearline.compile(path)


@pytest.mark.linux
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("location", ["../elsewhere", "{folder}/elsewhere", "link"])
def test_external_data_outside_the_folder(tmp_path, location, cached):
    path, data = save_with_external_data(tmp_path / "model")
    path.with_name("link").symlink_to(data.rename(tmp_path / "elsewhere"))
    proto = onnx.load(path, load_external_data=False)
    (entry,) = [entry for entry in proto.graph.initializer[0].external_data if entry.key == "location"]
    entry.value = location.format(folder=tmp_path)
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(gearline.InvalidModel, match="inside its folder"):
        gearline.compile(path, cache=tmp_path / "cache" if cached else None)


@pytest.mark.linux
def test_a_hugging_face_cache_is_not_outside(tmp_path):
    repository = tmp_path / "models--owner--repo"
    snapshot = repository / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for number, blob in enumerate(save_with_external_data(repository / "blobs")):
        (snapshot / blob.name).symlink_to(blob.rename(blob.with_name(f"hash{number}")))
    assert_computes_dense(gearline.compile(snapshot / "model.onnx"))


def test_a_cyclic_graph():
    cyclic = parse("g (float[2] x) => (y) { [hen] y = Add(x, z) \n [egg] z = Neg(y) }")
    with pytest.raises(gearline.InvalidModel, match="cycle") as caught:
        gearline.compile(cyclic)
    assert "hen" in str(caught.value) or "egg" in str(caught.value)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "'x' is missing"),
        ({**rows(1), "z": 1}, "no input 'z'"),
        ({"xx": rows(1)["x"]}, "did you mean 'x'"),
        ([rows(1)["x"]], "pass a dict"),
        ({"x": None}, "not None"),
        ({"x": np.zeros((1, 32))}, "float32, but has float64"),
        ({"x": np.zeros(32, np.float32)}, "rank is 1, not 2"),
        ({"x": np.zeros((1, 31), np.float32)}, "length 31, not 32"),
        (rows(65), "n is 65, and must be at most 64"),
        (rows(0), "n is 0, and must be at least 1"),
    ],
)
def test_wrong_feeds(model, feeds, message):
    with pytest.raises(gearline.InvalidInput, match=message):
        model.run(feeds)
    assert_computes_dense(model)


def test_an_index_out_of_range():
    lookup = gearline.compile(parse("g (float[5] table, int64[n] ids) => (y) { [lookup] y = Gather(table, ids) }"))
    table = np.arange(5, dtype=np.float32)
    for index in (5, -6, 2**40, -(2**63)):
        with pytest.raises(gearline.InvalidInput, match="lookup"):
            lookup.run({"table": table, "ids": [0] * 100_000 + [index]})
        assert lookup.run({"table": table, "ids": [4, -5]})["y"].tolist() == [4, 0]


@pytest.mark.parametrize("side", [2**22, 2**40], ids=["terabytes", "uncountable"])
@pytest.mark.parametrize(
    "use", ["y = Neg(all)", "sums = CumSum(all, axis) \n y = ReduceMax(sums)"], ids=["output", "inner"]
)
def test_a_run_that_needs_more_memory_than_there_is(side, use):
    spread = parse(f"g (float[1] x, int64[2] shape) => (y) <int64 axis = {{0}}> {{ all = Expand(x, shape) \n {use} }}")
    compiled = gearline.compile(spread)
    with pytest.raises(gearline.OutOfMemory):
        compiled.run({"x": [1], "shape": [side, side]})
    assert abs(compiled.run({"x": [2], "shape": [1, 1]})["y"].item()) == 2


def test_a_truncated_file(saved):
    whole = saved.read_bytes()
    for length in (4, 30, 100, len(whole) - 1):
        saved.write_bytes(whole[:length])
        with pytest.raises(gearline.InvalidFile, match="truncated"):
            gearline.load(saved)


def test_a_damaged_file(model, saved):
    whole, program = saved.read_bytes(), model.program
    for position in (20, whole.index(program.plan), whole.index(program.image.code), whole.index(b'"inputs"')):
        damaged = bytearray(whole)
        damaged[position] ^= 1
        with pytest.raises(gearline.InvalidFile, match="damaged"):
            gearline.load(damaged)


def test_a_file_of_a_later_format(saved):
    later = bytearray(saved.read_bytes())
    struct.pack_into("<I", later, 8, 99)
    with pytest.raises(gearline.InvalidFile, match="version 99"):
        gearline.load(later)


def test_a_file_for_another_processor(model, saved):
    other = gearline.compile(dense(), target="aarch64" if host_architecture() == "x86_64" else "x86-64-v3")
    with pytest.raises(gearline.InvalidFile, match="this processor is"):
        other.run(rows(1))
    other.save(saved)
    with pytest.raises(gearline.InvalidFile, match="this processor is"):
        gearline.load(saved)
    gearline.Model(dataclasses.replace(model.program, features=("time_travel",))).save(saved)
    with pytest.raises(gearline.InvalidFile, match="lacks time_travel"):
        gearline.load(saved)


def test_a_save_that_runs_out_of_room_leaves_the_old_file_whole(model, saved):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(gearline.InvalidFile, match="cannot be written"):
            model.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(saved.parent.iterdir()) == [saved]
    assert_computes_dense(gearline.load(saved))
