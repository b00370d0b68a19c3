"""16-bit models compute in float32, and round only at outputs and explicit casts."""

import numpy as np
import pytest
from onnx import helper

import gearline
from gearline.cpu.pipeline import PIPELINE
from gearline.graph.dtypes import BF16, F16, F32
from gearline.passes.pipeline import optimise
from gearline.passes.rewrite import Settings
from gearline.target import find_target
from tests.support import assert_same, imported, run, with_weights

HALVES = pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
ENGINES = pytest.mark.parametrize("engine", ["native", "host"])
NORM = "s = Mul(x, x)  m = ReduceMean(s, last)  r = Sqrt(m)  y = Div(x, r)"


def noise(*shape, dtype=F16, scale=1):
    return (np.random.default_rng(shape).standard_normal(shape) * scale).astype(dtype)


def optimised(model):
    optimise(graph := imported(model), Settings(find_target("host")), PIPELINE)
    return graph


@ENGINES
@pytest.mark.parametrize("width", [8, 1000])  # the importer folds the first, and a pass the second
@pytest.mark.parametrize("fed", [True, False])
def test_squares_beyond_the_range_of_float16_do_no_harm(engine, width, fed):
    x = noise(2, width, scale=300)
    given = f"float16[n, {width}] x" if fed else ""
    model = with_weights(f"g ({given}) => (y) {{ {NORM} }}", last=np.int64([-1]), **{} if fed else {"x": x})
    want = x.astype(F32) / np.sqrt(np.mean(x.astype(F32) ** 2, -1, keepdims=True))
    assert_same(run(model, {"x": x} if fed else {}, engines=[engine]), [want.astype(F16)], rtol=2**-10)


# `tiny` is less than half a unit in the last place of x, so `x + tiny - x` is 0 just if the sum is rounded.
PATHS = {
    "a = Add(x, tiny)": False,
    "s = Add(x, tiny)  t = Transpose(s)  j = Concat<axis = 0>(t, x)  a = Gather(j, first)": False,
    "s = Sum(x, tiny, tiny)  r = LeakyRelu(s)  a = Sub(r, tiny)": False,
    "s = Add(x, tiny)  m = Unsqueeze(s, first)  a = MatMul(x, m)": False,
    "a = Add(x, tiny)  also = Neg(a)": False,
    """s = Add(x, tiny)  c = Less(tiny, x)
       a = If(c) <then_branch = p () => (q) { q = Abs(s) }, else_branch = e () => (r) { r = Neg(s) }>""": False,
    """h = Add(x, tiny)  s = Sub(h, tiny)  a = Loop(twice, , s) <body = p (int64 i, bool c, TYPE[1] v) => (c, w) {
       w = Add(v, half_tiny) }>""": False,
    "s = Add(x, tiny)  a = Cast<to = CODE>(s)": False,
    "s = Add(x, tiny)  w = Cast<to = 11>(s)  a = CastLike(w, x)": True,
    "s = Add(x, tiny)  w = Cast<to = 1>(s)  a = Cast<to = CODE>(w)": True,
}


@ENGINES
@HALVES
@pytest.mark.parametrize("fed", [True, False])
@pytest.mark.parametrize("path", PATHS, ids=range(len(PATHS)))
def test_only_explicit_casts_round_on_the_way(path, fed, dtype, engine):
    x, tiny = np.ones(1, dtype), np.array(2.0**-12, dtype)
    text = f"g ({'TYPE[1] x' * fed}) => (y{', also' * ('also' in path)}) {{ {path}  y = Sub(a, x) }}"
    text = text.replace("TYPE", dtype.name).replace("CODE", str(helper.np_dtype_to_tensor_dtype(dtype)))
    constants = {"tiny": tiny, "half_tiny": np.array(2.0**-13, dtype), "first": np.int64([0]), "twice": np.int64(2)}
    model = with_weights(text, **constants, **{} if fed else {"x": x})
    model.opset_import[0].version = 22
    y, *_ = run(model, {"x": x} if fed else {}, engines=[engine])
    assert_same(y, np.array([0 if PATHS[path] else tiny], dtype), rtol=0, atol=0)


def test_the_pass_can_be_turned_off():
    model = with_weights("g (float16[1] x) => (y) { s = Mul(x, x)  y = Div(s, x) }")
    feeds = {"x": np.float16([300])}
    assert run(model, feeds)[0] == 300
    assert run(model, feeds, disable=["float32_intermediates"])[0] == np.inf


@HALVES
def test_weights_stay_in_16_bits(dtype, tmp_path):
    weights = {
        "table": noise(512, 256, dtype=dtype),
        "places": noise(256, 256, dtype=dtype),
        "w": noise(512, 256, dtype=dtype, scale=0.1),
        "filters": noise(128, 512, 3, dtype=dtype, scale=0.1),
        "gain": noise(128, 1, dtype=dtype),
    }
    text = """g (int64[n, 256] ids) => (y) {
        e = Gather(table, ids)  p = Add(e, places)  t = Transpose(w)  m = MatMul(p, t)
        i = Transpose<perm = [0, 2, 1]>(m)  c = Conv(i, filters)  y = Mul(c, gain) }"""
    model, feeds = with_weights(text, **weights), {"ids": np.arange(512).reshape(2, 256)}
    model.opset_import[0].version = 22
    with gearline.compile(model) as compiled:
        compiled.save(tmp_path / "m.gear")
        got = compiled.run(feeds)["y"]
    assert (tmp_path / "m.gear").stat().st_size < 1.1 * sum(w.nbytes for w in weights.values())
    (want,) = run(with_weights(text, **{name: w.astype(F32) for name, w in weights.items()}), feeds)
    assert_same(got, want.astype(dtype), rtol=2**-7 if dtype == BF16 else 2**-10, atol=1e-3)


def test_a_cache_stays_in_16_bits_and_its_attention_is_fused():
    model = with_weights("""g (float16[1, 8] x, float16[n, 8] past) => (y, present) {
        q = Relu(x)  present = Concat<axis = 0>(past, q)  k = Transpose(present)
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, present) }""")
    nodes = {node.op.kind: node for node in optimised(model).nodes}
    assert nodes["concat"].output.dtype == F16
    assert "attention" in nodes
    feeds = {"x": noise(1, 8), "past": noise(5, 8)}
    assert_same(run(model, feeds), run(model, feeds, engines=["host"]), rtol=2**-10)


def test_a_state_is_rounded_as_the_output_that_it_stands_for():
    model = with_weights("""g (float16[new] x, float16[seen] past) => (y, present) {
        s = Sin(x)  present = Concat<axis = 0>(past, s)  c = Mul(present, present)  y = ReduceSum(c) }""")
    past = np.zeros(0, F16)
    with gearline.compile(model, state={"past": "present"}) as stateful, gearline.compile(model) as plain:
        for x in noise(4, 3):
            y, past = plain.run({"x": x, "past": past}).values()
            assert_same([stateful.run({"x": x})["y"], stateful.variables["past"]], [y, past], rtol=0, atol=0)


def test_an_intermediate_is_dumped_as_float32(tmp_path):
    model = with_weights("g (float16[2] x) => (y) { [square] s = Mul(x, x)  y = Div(s, x) }")
    with gearline.compile(model, disable=["fusion"]) as compiled, compiled.dump(tmp_path, layers=["square"]) as dump:
        compiled.run({"x": np.float16([300, 3])})
    assert_same(np.load(dump.files[0].path), np.float32([90000, 9]))
