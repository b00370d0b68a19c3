import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import gearline
from tests.support import assert_same, parse, with_weights

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


CONVOLUTIONS = with_weights(
    """g (float[n, 3, h, 9] x) => (float[] y) {
        [first] a = Conv <pads = [1, 1, 1, 1]> (x, w)
        [relu] b = Relu(a)
        [left] c = Conv(b, v)
        [right] d = Conv(b, u)
        [join] e = Concat <axis = 1> (c, d)
        [pool] f = MaxPool <kernel_shape = [2, 2]> (e)
        [flat] y = Flatten(f)
    }""",
    w=normal(16, 3, 3, 3),
    v=normal(16, 16, 1, 1),
    u=normal(16, 16, 1, 1),
)
IMAGE = {"x": normal(2, 3, 6, 9)}
CHAIN = parse("g (float[n] x) => (float[n] y) { [grow] a = Exp(x) [flip] b = Neg(a) [last] y = Sin(b) }")
LOOP = parse("""g (float[4] x, int64 n) => (float[4] y) {
    [loop] y = Loop(n, , x) <body = body (int64 i, bool go, float[4] a) => (bool on, float[4] b) {
        on = Identity(go)
        [square] b = Mul(a, a)
    }>
}""")


def loaded(dump):
    return {(file.layer, file.role, file.index): np.load(file.path) for file in dump.files}


@pytest.mark.parametrize(
    "options",
    [{}, {"disable": ["fusion"]}, {"marks": {"left": {"stream": "side"}}, "threads": 2}, {"weight_pool": 8192}],
)
def test_a_saved_model_dumps_in_the_original_layout(tmp_path, options):
    gearline.compile(CONVOLUTIONS, **options).save(tmp_path / "m.gear")
    model = gearline.load(tmp_path / "m.gear", threads=options.get("threads", 1))
    plain = model.run(IMAGE)["y"]
    with model.dump(tmp_path / "out", mode="all") as dump:
        np.testing.assert_array_equal(model.run(IMAGE)["y"], plain)
    want = ReferenceEvaluator(CONVOLUTIONS).run(None, IMAGE, intermediate=True)
    for file in dump.files:
        assert_same(np.load(file.path), want[file.tensor], 1e-4, 1e-4)
    assert {file.tensor for file in dump.files} >= set("xbcdefy")
    np.testing.assert_array_equal(model.run(IMAGE)["y"], plain)


def test_a_layer_that_is_fused_away_names_what_stands_for_it(tmp_path, caplog):
    model = gearline.compile(CONVOLUTIONS, threads=1)
    with model.dump(tmp_path, layers=["first"]) as dump:
        model.run(IMAGE)
    assert list(loaded(dump)) == [("relu", "output", 0)]
    assert "fused away" in dump.notes["first"]
    assert "output 0 of 'relu'" in caplog.text
    index = json.loads((tmp_path / "index.json").read_text())
    assert index["notes"][0]["in_its_place"][0]["layer"] == "relu"
    assert index["files"][0]["path"] == "0/relu.output.0.npy"


def test_an_input_that_its_task_overwrites_is_dumped_as_it_was(tmp_path):
    model, x = gearline.compile(CHAIN, threads=1, disable=["fusion"]), normal(40)
    with model.dump(tmp_path, layers=["flip"], mode="all", steps="1|3-4") as dump:
        for _ in range(6):
            model.run({"x": x})
    assert sorted({file.step for file in dump.files}) == [1, 3, 4]
    assert_same(loaded(dump)["flip", "input", 0], np.exp(x))
    assert_same(loaded(dump)["flip", "output", 0], -np.exp(x))


def test_each_round_of_a_loop_has_its_files(tmp_path):
    model, x = gearline.compile(LOOP, threads=1), normal(4)
    with model.dump(tmp_path, layers=["square", "loop"], mode="all") as dump:
        y = model.run({"x": x, "n": 3})["y"]
    for role, powers in (("input", (1, 2, 4)), ("output", (2, 4, 8))):
        files = [file for file in dump.files if (file.layer, file.role, file.index) == ("square", role, 0)]
        assert_same([np.load(file.path) for file in files], [x**power for power in powers])
    assert_same(loaded(dump)["loop", "output", 0], y)


def test_a_cache_that_grows_does_not_upset_the_steps(tmp_path):
    source = parse("""g (float[t, 8] x, float[p, 8] past) => (float[q, 1] y, float[q, 8] present) {
        [append] present = Concat <axis = 0> (past, x)
        axes = Constant <value_ints = [1]> ()
        [total] y = ReduceSum(present, axes)
    }""")
    model, rows = gearline.compile(source, threads=1, state={"past": "present"}), normal(3, 300, 8)
    with model.dump(tmp_path, layers=["append"]) as dump, model.dump_exceptions(tmp_path) as failures:
        for x in rows:
            model.run({"x": x})
    assert [file.step for file in dump.files] == [0, 1, 2]
    assert_same(np.load(dump.files[-1].path), rows.reshape(-1, 8))
    assert not failures.folders


def test_each_thread_has_a_step_of_its_own(tmp_path):
    model = gearline.compile(CHAIN, threads=1)
    with model.dump(tmp_path, layers=["last"]) as dump, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: model.run({"x": normal(n)}), range(9)))
    assert sorted(file.step for file in dump.files) == list(range(9))
    assert sorted(len(np.load(file.path)) for file in dump.files) == list(range(9))


def test_any_name_stays_inside_the_folder(tmp_path):
    names = ["../x", "a/b", "a%2Fb", "<script>", "/etc/x", "..", "n" * 300, "n" * 301, "a\0b", "aux", "A", "a"]
    nodes = [onnx.helper.make_node("Sin", [f"v{n}"], [f"v{n + 1}"], name) for n, name in enumerate(names)]
    source = parse(f"g (float[3] v0) => (float[3] v{len(names)}) {{}}")
    source.graph.node.extend(nodes)
    model = gearline.compile(source, threads=1, disable=["fusion"])
    with model.dump(tmp_path / "out") as dump:
        model.run({"v0": normal(3)})
    assert [file.layer for file in dump.files] == names
    stems = {file.path.name.partition(".")[0].lower() for file in dump.files[-3:]}  # as Windows reads them
    assert len(stems - {"aux"}) == 3
    assert [path.parent for path in tmp_path.rglob("*.npy")] == [tmp_path / "out" / "0"] * len(names)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["flop"]}, r"nearest are: \['flip'"),
        ({"layers": ["a"]}, "output of node 'grow'"),
        ({"layers": "flip"}, "list of node names"),
        ({"layers": []}, "list of node names"),
        ({"mode": "both"}, "mode must be"),
        *(({"steps": steps}, "steps must be") for steps in ("", "5-3", "1||2", "-1", "a", [1.5], True)),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    model = gearline.compile(CHAIN, threads=1)
    with pytest.raises(gearline.InvalidOption, match=message), model.dump(tmp_path / "out", **options):
        pass
    assert not (tmp_path / "out").exists()
    with model.profile():
        model.run({"x": normal(2)})


def test_a_folder_that_cannot_be_made_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(gearline.InvalidFile, match="cannot be written"),
        gearline.compile(CHAIN).dump(tmp_path / "file"),
    ):
        pass


@pytest.mark.parametrize("disable", [[], ["fusion"]])
def test_an_overflow_is_blamed_on_its_first_node(tmp_path, disable):
    model, x = gearline.compile(CHAIN, threads=1, disable=disable), np.float32([1, 2, 100, 3])
    with model.dump_exceptions(tmp_path) as failures, model.detect_overflow():
        model.run({"x": x / 10})
        assert np.isnan(model.run({"x": x * np.inf})["y"]).all()  # not the model's doing
        with pytest.raises(gearline.Overflow, match=r"^Node 'grow'.*first at \[2\]"):
            model.run({"x": x})
    assert_same(np.load(failures.folders[0] / "input.0.npy"), x)
    assert np.isnan(model.run({"x": x})["y"][2])


def test_an_overflow_in_a_later_round_is_found():
    model, x = gearline.compile(LOOP, threads=1), np.full(4, 10, np.float32)
    with model.detect_overflow():
        model.run({"x": x, "n": 5})
        with pytest.raises(gearline.Overflow, match="'square'"):
            model.run({"x": x, "n": 6})


def test_a_mask_of_infinities_is_no_overflow():
    source = with_weights("g (bool[4] m, float[4] x) => (float[4] y) { y = Where(m, x, c) }", c=np.float32(-np.inf))
    model = gearline.compile(source, threads=1)
    with model.detect_overflow():
        assert model.run({"m": np.zeros(4, bool), "x": normal(4)})["y"].max() == -np.inf


@pytest.mark.parametrize("marks", [None, {"pick": {"stream": "side"}}])
def test_an_exception_dump_has_the_inputs_of_the_failed_task(tmp_path, marks):
    source = parse("""g (float[5] x, int64[2] i) => (float[5] z, float[2] y) {
        [other] z = Cos(x)
        [soft] a = Softmax(x)
        [pick] y = Gather(a, i)
    }""")
    model, x = gearline.compile(source, threads=1, marks=marks), normal(5)
    with model.dump_exceptions(tmp_path) as failures:
        with pytest.raises(gearline.InvalidInput, match="'pick'"):
            model.run({"x": x, "i": [0, 9]})
        with pytest.raises(gearline.InvalidInput):
            model.run({"x": x[:3], "i": [0, 1]})
        model.run({"x": x, "i": [0, 1]})
    task, door = (json.loads((folder / "error.json").read_text()) for folder in failures.folders)
    saved = {item["tensor"]: np.load(failures.folders[0] / item["path"]) for item in task["inputs"]}
    assert (task["nodes"], saved["i"].tolist()) == (["pick"], [0, 9])
    assert_same(saved["a"], np.exp(x) / np.exp(x).sum())
    assert (door["nodes"], door["inputs"][0]["shape"]) == ([], [3])


def test_nodes_on_the_host_are_dumped_and_blamed_too(tmp_path):
    gearline.register_op("Root", domain="test.dumps", shapes=lambda x: (x.dtype, x.shape), function=root)
    text = "g (float[2] x) => (float[2] y) { [in] a = Sin(x) [root] b = test.dumps.Root(a) [out] y = Cos(b) }"
    model, x = gearline.compile(parse(text, test_dumps=1), threads=1), np.float32([1, 2])
    with model.dump(tmp_path, layers=["root"], mode="all") as dump:
        model.run({"x": x})
    assert_same(list(loaded(dump).values()), [np.sin(x), np.sqrt(np.sin(x))])
    with model.dump_exceptions(tmp_path) as failures, pytest.raises(Exception, match="negative"):
        model.run({"x": -x})
    assert_same(np.load(failures.folders[0] / "input.0.npy"), np.sin(-x))


def root(x):
    if x.min() < 0:
        raise ValueError("negative")
    return np.sqrt(x)
