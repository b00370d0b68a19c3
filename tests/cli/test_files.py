"""The files that commands read and write."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import pytest

import gearline
from tests.api.models import dense, rows
from tests.support import parse


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(), "m.onnx", save_as_external_data=True, location="m.weights", size_threshold=0)
    gearline.compile("m.onnx").save("m.gear")
    np.save("x.npy", rows(3)["x"])
    Path("samples").mkdir()
    np.savez("samples/a.npz", **rows(3))
    Path("list.gear").write_text("OpType::MatMul")
    (os.link if sys.platform == "win32" else os.symlink)("m.weights", "link")  # Windows reserves symbolic links
    os.link("x.npy", "twin")
    shutil.copy("m.onnx", "00-import.onnx")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "run m.gear -i x=x.npy -o x.npy",
        "run m.gear -i x.npy -o twin",
        "run m.gear --random -o ./m.gear",
        "run m.onnx --random -o m.weights",
        "run m.gear --inputs samples/a.npz -o samples/a.npz",
        "profile m.gear -i x=x.npy -o x.npy",
        "compile m.onnx -o link",
        "compile m.onnx --precision int8 --calibration samples -o samples/a.npz",
        "compile m.onnx --preprocess list.gear -o list.gear",
        "compile m.onnx --keep_dtype list.gear -o list",
        "compile m.onnx --insert_op_conf list.gear -o list",
        "check m.onnx -o m.weights",
        "export m.onnx --target host-linux",
        "inspect m.onnx --html m.weights",
        "inspect m.gear --profile x.npy --html x.npy",
        "inspect 00-import.onnx --passes .",
    ],
)
def test_no_command_overwrites_one_of_its_inputs(cli, line):
    before = contents()
    assert "would overwrite" in cli(line, 1)
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "run m.gear --random -o old",
        "profile m.gear -o old",
        "compile m.onnx -o old",
        "check m.onnx -o old",
        "inspect m.gear --html old",
        "export m.onnx --name old --target host-linux",
    ],
)
def test_a_failed_write_changes_no_file(cli, line, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    for name in "old", "old.h":
        Path(name).write_bytes(b"old")
    before = contents()
    monkeypatch.setattr(os, "fsync", full_disk)
    assert "No space left" in cli(line, 1)
    assert contents() == before


@pytest.mark.parametrize(("argument", "length"), [("lr=0.1/x.npy", 5), ("x=lr=0.1/x.npy", 5), ("x=x.npy", 3)])
def test_an_equals_sign_names_an_input_only_if_the_model_has_it(cli, argument, length):
    Path("lr=0.1").mkdir()
    np.save("lr=0.1/x.npy", rows(5)["x"])
    np.save("x=x.npy", rows(7)["x"])
    assert cli(f"run m.gear -i {argument} --json")["outputs"][0]["shape"] == [length, 16]


@pytest.mark.parametrize(("name", "format"), [("a.jfif", "JPEG"), ("a.pgm", "PPM"), ("a", "PNG"), ("a.npy", "PNG")])
def test_a_file_is_known_by_its_contents(cli, name, format):
    onnx.save(parse("g (uint8[1, 2, 4, 3] x) => (y) { y = Identity(x) }"), "pixels.onnx")
    PIL.Image.new("L", (4, 2), 128).save(name, format)
    (output,) = cli(f"run pixels.onnx -i {name} --json")["outputs"]
    assert (output["min"], output["max"]) == (128, 128)
    Path("x.npy").rename("x.png")
    assert cli("run m.gear -i x.png --json")["outputs"][0]["shape"] == [3, 16]
