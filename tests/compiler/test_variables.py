"""Each form of state gives what ONNX Runtime gives when its outputs are fed back by hand."""

import functools

import numpy as np
import pytest

import gearline
from gearline.compiler import stages
from gearline.cpu.pipeline import PIPELINE
from gearline.graph import dims
from gearline.onnx_io.importer import ImportOptions, import_model
from gearline.onnx_io.source import read_model
from gearline.passes.pipeline import optimise
from gearline.passes.rewrite import Settings
from gearline.schedule.jobs import Job, schedule
from gearline.schedule.views import View
from gearline.target import find_target
from tests.support import assert_same, onnxruntime_outputs, parse

random = np.random.default_rng(0)
KV = {"past.*": "present.*"}
KV_NAMES = {"past.k": "present.k", "past.v": "present.v"}
KV_INPUTS = 'float[b, 2, p, 16] "past.k", float[b, 2, p, 16] "past.v"'
KV_OUTPUTS = 'float[b, n, 64] y, float[b, 2, t, 16] "present.k", float[b, 2, t, 16] "present.v"'
QKV = "float[b, n, 64] q, float[b, n, 32] k, float[b, n, 32] v"
ATTENTION = f"""g ({QKV}, {KV_INPUTS}) => ({KV_OUTPUTS}) {{
    y, "present.k", "present.v" = Attention<q_num_heads = 4, kv_num_heads = 2>(q, k, v, , "past.k", "past.v")
}}"""
GROUPED = f"""g ({QKV}, int32[b] last, int32 total, {KV_INPUTS}) => ({KV_OUTPUTS}) {{
    y, "present.k", "present.v" =
        com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(q, k, v, "past.k", "past.v", last, total)
}}"""


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def qkv(batch, new):
    return {"q": normal(batch, new, 64), "k": normal(batch, new, 32), "v": normal(batch, new, 32)}


def follows_onnxruntime(model, pairs, first, steps, *, in_place, **options):
    compiled = gearline.compile(model, state=pairs, threads=1, **options)
    assert [x.name for x in compiled.program.state.variables if x.growth is not None] == in_place
    values = {name: np.zeros(shape, np.float32) for name, shape in first.items()}
    for feeds in steps:
        want = dict(zip([y.name for y in model.graph.output], onnxruntime_outputs(model, feeds | values), strict=True))
        values = {name: want.pop(result) for name, result in pairs.items()}
        assert_same(list(compiled.run(feeds).values()), list(want.values()), atol=1e-5)
        assert_same([compiled.variables[name] for name in values], list(values.values()), atol=1e-5)
    return compiled


def jobs_of(model, pairs, **options):
    settings = Settings(find_target("host"))
    imported, _ = stages.declare_variables(
        import_model(read_model(model), ImportOptions()), pairs, (), settings, **options
    )
    optimise(imported.graph, settings, PIPELINE)
    plan = schedule(imported.graph, functools.cache(lambda x: View.dense(x.tensor)), fused=True, own_outputs=True)
    return [step for step in plan.steps if isinstance(step, Job)]


@pytest.mark.parametrize("disable", [[], ["fusion", "attention"]])
def test_attention_with_shared_heads(disable):
    steps = [qkv(2, new) for new in (5, 1, 1, 20, 1)]
    first = dict.fromkeys(KV_NAMES, (2, 2, 0, 16))
    follows_onnxruntime(parse(ATTENTION, 23), KV_NAMES, first, steps, in_place=list(KV_NAMES), disable=disable)


def test_only_attention_touches_the_past():
    def touches_past(job):
        views = [*job.operands.values(), *(view for _, view in job.results)]
        return any(symbol.name == "p" for view in views for symbol in dims.symbols_of(*view.type.shape))

    jobs = jobs_of(parse(ATTENTION, 23), KV_NAMES)
    assert [job.anchor and job.anchor.op.kind for job in jobs if touches_past(job)] == ["attention", "join_attention"]


def grouped_step(new, last, total):
    return qkv(len(last), new) | {"last": np.array(last, np.int32), "total": np.array(total, np.int32)}


def test_group_query_attention_appends_in_place():
    steps = [grouped_step(3, [2], 3), *(grouped_step(1, [n], n + 1) for n in range(3, 18))]
    first = dict.fromkeys(KV_NAMES, (1, 2, 0, 16))
    model = follows_onnxruntime(parse(GROUPED, com_microsoft=1), KV_NAMES, first, steps, in_place=list(KV_NAMES))
    buffer = model.variables._cells["past.k"].buffer
    model.run(grouped_step(1, [18], 19))
    assert model.variables._cells["past.k"].buffer is buffer


def test_a_padded_batch_rewrites_rows_only_in_a_copy():
    source = parse(GROUPED, com_microsoft=1)
    model, plain = gearline.compile(source, state=KV, threads=1), gearline.compile(source, threads=1)
    values = {name: np.zeros((2, 2, 0, 16), np.float32) for name in KV_NAMES}
    for feeds in (grouped_step(4, [3, 1], 4), grouped_step(1, [4, 2], 5), grouped_step(1, [5, 3], 6)):
        before = {name: (cell.value, cell.value.copy()) for name, cell in model.variables._cells.items()}
        y, *nexts = plain.run(feeds | values).values()
        values = dict(zip(KV_NAMES, nexts, strict=True))
        assert_same([model.run(feeds)["y"], *model.variables.values()], [y, *nexts])
        assert all(np.array_equal(*pair) for pair in before.values())


def test_keys_and_values_stacked_in_one_variable():
    model = parse(
        """g (float[b, n, 8] x, float[8, 24] w, float[24] bias, float[2, b, 2, p, 4] past)
            => (float[b, n, 8] y, float[2, b, 2, t, 4] present) {
            y, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, bias, , past)
        }""",
        com_microsoft=1,
    )
    steps = [{"x": normal(2, new, 8), "w": normal(8, 24) / 3, "bias": normal(24)} for new in (3, 1, 17)]
    follows_onnxruntime(model, {"past": "present"}, {"past": (2, 2, 2, 0, 4)}, steps, in_place=["past"])


@pytest.mark.parametrize(
    ("body", "in_place"),
    [
        ("next = Concat<axis = 1>(h, x, x)", True),
        ("a = Concat<axis = 1>(h, x) next = Concat<axis = 1>(a, h)", True),
        ("a = Transpose(h) c = Transpose(x) d = Concat<axis = 0>(a, c) next = Transpose(d)", True),
        ("next = Concat<axis = 1>(x, h)", False),
        ("a = Neg(h) next = Concat<axis = 1>(a, x)", False),
        ("a = Concat<axis = 1>(h, x) next = Slice(a, from, end, one)", False),  # a sliding window
        ("a = Slice(h, zero, from, one) next = Concat<axis = 1>(a, x)", False),  # drops rows in use
        ("next = Neg(x)", False),
    ],
)
def test_forms_of_growth(body, in_place):
    # The batch has another name in the variable, and the old value is read after the new one is made.
    model = parse(f"""g (float[b, n] x, float[c, p] h) => (float y, float[d, e] next)
        <int64[1] from = {{-3}}, int64[1] end = {{999}}, int64[1] one = {{1}}, int64[1] zero = {{0}}>
        {{ {body} y = ReduceSum<keepdims = 0>(h) }}""")
    steps = [{"x": normal(3, new)} for new in (2, 1, 0, 9, 1)]
    first = {"h": (0, 0) if body == "next = Neg(x)" else (3, 0)}
    follows_onnxruntime(model, {"h": "next"}, first, steps, in_place=["h"] * in_place)


def test_growth_by_a_length_that_depends_on_data():
    model = parse("""g (float[n] x, float[p] h) => (float y, float[t] next) <float zero = {0}> {
        a = Concat<axis = 0>(h, x)
        y = ReduceSum<keepdims = 0>(a)
        positive = Greater(x, zero)
        kept = Compress<axis = 0>(x, positive)
        next = Concat<axis = 0>(a, kept)
    }""")
    steps = [{"x": normal(new)} for new in (3, 9, 1, 40, 0, 2)]
    follows_onnxruntime(model, {"h": "next"}, {"h": (0,)}, steps, in_place=["h"])


@pytest.mark.parametrize("engines", [["native"], ["host"]])
def test_the_hidden_state_of_an_lstm(engines):
    model = parse("""g (float[t, b, 3] x, float[1, 16, 3] w, float[1, 16, 4] r, float[1, b, 4] h, float[1, b, 4] c)
        => (float[t, 1, b, 4] y, float[1, b, 4] h2, float[1, b, 4] c2)
        { y, h2, c2 = LSTM<hidden_size = 4>(x, w, r, , , h, c) }""")
    steps = [{"x": normal(length, 2, 3), "w": normal(1, 16, 3), "r": normal(1, 16, 4)} for length in (2, 1, 3)]
    first = dict.fromkeys("hc", (1, 2, 4))
    follows_onnxruntime(model, {"h": "h2", "c": "c2"}, first, steps, in_place=[], engines=engines)


def test_a_cache_on_the_host_engine():
    first = dict.fromkeys(KV_NAMES, (2, 2, 0, 16))
    follows_onnxruntime(parse(ATTENTION, 23), KV_NAMES, first, [qkv(2, 3), qkv(2, 1)], in_place=[], engines=["host"])


def test_a_state_that_broadcasts_takes_the_batch_of_the_input():
    model = parse("g (float[b, 4] x, float[c, 4] h) => (float[d, 4] next) { next = Add(h, x) }")
    follows_onnxruntime(model, {"h": "next"}, {"h": (3, 4)}, [{"x": normal(3, 4)}] * 2, in_place=[])


MOMENTUM = """g (float[40] g, int64[1] i, float[40] m, float[40] w) => (float[1] y, float[40] m2, float[40] w2) {
    y = Gather(w, i) %s
}"""


@pytest.mark.parametrize(
    ("body", "jobs"),
    [
        ("m2 = Add(m, g) w2 = Sub(w, m2)", 3),  # both are computed in place
        ("m2 = Add(m, g) w2 = Sub(w, m)", 4),  # the old m is read after the new one is made
        ("m2 = Identity(w) w2 = Identity(m)", 4),  # a swap takes three moves
        ("m2 = Add(m, g) w2 = Identity(m2)", 3),
        ("m2 = Add(m, g) w2 = Softmax(m2)", 5),
    ],
)
def test_overwriting(monkeypatch, body, jobs):
    source, pairs = parse(MOMENTUM % body), {"m": "m2", "w": "w2"}
    assert len(jobs_of(source, pairs, overwrite=True)) == jobs
    monkeypatch.setattr(stages, "declare_variables", functools.partial(stages.declare_variables, overwrite=True))
    model, values = gearline.compile(source, state=pairs, threads=1), {"m": normal(40), "w": normal(40)}
    model.variables.update(values)
    buffer = model.variables._cells["w"].buffer
    for _ in range(3):
        feeds = {"g": normal(40), "i": np.array([3])}
        with pytest.raises(gearline.InvalidInput):
            model.run(feeds | {"i": [40]})
        y, values["m"], values["w"] = onnxruntime_outputs(source, feeds | values)
        assert_same([model.run(feeds)["y"], *model.variables.values()], [y, *values.values()])
    assert model.variables._cells["w"].buffer is buffer
