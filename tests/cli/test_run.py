import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import parse

RUN = "run model.onnx --inputs inputs.npz --state total=next"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (float[2] x, float[2] total) => (y, next) { [sum] next = Add(total, x)  [grow] y = Exp(next) }"
    onnx.save(parse(text), "model.onnx")
    np.savez("inputs.npz", x=np.float32([0, 1]))


def test_a_run_is_dumped_and_profiled(cli):
    report = cli(f"{RUN} --dump out --dump-layer grow --dump-mode all --profile trace.json -o y.npz --json")
    x, y = map(np.load, report["dump"]["files"])
    assert (x.tolist(), y.tolist()) == ([0, 1], np.load("y.npz")["y"].tolist())
    assert report["profile"]["runs"] == 1
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert any("grow" in event.get("args", {}).get("nodes", ()) for event in events)
    assert "Dumped 2 tensors" in cli(f"{RUN} --dump all")


def test_a_run_that_overflows_saves_its_inputs(cli):
    np.savez("inputs.npz", x=np.float32([0, 100]))
    assert "'grow'" in cli(f"{RUN} --detect-overflow --dump-exceptions failures", 1)
    assert json.loads(Path("failures/exception-0/error.json").read_text())["error"] == "Overflow"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dump-layer grow", "need --dump"),
        ("--dump out --dump-layer grew", "'grow'"),
        ("--profile inputs.npz", "would overwrite"),
        ("--profile same -o same", "a file of its own"),
    ],
)
def test_mistakes(cli, flags, message):
    assert message in cli(f"{RUN} {flags}", 1)
