"""What must hold on every system, and for the files that one compiles for another."""

import json
import os
import socket
import struct
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import gearline
from gearline import InvalidFile, InvalidModel, Timeout, Unsupported
from gearline.codegen.llvm import compile_module
from gearline.codegen.values import Val
from gearline.cpu.link.linker import link
from gearline.cpu.primitives import System
from gearline.export import export
from gearline.graph.dtypes import I64
from gearline.program import abi, file
from gearline.runtime.image import LoadedImage
from gearline.system import SYSTEMS, host_system, sharing, sockets
from gearline.target import find_target
from tests.runtime.toy import in_new_process, toy_program
from tests.support import parse, with_weights

(OTHER,) = SYSTEMS.keys() - {host_system()}
X = {"x": np.ones((3, 64), np.float32)}


def product(weight):
    return with_weights("g (float[n, 64] x) => (y) { y = MatMul(x, w) }", w=np.full((64, 64), weight, np.float32))


def result(model):
    (value,) = set(model.run(X)["y"].flat)
    return value / 64


@pytest.mark.parametrize("mmap", [False, True])
def test_a_loaded_file_can_be_replaced_and_deleted(tmp_path, mmap):
    (folder := tmp_path / "two words, \u00fc\u6a21\u578b [1] 100%").mkdir()
    path, loaded = folder / "mod\u00e8le \u03b1.gear", []
    for weight in 1, 2, 3:
        gearline.compile(product(weight), keep_source=True).save(path)
        loaded.append(gearline.load(path, mmap=mmap))
    assert list(map(result, loaded)) == [1, 2, 3]
    loaded[0].save(path)  # its source is read only now
    while loaded:
        loaded.pop().close()
    assert result(gearline.load(path)) == 1
    gearline.compile(product(4)).save(path)
    assert os.listdir(folder) == [path.name]  # noqa: PTH208


def test_a_compiled_model_lets_go_of_its_onnx_files(tmp_path):
    onnx.save(product(2), tmp_path / "model.onnx", save_as_external_data=True, location="data")
    model = gearline.compile(tmp_path / "model.onnx")
    for path in list(tmp_path.iterdir()):
        path.write_bytes(b"")
        path.unlink()
    assert result(model) == 2


@pytest.mark.windows
@pytest.mark.parametrize("location", [r"..\absent", r"a\..\..\absent", r"C:\absent", "C:absent", r"\absent"])
def test_external_data_cannot_leave_its_folder_by_windows_rules(tmp_path, location):
    onnx.save(model := product(2), path := tmp_path / "model.onnx", save_as_external_data=True, location="data")
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InvalidModel, match="not a file inside its folder"):
        gearline.compile(path)


def test_a_file_for_another_system_is_refused_by_name(tmp_path):
    model = gearline.compile(product(1), target=f"x86-64-v3-{OTHER}")
    model.save(tmp_path / "model.gear")
    assert model.info.system == OTHER
    for work in lambda: gearline.load(tmp_path / "model.gear"), lambda: model.run(X):
        with pytest.raises(InvalidFile, match=f"compiled for {SYSTEMS[OTHER]}, and .* ends in -{host_system()}"):
            work()


@pytest.mark.parametrize(("system", "version"), [("linux", 1), ("windows", 2)])
def test_only_a_file_for_windows_has_a_version_that_the_first_release_refuses(system, version):
    head, *_ = file.parts(toy_program(system=system))
    assert struct.unpack_from("<I", head, len(file.MAGIC)) == (version,)


def test_the_cache_keeps_systems_apart(tmp_path):
    for system in *SYSTEMS, *SYSTEMS:
        assert gearline.compile(product(1), target=f"x86-64-v3-{system}", cache=tmp_path).info.system == system


def test_code_for_windows_cannot_be_exported(tmp_path):
    with pytest.raises(Unsupported, match="ends in -linux"):
        export(toy_program(system="windows"), tmp_path, "model")


def test_code_reads_pythons_clock_from_a_frame_of_many_pages():
    k = System(target := find_target("host"))
    frame = k.local(I64, 1 << 15)
    frame[k.index(place := Val(k, "%place", I64))] = k.now()
    k.leave(k.acquire(frame + k.index(place)))
    code = compile_module(k.text(abi.RUN, [str(place)], returns=True), target)
    image = LoadedImage(toy_program(image=link([code], target)))
    before, read, after = time.perf_counter_ns(), image.run(1), time.perf_counter_ns()
    assert before <= read <= after


def test_a_folder_has_one_lock(tmp_path):
    with sharing.locked(tmp_path, None), pytest.raises(Timeout), sharing.locked(tmp_path, 0):
        pass
    with sharing.locked(tmp_path, 0):
        pass


def test_no_server_takes_the_port_of_another():
    with socket.socket() as first, socket.socket() as second:
        sockets.bind(first, "127.0.0.1", 0)
        first.listen()
        with pytest.raises(OSError, match=r"in use|10048|10013"):
            sockets.bind(second, *first.getsockname())


def test_the_command_line_escapes_what_a_legacy_encoding_lacks(tmp_path):
    onnx.save(parse("g (float[2] x) => (y) { y = Neg(x) }"), source := tmp_path / "$HOME %PATH% \u6a21.onnx")
    script = "from gearline.cli import main; main()"

    def output(*arguments):
        command, environment = [sys.executable, "-c", script, *arguments], os.environ | {"PYTHONIOENCODING": "cp437"}
        return subprocess.check_output(command, env=environment, cwd=tmp_path).decode("cp437")

    assert output("compile", source.name, "-o", "\u00e9\u6a21.gear").startswith("Wrote \u00e9\\u6a21.gear in")
    assert json.loads(output("inspect", "\u00e9\u6a21.gear", "--json"))["system"] == host_system()


@pytest.mark.linux
def test_macos_is_unsupported():
    script = """
import os, sys, numpy, typer, zoneinfo  # which would look for files of macOS
sys.platform = "darwin"
del os.sched_getaffinity, os.O_TMPFILE
import gearline
from gearline import compile, load, Session
from gearline.cli import main
for work in (
    lambda: compile("model.onnx"),
    lambda: compile("model.onnx", target="x86-64-v3-linux", cache="cache"),
    lambda: load("tests/fixtures/static.gear"),
    lambda: gearline.workspace_bytes("tests/fixtures/static.gear"),
    lambda: Session().add("a", "tests/fixtures/static.gear"),
):
    try:
        work()
    except gearline.Unsupported as error:
        print(error)
sys.stderr = sys.stdout
try:
    main(["inspect", "tests/fixtures/static.gear"])
except SystemExit:
    pass
"""
    message = "Gearline runs on Linux and on Windows, and this system is macOS."
    assert in_new_process(script).splitlines() == [message] * 5 + [f"error: {message}"]
