import numpy as np
import onnx
import pytest

from tests.diagnostics.test_comparison import FEEDS, LAYERS, plant


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(LAYERS, "m.onnx")
    np.savez("in.npz", **FEEDS)


def test_compare_tells_by_its_status_whether_a_layer_differs(cli, monkeypatch):
    assert "All 5 tensors are within 0.001" in cli("compare m.onnx --inputs in.npz")
    plant(monkeypatch, "gelu", "two", np.nan)
    report = cli("compare m.onnx --inputs in.npz --json", 3)
    assert (report["first"]["layer"], report["pass_at_fault"]) == ("two", "gelu")


def test_compare_takes_a_precision_or_a_compiled_file(cli):
    line = "compare m.onnx --random --precision int8 --calibration in.npz --max-error 1e-4"
    assert "lower_precision" in cli(line, 3)
    cli("compile m.onnx -o m.gear")
    assert "are within" in cli("compare m.onnx --compiled m.gear --random")
    assert "--compiled m.gear" in cli("compare m.gear --random", 1)


def test_inspect_writes_its_reports(cli, tmp_path):
    assert "No epilogue at 'one': fusion is switched off." in cli("inspect m.onnx --passes out --why --disable fusion")
    assert (tmp_path / "out" / "00-import.onnx").exists()
    cli("compile m.onnx -o m.gear")
    cli("profile m.gear -o trace.json")
    cli("inspect m.gear --html page.html --profile trace.json")
    assert '"profiled":true' in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect m.onnx --html m.onnx", "would overwrite"),
        ("inspect m.onnx --profile trace.json", "needs --html"),
        ("inspect m.gear --why", "need the ONNX model"),
        ("inspect m.onnx --html no/page.html", "cannot be written"),
    ],
)
def test_a_mistake_is_a_short_message(cli, line, message):
    assert message in cli(line, 1)
