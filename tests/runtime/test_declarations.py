"""Models that hold one variable in different float types or layouts."""

import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest

import gearline
from gearline import InvalidOption
from gearline.layouts import convert
from gearline.train import SGD, Trainer
from tests.support import assert_same, parse, with_weights

EXACT = np.float32([0.1, 1 / 3, 1e6, 1e-10, np.nan, -0.0])  # with two beyond the range of float16


def compiled(text, state, **options):
    return gearline.compile(parse(text), state=state, threads=1, **options)


def reader(kind, shape="6", **options):
    return compiled(f"g ({kind}[{shape}] v) => (y) {{ y = Identity(v) }}", {"v": "v"}, **options)


def setter(kind):
    return parse(f"g ({kind}[6] v, int64[1] at, {kind}[1] x) => (next) {{ next = ScatterElements(v, at, x) }}")


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_a_narrow_graph_rounds_only_what_it_changes(kind, dtype):
    with gearline.Session(memory_limit=0) as session:
        session.add("narrow", setter(kind), state={"v": "next"}, threads=1)
        session.add("wide", setter("float"), state={"v": "next"}, threads=1)
        session.variables["v"] = wanted = EXACT.copy()
        for name, at, x in ("narrow", 1, dtype(0.7)), ("wide", 5, np.float32(0.3)), ("narrow", 2, dtype(-2)):
            session.run(name, {"at": [at], "x": np.array([x])})
            wanted[at] = x
            assert session.variables["v"].tobytes() == wanted.tobytes()


def test_readers_see_each_change_in_their_own_type_and_change_nothing():
    half, single, double = map(reader, ("float16", "float", "double"))
    state = half.new_state()
    state["v"] = np.arange(6, dtype=np.float16)
    assert_same(double.run({}, state=state)["y"], np.arange(6.0))
    for values in np.arange(6) / 7, np.arange(6) / 9:
        state["v"] = values
        for model in half, single, double, half:
            assert_same(model.run({}, state=state)["y"], values.astype(model.outputs[0].dtype), rtol=0, atol=0)
        assert state["v"].tolist() == pickle.loads(pickle.dumps(state))["v"].tolist() == values.tolist()
    state["v"] = np.ones(6, np.float16)  # as the first model's owner may go on doing
    assert single.run({}, state=state)["y"].tolist() == [1] * 6
    state.reset()
    assert half.run({}, state=state)["y"].tolist() == [0] * 6


def test_the_two_halves_meet_in_float32():
    state = reader("float16").new_state()
    reader("bfloat16").run({}, state=state)
    assert state["v"].dtype == np.float32


def test_the_wider_first_value_counts_whichever_model_comes_first():
    text = "g (float[2] v, float[2] x) => (next) { next = Add(v, x) }"
    source = with_weights(text, v=np.float32([0.1, 0.5]))
    models = [gearline.compile(source, state={"v": "next"}, input_types={"v": x}, threads=1) for x in ("f16", "f32")]
    for order in itertools.permutations(models):
        state = gearline.State()
        for model in order:
            model.run({"x": [0, 1]}, state=state)
        assert state["v"].tolist() == np.float32([0.1, 2.5]).tolist()


def test_a_cache_grows_in_turns_of_two_types_and_a_failure_changes_nothing():
    text = """g ({0}[b, n] past, {0}[b, 1] x, int64[1] i) => (y, z) {{
        z = Concat<axis = 1>(past, x)  y = Gather<axis = 1>(z, i)
    }}"""
    wide, narrow = (compiled(text.format(kind), {"past": "z"}) for kind in ("float", "float16"))
    state, wanted = gearline.State(), []
    for step in range(40):
        model, x = (wide, np.float32(step / 7)) if step % 3 == 1 else (narrow, np.float16(step / 7))
        with pytest.raises(gearline.InvalidInput):
            model.run({"x": np.full((2, 1), -x), "i": [99]}, state=state)
        wanted.append(float(x))
        y = model.run({"x": np.full((2, 1), x), "i": [step // 2]}, state=state)["y"]
        assert y.tolist() == [[x.dtype.type(wanted[step // 2])]] * 2
    assert state["past"].tolist() == [wanted] * 2
    state.truncate(2)
    assert narrow.run({"x": [[5], [5]], "i": [2]}, state=state)["y"].tolist() == [[5]] * 2
    assert state["past"].tolist() == [[*wanted[:2], 5]] * 2


@pytest.mark.parametrize("layout", ["NHWC", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ", ("FRACTAL_NZ", "NCHW")])
def test_a_variable_is_shared_across_layouts(layout):
    text = "g (float[3, 3, 3, 3] v, float[3, 3, 3, 3] x) => (y, next) { y = Neg(v) next = Add(v, x) }"
    other = compiled(text, {"v": "next"}, input_layouts={"v": layout})
    last = reader("float16", "3, 3, 3, 3", input_layouts={"v": ("NHWC", "NHWC")})
    x = np.arange(81, dtype=np.float32).reshape(3, 3, 3, 3)
    other.run({"x": x})
    state = other.variables
    assert_same(state["v"], convert(x, "NCHW", layout if isinstance(layout, str) else layout[0]))
    assert_same(last.run({}, state=state)["y"], x.transpose(0, 2, 3, 1).astype(np.float16))
    assert_same(other.run({"x": x})["y"], -x)
    assert_same(reader("float", "3, 3, 3, 3").run({}, state=state)["y"], 2 * x)
    assert_same(state["v"], 2 * x)


def test_a_growing_axis_follows_the_layout_also_in_a_saved_file(tmp_path):
    text = "g (float[1, 2, n, 3] v, float[1, 2, 1, 3] x) => (next) { next = Concat<axis = 2>(v, x) }"
    compiled(text, {"v": "next"}, input_layouts={"v": "NC1HWC0"}).save(tmp_path / "blocked.gear")
    models = gearline.load(tmp_path / "blocked.gear"), compiled(text, {"v": "next"}, input_layouts={"v": "NHWC"})
    state, x = gearline.State(), np.arange(24, dtype=np.float32).reshape(1, 2, 4, 3)
    for row in range(4):
        models[row % 2].run({"x": x[:, :, row : row + 1]}, state=state)
    state.truncate(3)
    assert_same(state["v"], x[:, :, :3])


def test_what_cannot_be_converted_is_refused_and_changes_nothing():
    state = reader("float16", "1, 3, 2, 2", input_layouts={"v": "NC1HWC0"}).new_state()
    for model in (
        reader("int32", "1, 3, 2, 2"),
        reader("float", "1, 2, 2, 3"),
        reader("float", "1, 5, 2, 2", input_layouts={"v": "NC1HWC0"}),  # which is padded to the same shape
    ):
        with pytest.raises(InvalidOption, match=r"'v' is float16\[1, 1, 2, 2, 16\] \(NC1HWC0\) in the state"):
            model.run({}, state=state)
    assert_same(state["v"], np.zeros((1, 1, 2, 2, 16), np.float16))


def test_a_narrow_model_follows_a_trainer_and_a_wider_one_is_refused():
    source = with_weights("g (float[n, 6] x) => (y) { y = MatMul(x, v) }", v=np.ones((6, 1), np.float32))
    trainer, half = Trainer(source, loss="y", optimizer=SGD(0.25), threads=1), reader("float16", "6, 1")
    for step in range(2):
        assert half.run({}, state=trainer.variables)["y"].tolist() == [[1 - step / 4]] * 6
        with pytest.raises(InvalidOption, match="is trained as float32"):
            reader("double", "6, 1").run({}, state=trainer.variables)
        trainer.step({"x": np.ones((1, 6), np.float32)})
