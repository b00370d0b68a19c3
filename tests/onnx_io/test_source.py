import sys
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from gearline import InvalidModel
from gearline.onnx_io.source import read_model
from gearline.program.file import MAGIC

WEIGHT = np.arange(10_000, dtype=np.float32).reshape(100, 100)


def model_of(*tensors):
    return helper.make_model(helper.make_graph([], "g", [], [], tensors), doc_string="after and before the graph")


def external(location, dims=WEIGHT.shape, **span):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **span}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def write(path, tensor):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model_of(tensor).SerializeToString())
    return path


def first_weight(source):
    read = read_model(source)
    return read.array(read.model.graph.initializer[0])


@pytest.mark.parametrize("raw", [True, False])
def test_large_weights_stay_in_the_file(tmp_path, raw):
    tensor = helper.make_tensor("w", TensorProto.FLOAT, WEIGHT.shape, WEIGHT.tobytes() if raw else WEIGHT, raw=raw)
    small = numpy_helper.from_array(np.int64([1, 2]), "small")
    onnx.save(model_of(tensor, small), tmp_path / "m.onnx")
    source = read_model(tmp_path / "m.onnx")
    cut, kept = source.model.graph.initializer
    assert (kept, source.model.doc_string) == (small, "after and before the graph")
    assert source.model.ByteSize() < 300
    array = source.array(cut)
    assert np.shares_memory(array, source.array(cut))
    source.drop_pages()
    np.testing.assert_array_equal(array, WEIGHT, strict=True)


@pytest.mark.parametrize("size", [0, 5, 40_001])
@pytest.mark.parametrize(
    "dtype", [np.float64, np.int64, np.bool_, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4]
)
def test_element_types_are_as_onnx_gives_them(dtype, size):
    values = (np.arange(size) % 3).astype(dtype)
    model = model_of(numpy_helper.from_array(values, "w"))
    before = model.SerializeToString()
    for source in model, before:
        array = first_weight(source)
        assert (array.dtype, array.tobytes(), array.flags.writeable) == (values.dtype, values.tobytes(), False)
    assert model.SerializeToString() == before


def test_typed_fields_and_strings():
    numbers = helper.make_tensor("w", TensorProto.INT64, [20_000], range(20_000))
    assert first_weight(model_of(numbers).SerializeToString()).tolist() == list(range(20_000))
    strings = first_weight(model_of(helper.make_tensor("w", TensorProto.STRING, [2], ["é".encode(), b"a"])))
    assert (strings.dtype, strings[0]) == (object, "é")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [3], "raw_data": bytes(8)}, "takes 12 bytes, and it has 8"),
        ({"dims": [3], "raw_data": bytes(80_000)}, "takes 12 bytes, and it has 80000"),
        ({"dims": [3], "float_data": [1]}, "wrong data"),
        ({"dims": [-1], "float_data": [1]}, "negative length"),
        ({"data_type": 99}, "unknown element type 99"),
        ({"data_type": TensorProto.UNDEFINED}, "unknown element type 0"),
        ({"data_type": TensorProto.STRING, "string_data": [b"\xff"]}, "wrong data"),
    ],
)
def test_a_malformed_tensor_is_refused(fields, message):
    tensor = TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT, **fields})
    with pytest.raises(InvalidModel, match=f"Tensor 'w' .*{message}"):
        first_weight(model_of(tensor).SerializeToString())


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "not an ONNX file"),
        (b"\x08\x07", "has no graph"),
        (MAGIC + bytes(100), "gearline.load"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (model_of(numpy_helper.from_array(WEIGHT)).SerializeToString()[:-1000], "cut short"),
    ],
    ids=["empty", "html", "no graph", "gear", "lfs", "truncated"],
)
def test_what_is_not_onnx_is_refused(tmp_path, contents, message):
    (tmp_path / "m.onnx").write_bytes(contents)
    for source in tmp_path / "m.onnx", contents:
        with pytest.raises(InvalidModel, match=message):
            read_model(source)


def test_what_is_not_a_file_is_refused(tmp_path):
    (tmp_path / "m.onnx").touch()
    for source, message in (tmp_path / "no", "does not exist"), (tmp_path, "folder.*m.onnx"), (7, "not int"):
        with pytest.raises(InvalidModel, match=message):
            read_model(source)


def test_external_data_is_mapped_also_for_attributes(tmp_path):
    constant = helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(-WEIGHT, "c"))
    model = helper.make_model(helper.make_graph([constant], "g", [], [], [numpy_helper.from_array(WEIGHT, "w")]))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data", convert_attribute=True)
    source = read_model(tmp_path / "m.onnx")
    attribute = source.model.graph.node[0].attribute[0].t
    np.testing.assert_array_equal(source.array(source.model.graph.initializer[0]), WEIGHT)
    np.testing.assert_array_equal(source.array(attribute), -WEIGHT)
    assert np.shares_memory(source.array(attribute), source.array(attribute))


def test_a_model_over_two_gigabytes(tmp_path):
    with (tmp_path / "data").open("wb") as sparse:
        sparse.seek((3 << 30) - 4)
        sparse.write(np.float32(7).tobytes())
    assert first_weight(write(tmp_path / "m.onnx", external("data", dims=[3 << 28])))[-1] == 7


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (external("absent"), "absent does not exist"),
        (external("data", offset=4), "needs bytes 4 to 40004 .* has 40000"),
        (external("data", offset=-4), "needs bytes -4"),
        (external("data", offset="x"), "wrong data"),
        (external("data", length=8), "takes 40000 bytes"),
        (external("pointer"), "Git LFS pointer"),
        (external("../elsewhere"), "inside its folder"),
        pytest.param(external("link"), "inside its folder", marks=pytest.mark.linux),
        (external(""), "inside its folder"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, tensor, message):
    path = write(tmp_path / "model" / "m.onnx", tensor)
    WEIGHT.tofile(path.with_name("data"))
    WEIGHT.tofile(tmp_path / "elsewhere")
    if tensor.external_data[0].value == "link":
        path.with_name("link").symlink_to(tmp_path / "elsewhere")
    path.with_name("pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InvalidModel, match=message):
        first_weight(path)


def test_external_data_needs_a_relative_location_and_a_folder(tmp_path):
    WEIGHT.tofile(tmp_path / "data")
    with pytest.raises(InvalidModel, match="inside its folder"):
        first_weight(write(tmp_path / "m.onnx", external(tmp_path / "data")))
    with pytest.raises(InvalidModel, match="Pass the model's path"):
        first_weight(model_of(external("data")))


@pytest.mark.linux
@pytest.mark.parametrize("blobs", ["models--owner--repo/blobs", "blobs/ab"])
def test_a_hugging_face_cache_loads(tmp_path, blobs):
    snapshot = tmp_path / "models--owner--repo" / "snapshots" / "main" / "onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to(write(tmp_path / "models--owner--repo" / "blobs" / "1", external("data")))
    (tmp_path / blobs).mkdir(parents=True, exist_ok=True)
    WEIGHT.tofile(tmp_path / blobs / "2")
    (snapshot / "data").symlink_to(tmp_path / blobs / "2")
    np.testing.assert_array_equal(first_weight(snapshot / "m.onnx"), WEIGHT)


@pytest.mark.parametrize("kind", ["", "model", "dataset", "space"])
@pytest.mark.parametrize("revision", [None, "v1", "refs/pr/3", "refs/convert/onnx"])
def test_a_hub_model_and_its_data_come_from_one_commit(tmp_path, monkeypatch, kind, revision):
    old, new = "a" * 40, "b" * 40
    for commit, weight in (old, WEIGHT), (new, -WEIGHT):
        weight.tofile(write(tmp_path / "snapshots" / commit / "onnx" / "m.onnx", external("data")).with_name("data"))
    heads, asked = iter([old, new, new]), []

    def download(repo, path, repo_type, revision):
        """Branches move on after the first request."""
        asked.append((repo_type, repo, revision))
        return str(tmp_path / "snapshots" / (revision if revision in (old, new) else next(heads)) / path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    address = f"hf://{kind and kind + 's/'}owner/repo{f'@{revision}' if revision else ''}/onnx/m.onnx"
    np.testing.assert_array_equal(first_weight(address), WEIGHT)
    assert asked[0] == (kind or "model", "owner/repo", revision)
    assert set(asked[1:]) == {(kind or "model", "owner/repo", old)}


@pytest.mark.linux
def test_files_are_mapped_privately_since_some_file_systems_cannot_share(tmp_path):
    WEIGHT.tofile(tmp_path / "data")
    weight = first_weight(write(tmp_path / "m.onnx", external("data")))
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert ({line.split()[1] for line in maps if str(tmp_path) in line}, weight[0, 1]) == ({"r--p"}, 1)


def test_a_copy_outlasts_its_files(tmp_path):
    WEIGHT.tofile(tmp_path / "data")
    onnx.save(model_of(external("data"), numpy_helper.from_array(WEIGHT, "v")), tmp_path / "m.onnx")
    source = read_model(tmp_path / "m.onnx", copy=True)
    arrays = [source.array(tensor) for tensor in source.model.graph.initializer]
    for path in tmp_path.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(arrays, [WEIGHT, WEIGHT])


def test_hub_failures_are_typed(monkeypatch):
    def download(repo, path, repo_type, revision):
        raise ConnectionError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(InvalidModel, match="does not name a file"):
        read_model("hf://owner/repo")
    with pytest.raises(InvalidModel, match="could not be fetched from owner/repo: offline"):
        read_model("hf://owner/repo/m.onnx")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InvalidModel, match="need the huggingface_hub package"):
        read_model("hf://owner/repo/m.onnx")
