import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import gearline
from gearline.diagnostics import peaks
from gearline.system.cpus import host_architecture
from tests.api.models import WEIGHTS, counting, dense, rows, with_host_node
from tests.support import assert_same, parse


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(), "dense.onnx")
    gearline.compile("dense.onnx", dims={"n": (2, 64)}).save("ready.gear")
    np.savez("inputs.npz", **rows(3))
    np.save("x.npy", rows(3)["x"])


@pytest.mark.parametrize("command", ["", "compile", "run", "bench", "inspect", "check", "profile", "export", "cache"])
def test_help_has_an_example(cli, command):
    assert f"Example: gearline {command}" in cli(f"{command} --help")


def test_compile_passes_its_options_on(cli):
    line = "compile dense.onnx --shape x=rows,32 --dim rows=1:8 --outputs hidden --engines native --seed 0 --freeze"
    line += " --disable fusion,gelu --target x86-64-v2 --cache cache --json"
    assert "import" in cli(line)["stages"]
    assert cli(line)["stages"] == {}
    report = cli("inspect dense.gear --json")
    assert (report["target"], report["dims"]) == ("x86-64-v2", {"rows": [1, 8]})
    assert [(y["name"], y["type"], y["shape"]) for y in report["outputs"]] == [("hidden", "float32", ["rows", 16])]
    assert "generate code" in cli("compile dense.onnx -o other.gear --times")


@pytest.mark.parametrize(
    "line", ["ready.gear --inputs inputs.npz", "dense.onnx -i x=x.npy --threads 1", "ready.gear -i x.npy"]
)
def test_run_writes_outputs(cli, line):
    assert "[3, 16]" in cli(f"run {line} -o outputs.npz")
    assert_same(np.load("outputs.npz")["y"], np.maximum(rows(3)["x"] @ WEIGHTS, 0), atol=1e-5)


@pytest.mark.parametrize(("line", "length"), [("dense.onnx", 1), ("ready.gear", 2), ("ready.gear --length n=9", 9)])
def test_made_up_inputs_keep_within_bounds(cli, line, length):
    assert cli(f"run {line} --random --json")["outputs"][0]["shape"] == [length, 16]


def test_run_handles_values_that_npz_and_json_lack(cli):
    graph = """g (bfloat16[2] x, string[n] a, float[n] z) => (file, twice, list, bad, none) {
        file = Neg(x) \n twice = StringConcat(a, a) \n list = SequenceConstruct(z, z)
        zero = Sub(z, z) \n bad = Div(zero, zero) \n none = NonZero(zero)
    }"""
    onnx.save(parse(graph), "odd.onnx")
    np.savez("odd.npz", x=np.array([1, 2], ml_dtypes.bfloat16).view("V2"), a=["b", "c", "d"])
    report = {x["name"]: x for x in cli("run odd.onnx --inputs odd.npz --random -o out.npz --json")["outputs"]}
    assert (report["file"]["first"], report["bad"]["not_finite"], report["none"]["shape"]) == ([-1, -2], 3, [1, 0])
    stored = np.load("out.npz")
    assert stored["file"].view(ml_dtypes.bfloat16).tolist() == [-1, -2]
    assert (stored["twice"].tolist(), stored["list/1"].shape) == (["bb", "cc", "dd"], (3,))


def test_bench_compares_with_onnxruntime(cli):
    report = cli("bench ready.gear --onnx dense.onnx --against onnxruntime --seconds 0 --json")
    assert [(row["runtime"], row["runs"]) for row in report["runtimes"]] == [("gearline", 3), ("onnxruntime", 3)]
    assert report["difference"] < 1e-5
    assert "times the speed of onnxruntime" in cli("bench dense.onnx --against onnxruntime --seconds 0")


def test_inspect_reads_a_file_for_another_processor(cli):
    cli(f"compile dense.onnx --target {'aarch64' if host_architecture() == 'x86_64' else 'x86-64-v3'}")
    text = cli("inspect dense.gear --verify --tasks")
    assert all(part in text for part in ("this processor is", "verified", "product"))


def test_damaged_weights_are_refused_unless_only_described(cli):
    path = Path("ready.gear")
    path.write_bytes(path.read_bytes()[:-8] + b"damaged!")
    assert "n from 2 to 64" in cli("inspect ready.gear")
    assert "checksum of its weights" in cli("inspect ready.gear --verify", 1)
    for line in "run ready.gear --random", "export ready.gear":
        assert "checksum of its weights" in cli(line, 1)


def test_host_fallbacks_and_blockers_are_visible(cli):
    onnx.save(with_host_node(), "mixed.onnx")
    assert "run in Python   join" in cli("inspect mixed.onnx")
    assert "1 native, 1 on the host, 0 blocked" in cli("check mixed.onnx")
    assert "join" in cli("check mixed.onnx --engines native", 1)
    assert [node["name"] for node in cli("check mixed.onnx --engines native --json", 1)["blockers"]] == ["join"]


def test_check_writes_inferred_shapes(cli):
    cli("check dense.onnx --dim n=5 -o shaped.onnx")
    (hidden,) = onnx.load("shaped.onnx").graph.value_info
    assert [dim.dim_value for dim in hidden.type.tensor_type.shape.dim] == [5, 16]


def test_profile(cli, monkeypatch):
    monkeypatch.setattr(peaks, "_LARGE_SIDE", 512)
    monkeypatch.setattr(peaks, "_SECONDS", 0)
    text = cli("profile dense.onnx --peaks --times --by kind -o trace.json")
    assert all(part in text for part in ("of peak", "matmul", "generate code"))
    assert json.loads(Path("trace.json").read_text())["traceEvents"]
    report = cli("profile ready.gear --inputs inputs.npz --runs 2 --threads 1 --json")
    assert (report["runs"], [row["flops"] for row in report["rows"]]) == (2, [2 * 3 * 32 * 16])


@pytest.mark.parametrize("command", ["inspect --tasks", "check --all", "profile"])
def test_names_stay_plain_text(cli, command):
    model = parse("g (float[2] x) => (y) { y = Neg(x) }")
    model.graph.node[0].name = "[/bold]:smile:\x1b[2J"
    onnx.save(model, "named.onnx")
    assert r"[/bold]:smile:\x1b[2J" in cli(f"{command} named.onnx")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile missing.onnx", "does not exist"),
        ("compile .", "is a folder"),
        ("compile inputs.npz", "not an ONNX"),
        ("compile ready.gear", "compiled already"),
        ("compile dense.onnx -o dense.onnx", "would overwrite"),
        ("compile dense.onnx -o missing/a.gear", "no folder"),
        ("compile dense.onnx --dim n", "sequence=1:512"),
        ("compile dense.onnx --dim n=1 --dim n=2", "twice"),
        ("compile dense.onnx --shape x=1x32", "x=1,3"),
        ("compile dense.onnx --target z80", "not known"),
        ("run missing.gear", "cannot be read"),
        ("run ready.gear", "--random"),
        ("run ready.gear --random --dim n=3", "--length"),
        ("run ready.gear --length m=3", "no dim 'm'"),
        ("run ready.gear --length n=-3", "negative"),
        ("run dense.onnx --length n=1000000000000000", "more memory"),
        ("run ready.gear --inputs missing.npz", "cannot be read"),
        ("run ready.gear --inputs dense.onnx", "not a whole"),
        ("run ready.gear --inputs x.npy", "-i NAME="),
        ("run ready.gear -i x=inputs.npz", "--inputs"),
        ("run ready.gear -i z=x.npy", "no input 'z'"),
        ("run ready.gear -i x=x.npy -o missing/a.npz", "cannot be written"),
        ("bench ready.gear --against onnxruntime", "--onnx"),
        ("inspect dense.onnx --verify", "is not one"),
        ("check ready.gear", "gearline inspect"),
    ],
)
def test_a_mistake_is_one_line(cli, line, message):
    (complaint,) = cli(line, 1).splitlines()
    assert complaint.startswith("error: ")
    assert message in complaint


def test_tune_is_passed_on(cli):
    foreign = "aarch64" if host_architecture() == "x86_64" else "x86-64-v3"
    assert "this processor is" in cli(f"compile dense.onnx --tune --target {foreign}", 1)


def test_run_has_a_timeout(cli):
    onnx.save(counting(), "loop.onnx")
    np.save("trips.npy", 2**62)
    assert "time limit" in cli("run loop.onnx -i trips=trips.npy --random --timeout 0.05", 1)


def test_commands_on_a_gear_file_import_no_compiler():
    script = """import sys
from gearline.cli import main
for command in ("run --random", "bench --seconds 0", "inspect --verify", "profile"):
    try:
        main([*command.split(), "ready.gear"])
    except SystemExit as stop:
        assert not stop.code
print({"onnx", "llvmlite", "gearline.graph"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")


@pytest.mark.linux
def test_progress_goes_to_a_terminal_and_results_to_the_pipe():
    screen, terminal = os.openpty()
    command, shown = [sys.executable, "-m", "gearline", "compile", "dense.onnx", "--json"], b""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as child:
        os.close(terminal)
        with suppress(OSError):  # how a terminal says that its writer is gone
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
        assert json.load(child.stdout)["path"] == "dense.gear"
    assert b"Compiling" in shown


def test_a_missing_argument_is_named(cli):
    assert "MODEL" in cli("inspect --tasks", 2)
