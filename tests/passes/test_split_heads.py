import numpy as np
import onnxruntime
import pytest

import gearline
from tests.cpu.kernels.comparing import floats
from tests.support import parse

# As BART, CLIP and OPT were written: three heads of 8.
MERGED = """g (float[n, t, 24] q, float[n, s, 24] k, float[n, s, 24] v, float[n, 1, t, s] mask) => (y {more})
    <int64[4] heads = {{0, 0, 3, 8}}, int64[1] any = {{-1}}, int64[1] three = {{3}}, float low = {{-3}}> {{
    qs = Reshape(q, heads)  ks = Reshape(k, heads)  vs = Reshape(v, heads)
    qt = Transpose <perm = [0, 2, 1, 3]> (qs)  kt = Transpose <perm = [0, 2, 3, 1]> (ks)
    vt = Transpose <perm = [0, 2, 1, 3]> (vs)
    qe = Shape <start = 2> (qt)  ke = Shape <start = 2> (kt)  ve = Shape <start = 2> (vt)  me = Shape <start = 2> (mask)
    qn = Concat <axis = 0> (any, qe)  kn = Concat <axis = 0> (any, ke)  vn = Concat <axis = 0> (any, ve)
    qm = Reshape(qt, qn)  km = Reshape(kt, kn)  vm = Reshape(vt, vn)
    [scores] product = MatMul(qm, km)
    {before}
    split = Concat <axis = 0> (any, three, me)  merged = Concat <axis = 0> (any, me)
    apart = Reshape(scaled, split)  masked = Add(apart, mask)  limited = Max(masked, low)
    together = Reshape(limited, merged)
    [weights] p = Softmax(together)
    y = MatMul(p, vm)
}}"""
PLAIN = "scaled = Identity(product)"
BY_HEAD = "mean = ReduceMean(km, second)  scaled = Mul(product, mean)"


def attention(before=PLAIN, more=""):
    return parse(MERGED.format(before=f"second = Constant <value_ints = [1]> ()  {before}", more=more))


def feeds(n, t, s):
    return {"q": floats(n, t, 24), "k": floats(n, s, 24), "v": floats(n, s, 24), "mask": floats(n, 1, t, s)}


@pytest.mark.parametrize(
    ("before", "more", "fuses"), [(PLAIN, "", True), (BY_HEAD, "", True), (PLAIN, ", masked", False)]
)
def test_merged_heads_fuse_unless_their_scores_are_needed(before, more, fuses):
    model = attention(before, more)
    compiled, peer = gearline.compile(model), onnxruntime.InferenceSession(model.SerializeToString())
    assert ("attention" in {task.kind for task in compiled.info.tasks}) == fuses
    for given in feeds(2, 19, 33), feeds(1, 1, 5):
        for got, want in zip(compiled.run(given).values(), peer.run(None, given), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5)


def test_a_dump_has_the_weights_in_the_models_own_shape(tmp_path):
    compiled, given = gearline.compile(attention(), disable=["attention"]), feeds(2, 4, 5)
    with compiled.dump(tmp_path, layers=["weights"]) as dump:
        compiled.run(given)
    (file,) = dump.files
    np.testing.assert_allclose(np.load(file.path).sum(-1), np.ones((6, 4)), atol=1e-6)
