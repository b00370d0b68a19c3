"""`install` and the launcher change a whole process, so each test starts one."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support import with_weights

PROGRAM = """
import importlib.metadata, importlib.util, sys
import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
import neighbour

assert importlib.util.find_spec("onnxruntime")
assert importlib.metadata.version("onnxruntime") == ort.__version__
session = ort.InferenceSession(sys.argv[1], providers=ort.get_available_providers())
try:
    session.run(None, {"x": np.ones(2)})
except InvalidArgument:
    print(__name__, sys.argv[2:], type(session).__module__, session.run(None, {"x": np.ones(2, "f")})[0])
sys.exit(7)
"""


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)


@pytest.mark.parametrize(("program", "folder"), [(["app/speak.py"], "."), (["-m", "speak"], "app")])
def test_runs_an_unedited_program(tmp_path, program, folder):
    model = tmp_path / "model.onnx"
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), model)
    (tmp_path / "app").mkdir()
    (tmp_path / "app/speak.py").write_text(PROGRAM)
    (tmp_path / "app/neighbour.py").touch()
    done = python("-m", "gearline.compat", "-v", *program, model, "-m", "--help", cwd=tmp_path / folder)
    assert done.stdout == "__main__ ['-m', '--help'] gearline.compat.session [-1. -1.]\n", done.stderr
    assert done.returncode == 7
    assert f"gearline.compat: ran {model}" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "usage:"), (["-m"], "usage:"), (["-m", "absent.part"], "no module"), (["absent.py"], "no script")],
)
def test_a_mistake_is_a_short_message(arguments, message):
    done = python("-m", "gearline.compat", *arguments)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_install_may_be_repeated():
    code = "import gearline as g; g.compat.install(); import onnxruntime as a; g.compat.install(); "
    done = python("-c", code + "import onnxruntime as b; print(a is b, a.OrtValue is g.compat.OrtValue)")
    assert done.stdout == "True True\n", done.stderr


def test_install_refuses_to_come_too_late():
    done = python("-c", "import onnxruntime, gearline.compat; gearline.compat.install()")
    assert "onnxruntime is already imported" in done.stderr


def test_the_real_packages_tools_work_on_the_stand_in(tmp_path):
    weights = np.random.default_rng(0).standard_normal((64, 8)).astype(np.float32)
    onnx.save(
        with_weights("g (float[n, 64] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=weights), tmp_path / "a.onnx"
    )
    (tmp_path / "tools.py").write_text("""
import numpy as np
import onnxruntime.tools.onnx_model_utils
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.onnx_model import OnnxModel

quantize_dynamic("a.onnx", "b.onnx")
a, b = (onnxruntime.InferenceSession(f"{name}.onnx") for name in "ab")
feeds = {"x": np.eye(64, dtype=np.float32)}
print(type(b).__module__, 0 < abs(a.run(None, feeds)[0] - b.run(None, feeds)[0]).max() < 0.05)
""")
    done = python("-m", "gearline.compat", "tools.py", cwd=tmp_path)
    assert done.stdout == "gearline.compat.session True\n", done.stderr


def test_skips_padding_where_a_model_allows_it(tmp_path):
    start = "g (float[b, s, 2] x, int64[b, s] attention_mask) => (y) { h = MatMul(x, w) "
    for name, rest in {"apart": "y = Relu(h) }", "mixed": "y = Softmax<axis = 1>(h) }"}.items():
        onnx.save(with_weights(start + rest, w=np.eye(2, dtype=np.float32)), tmp_path / f"{name}.onnx")
    onnx.save(with_weights("g (float[b, s, 2] x) => (y) { y = Relu(x) }"), tmp_path / "plain.onnx")
    (tmp_path / "app.py").write_text("""
import numpy as np, onnxruntime
feeds = {"x": np.ones((1, 2, 2), "f"), "attention_mask": np.array([[1, 0]])}
for name in "apart", "mixed", "plain":
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    print(session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()})[0].ravel())
""")
    done = python("-m", "gearline.compat", "--skip-padding", "app.py", cwd=tmp_path)
    assert done.stdout == "[1. 1. 0. 0.]\n[0.5 0.5 0.5 0.5]\n[1. 1. 1. 1.]\n", done.stderr
    assert done.stderr.count("cannot be skipped: node 'Softmax:y' reads masked positions") == 1
