import numpy as np
import onnx
import pytest

import gearline
from gearline.diagnostics import missed_fusions
from tests.support import parse

ATTENTION = """g (float[4, 8] q, float[8, 4] k, float[4, 8] v) => (float[] y {}) {{
    [scores] s = MatMul(q, k) [soft] p = Softmax(s) y = MatMul(p, v)
}}"""
GELU = """g (float[8] x) => (float[] y) <float root = {{{}}}, float one = {{1}}, float half = {{0.5}}> {{
    a = Div(x, root) [erf] b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)
}}"""
NORM = """g (float[4, 8] x) => (float[] y) <int64[1] axes = {{{}}}, float small = {{0.001}}> {{
    a = Mul(x, x) b = ReduceMean(a, axes) c = Add(b, small) [root] d = Sqrt(c) y = Div(x, d)
}}"""
EPILOGUE = "g (float[4, 8] x, float[8, 8] w) => (float[] y {}) {{ [product] a = MatMul(x, w) y = Relu(a) }}"


def separable(size):
    model = parse(f"""g (float[1, 16, {size}, {size}] x) => (float[] y) {{
        a = Conv(x, w) [depthwise] y = Conv <group = 32> (a, v)
    }}""")
    for name, shape in {"w": (32, 16, 1, 1), "v": (32, 1, 3, 3)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    return model


def missed(source, **options):
    with missed_fusions() as found:
        gearline.compile(parse(source) if isinstance(source, str) else source, threads=1, **options)
    return "\n".join(map(str, found))


@pytest.mark.parametrize(
    ("sound", "spoilt", "message"),
    [
        (ATTENTION.format(""), ATTENTION.format(", float[] p"), "No attention at 'soft': its result is needed else"),
        (ATTENTION.format(""), ATTENTION.format(", float[] s"), "'soft': the result of 'scores' is needed elsewhere"),
        (GELU.format(2**0.5), GELU.format(1.41), "No gelu at 'erf': its argument is not x / sqrt(2)"),
        (NORM.format(1), NORM.format(0), "No norms at 'root': what is under the root is not a mean along the last"),
        (EPILOGUE.format(""), EPILOGUE.format(", float[] a"), "No epilogue at 'product': its result is an output"),
        (separable(128), separable(4), "No expand_depthwise at 'depthwise': the image between the two is small"),
    ],
    ids=["weights", "scores", "gelu", "norms", "epilogue", "expand_depthwise"],
)
def test_only_a_fusion_that_did_not_happen_has_a_reason(sound, spoilt, message):
    assert missed(sound) == ""
    assert message in missed(spoilt)


def test_a_pass_that_is_off_says_so():
    assert missed(ATTENTION.format(""), disable=["attention"]) == "No attention at 'soft': the pass is switched off."
