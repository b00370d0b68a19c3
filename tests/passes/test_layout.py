import math

import numpy as np
import pytest

import gearline
from gearline.ops.movement import Transpose
from gearline.passes.pipeline import SIMPLIFY, optimise
from gearline.passes.rewrite import Settings
from gearline.target import find_target
from tests.cpu.kernels.comparing import compare, floats
from tests.support import imported, with_weights


def test_a_residual_stream_that_starts_transposed_is_added_in_the_products_epilogues():
    model = with_weights(
        """g (float[2, 32, 50] x) => (y) {
            a = Transpose <perm = [0, 2, 1]> (x)
            m = LayerNormalization(a, scale)  p = MatMul(m, u)  b = Add(a, p)
            n = LayerNormalization(b, scale)  q = MatMul(n, w)  y = Add(b, q) }""",
        scale=floats(32), u=floats(32, 32), w=floats(32, 32),
    )  # fmt: skip
    compare(model, {"x": floats(2, 32, 50)}, kinds={"matmul"})
    assert [task.kind for task in gearline.compile(model).info.tasks] == ["norm", "matmul", "norm", "matmul"]


def shuffled(shuffle, channels):
    return with_weights(
        f"""g (float[n, 16, 6, 4] x) => (y) {{
            [first] a = Conv(x, u, bias)  [steps] b = PRelu(a, slopes)
            c = {shuffle}(b)  d = Relu(c)  y = Conv(d, w) }}""",
        u=floats(64, 16, 1, 1), bias=floats(64), slopes=floats(64, 1, 1), w=floats(24, channels, 1, 1),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("shuffle", "channels"),
    [
        ('DepthToSpace <blocksize = 2, mode = "CRD">', 16),
        ("DepthToSpace <blocksize = 2>", 16),
        ("SpaceToDepth <blocksize = 2>", 256),
    ],
)
def test_a_shuffle_between_convolutions_moves_whole_rows_of_channels(shuffle, channels):
    model = shuffled(shuffle, channels)
    compare(model, {"x": floats(2, 16, 6, 4)}, {"x": floats(0, 16, 6, 4)}, kinds={"conv"})
    optimise(graph := imported(model), Settings(find_target("host")), SIMPLIFY)
    orders = [node.op.order for node in graph.nodes if isinstance(node.op, Transpose)]
    assert [order[-1] == len(order) - 1 for order in orders] == [False, True, False]


def test_a_dump_has_reordered_outputs_in_the_models_order(tmp_path):
    model, dumps = shuffled('DepthToSpace <blocksize = 2, mode = "CRD">', 16), []
    feeds = {"x": floats(2, 16, 6, 4)}
    for number, disabled in enumerate([[], ["shuffled_outputs"]]):
        compiled = gearline.compile(model, disable=["fusion", *disabled])
        with compiled.dump(tmp_path / str(number), layers=["first", "steps"]) as dump:
            compiled.run(feeds)
        dumps.append([np.load(file.path) for file in dump.files])
    assert len(dumps[0]) == 2
    np.testing.assert_allclose(*dumps, atol=1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_any_split_transposition_and_merge_after_a_convolution(seed):
    rng = np.random.default_rng(seed)
    x, sides = floats(2, 3, 6, 8), [2, *rng.permutation([2, 3, 8]), *rng.permutation([1, 6]), *rng.permutation([2, 4])]
    order = rng.permutation(len(sides))
    merged = [math.prod(part) for part in np.split(np.take(sides, order), np.sort(rng.integers(0, 9, 3)))]
    w, bias, last = floats(48, 3, 1, 1), floats(48), rng.permutation(4)
    model = with_weights(
        f"""g (float[2, 3, 6, 8] x) => (y) {{
            a = Conv(x, w, bias)  b = Reshape(a, sides)  c = Transpose <perm = {order.tolist()}> (b)
            d = Reshape(c, merged)  e = Relu(d)  y = Transpose <perm = {last.tolist()}> (e) }}""",
        w=w, bias=bias, sides=np.int64(sides), merged=np.int64(merged),
    )  # fmt: skip
    a = np.einsum("nchw,oc->nohw", x, w[..., 0, 0]) + bias[:, None, None]
    want = a.reshape(sides).transpose(order).reshape(merged).clip(0).transpose(last)
    np.testing.assert_allclose(gearline.compile(model).run({"x": x})["y"], want, atol=1e-5)
