import onnx
import pytest

import gearline
from gearline.diagnostics import pass_dumps
from tests.support import parse

SOURCE = parse("""g (float[n, 8] q, float[8, 4] k, float[4, 8] v, int64 rounds) => (float[] y) {
    s = MatMul(q, k) [soft] p = Softmax(s) o = MatMul(p, v)
    y = Loop(rounds, , o) <body = body (int64 i, bool go, float[n, 8] a) => (bool on, float[n, 8] b) {
        on = Identity(go)
        c = Constant <value = float[3, 8] {1,2,3,4,5,6,7,8,1,2,3,4,5,6,7,8,1,2,3,4,5,6,7,8}> ()
        t = Transpose(c) m = MatMul(a, t) [inner] b = MatMul(m, c)
    }>
}""")


def test_each_pass_leaves_text_and_valid_onnx(tmp_path):
    with pass_dumps(tmp_path) as paths:
        gearline.compile(SOURCE)
    assert sorted(paths) == sorted(tmp_path.iterdir())
    for path in paths[1::2]:
        onnx.checker.check_model(path)
    before, after = (next(tmp_path.glob(f"*-{name}.txt")) for name in ("import", "attention"))
    assert "'p': float32[n, 4] = Softmax('s'" in before.read_text()
    assert "'inner'" in before.read_text()
    assert "Softmax" not in after.read_text()
    assert "Attention" in {node.op_type for node in onnx.load(after.with_suffix(".onnx")).graph.node}


def test_a_folder_that_cannot_be_made_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(gearline.InvalidFile), pass_dumps(tmp_path / "file"):
        pass
