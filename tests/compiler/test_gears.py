import numpy as np
import onnx
import pytest

import gearline
from tests.support import interpreted, parse

BATCHES = [{"n": 1}, {"n": 2}, {"n": 8}]


def with_weights(text, **shapes):
    rng, model = np.random.default_rng(0), parse(text)
    for name, shape in shapes.items():
        values = (rng.standard_normal(shape) / 8).astype(np.float16).astype(np.float32)  # they can be stored narrow
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def dense():
    return with_weights(
        "g (float[n, s, 128] x) => (y, z) { m = MatMul(x, w)  y = Relu(m)  z = Shape(y) }", w=(128, 128)
    )


def agrees(model, source, *shape):
    feeds = {"x": np.random.default_rng(1).standard_normal(shape, np.float32)}
    for _ in range(2):  # the second run takes the shortcut
        for got, want in zip(model.run(feeds).values(), interpreted(source, feeds), strict=True):
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max(initial=0))


def kernels_run(model, *shape):
    with model.profile() as profile:
        model.run({"x": np.zeros(shape, np.float32)})
    return {row.kernel for row in profile.rows if row.seconds}


def test_each_gear_runs_and_other_shapes_are_refused_with_the_list(tmp_path):
    gearline.compile(dense(), gears=BATCHES).save(tmp_path / "m.gear")
    model = gearline.load(tmp_path / "m.gear", threads=1)
    assert model.info.gears == BATCHES
    assert [x.shape for x in (*model.inputs, *model.outputs)] == [("n", "s", 128), ("n", "s", 128), (3,)]
    for n, s in (8, 3), (1, 5), (2, 0), (8, 3):
        agrees(model, dense(), n, s, 128)
    for n in 0, 3, 9:
        with pytest.raises(gearline.InvalidInput, match=f"which have n={n}. The gears are: n=1; n=2; n=8.$"):
            model.run({"x": np.zeros((n, 4, 128), np.float32)})
    agrees(model, dense(), 1, 1, 128)


def test_a_range_gives_general_code_beside_the_gears():
    gears = [{"n": 1, "s": 4}, {"n": 16, "s": 4}, {"n": 1, "s": 6}]
    model = gearline.compile(dense(), gears=gears, dims={"n": (1, 5)}, threads=1)
    for n, s in (1, 4), (16, 4), (3, 4), (5, 6):
        agrees(model, dense(), n, s, 128)
    assert kernels_run(model, 1, 4, 128) != kernels_run(model, 2, 4, 128) == kernels_run(model, 3, 4, 128)
    for n, s in (6, 4), (1, 5):
        with pytest.raises(gearline.InvalidInput, match=f"n={n}, s={s}.*n=1, s=6; and general code for n from 1 to 5"):
            model.run({"x": np.zeros((n, s, 128), np.float32)})


def test_gears_that_would_pack_weights_differently_store_them_once():
    text = """g (float[n, 64, h, h] x) => (y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)  t = Transpose <perm = [0, 2, 3, 1]> (a)  y = MatMul(t, v)
    }"""
    source, gears = with_weights(text, w=(64, 64, 3, 3), v=(64, 256)), [{"n": 1, "h": 3}, {"n": 2, "h": 24}]
    small, large = (gearline.compile(source, dims=gear).info for gear in gears)
    assert [task.kind for task in small.tasks] != [task.kind for task in large.tasks]
    model = gearline.compile(source, gears=gears, threads=1)
    assert model.info.weight_bytes == small.weight_bytes != large.weight_bytes
    for gear in gears:
        agrees(model, source, gear["n"], 64, gear["h"], gear["h"])
    sizes = [model.info.arena_bytes(**gear) for gear in gears]
    assert sizes[0] < sizes[1] == model.info.arena_bytes() == model.info.arena_bytes(n=2)
    assert len({region.address for region in model.program.regions}) <= 2  # the arena and the threads' scratch
    with pytest.raises(gearline.InvalidInput, match="The gears are"):
        model.info.arena_bytes(n=3)


def test_sizes_that_depend_on_data_and_faults():
    source = parse("""g (float[n] x) => (y, z) {
        r = Relu(x)  i = NonZero(r)  y = Gather(x, i)  at = Cast <to = 7> (x)  z = Gather(r, at)
    }""")
    model = gearline.compile(source, gears=[{"n": 6}, {"n": 9}], threads=1)
    for n in 9, 6:
        agrees(model, source, n)
    with pytest.raises(gearline.InvalidInput, match="77"):
        model.run({"x": np.full(9, 77, np.float32)})


def test_gears_share_a_growing_variable():
    source = parse("""g (float[1, s] x, float[1, p] past) => (y, present) {
        present = Concat <axis = 1> (past, x)  y = ReduceSum(present)
    }""")
    model = gearline.compile(source, state={"past": "present"}, gears=[{"s": 1}], dims={"s": (1, 400)}, threads=1)
    sums = [model.run({"x": np.ones((1, s), np.float32)})["y"].item() for s in (3, 1, 1, 300, 1)]
    assert sums == [3, 4, 5, 305, 306]


def test_gears_for_the_size_of_a_preprocessed_frame():
    source = parse("g (float[1, 3, 4, 4] x) => (y) { y = Neg(x) }")
    options = {"preprocess": {"x": gearline.Image(format="NV12", size=("h", "w"))}, "threads": 1}
    general = gearline.compile(source, **options)
    model = gearline.compile(source, gears=[{"h": 8, "w": 8}, {"h": 12, "w": 16}], **options)
    for shape in (1, 12, 8), (1, 18, 16):
        feeds = {"x": np.random.default_rng(0).integers(0, 256, shape, np.uint8)}
        np.testing.assert_allclose(model.run(feeds)["y"], general.run(feeds)["y"], atol=1e-3)
    with pytest.raises(gearline.InvalidInput, match="h=8, w=8; h=12, w=16"):
        model.run({"x": np.zeros((1, 12, 16), np.uint8)})


def test_calibration_holds_for_every_gear():
    x = np.random.default_rng(0).standard_normal((2, 4, 128), np.float32)
    options = {"precision": "int8", "calibration": [{"x": x[:1] / 2}], "threads": 1}
    general, geared = gearline.compile(dense(), **options), gearline.compile(dense(), gears=[{"n": 2}], **options)
    np.testing.assert_array_equal(geared.run({"x": x})["y"], general.run({"x": x})["y"])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"gears": []}, "at least one"),
        ({"gears": {"n": 1}}, "must be a list"),
        ({"gears": [1, 2]}, "map names of dims"),
        ({"gears": [{"n": -1}]}, "map names of dims"),
        ({"gears": [{"n": 1.5}]}, "map names of dims"),
        ({"gears": [{"n": 1}, {"n": 1}]}, "distinct"),
        ({"gears": [{"n": 1}, {"s": 1}]}, "same dims"),
        ({"gears": [{"n": n} for n in range(101)]}, "at most 100"),
        ({"gears": [{"m": 1}]}, "gears.*'m', which this model does not have"),
        ({"gears": BATCHES, "dims": {"n": 2}}, "dims fixes 'n'"),
    ],
)
def test_bad_gears(options, complaint):
    with pytest.raises(gearline.InvalidOption, match=complaint):
        gearline.compile(dense(), **options)


def test_outputs_must_keep_their_rank():
    with pytest.raises(gearline.Unsupported, match="'y' must have one rank"):
        gearline.compile(parse("g (float[n, 3] x) => (y) { y = Squeeze(x) }"), gears=BATCHES)


def test_nodes_on_the_host_run_within_a_gear():
    source = parse("""g (float[n, 2] x) => (y) {
        r = Neg(x)  [text] s = Cast <to = 8> (r)  [back] d = Cast <to = 1> (s)  y = Abs(d)
    }""")
    model = gearline.compile(source, gears=BATCHES[:2], threads=1)
    assert model.info.host_nodes == ("text", "back")
    for n in 2, 1:
        agrees(model, source, n, 2)
