"""The options of `compile`, and the way through a `.gear` file."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import gearline
from gearline.compiler.options import SWITCHES
from gearline.system.cpus import host_architecture
from tests.api.models import WEIGHTS, assert_computes_dense, counting, dense, rows, trips, with_host_node
from tests.support import assert_same, parse

SCALING = "g (float[2] x, float[2] scale) => (y) <float[2] scale = {2, 3}> { y = Mul(x, scale) }"
NOISE = "g (float[8] x) => (y) { y = RandomUniformLike(x) }"


def test_every_kind_of_source(tmp_path):
    proto, path = dense(), tmp_path / "model.onnx"
    onnx.save(proto, path)
    for source in (proto, path, str(path), path.read_bytes()):
        assert_computes_dense(gearline.compile(source))
    assert proto == dense()


def test_threads_do_not_change_results():
    one, many = (gearline.compile(dense(), threads=threads) for threads in (1, 8))
    assert one.info.threads == 1
    np.testing.assert_array_equal(one.run(rows(5000))["y"], many.run(rows(5000))["y"])


def test_shapes_replace_the_declared_ones():
    model = gearline.compile(parse("g (float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }"), shapes={"x": ["batch", 3]})
    assert [value.shape for value in (*model.inputs, *model.outputs)] == [("batch", 3)] * 2
    assert model.run({"x": [[1, 2, 3]] * 2})["y"].tolist() == [[-1, -2, -3]] * 2


def test_dims_fix_or_bound_lengths():
    fixed = gearline.compile(dense(), dims={"n": np.int64(3)})
    assert fixed.outputs[0].shape == (3, 16)
    assert_computes_dense(fixed)
    bounded = gearline.compile(dense(), dims={"n": (2, 9)}, disable=["fusion"])
    assert_computes_dense(bounded, 9)
    assert bounded.info.arena_bytes() == bounded.info.arena_bytes(n=9) > bounded.info.arena_bytes(n=2)


def test_outputs_cut_the_graph_and_keep_their_order():
    results = gearline.compile(dense(), outputs=["y", "hidden", "x"]).run(rows(2))
    assert list(results) == ["y", "hidden", "x"]
    assert_same(results["hidden"], rows(2)["x"] @ WEIGHTS, atol=1e-5)
    assert gearline.compile(with_host_node(), outputs=["y"]).info.engines == ("native",)


@pytest.mark.skipif(host_architecture() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize("target", ["x86-64", "nehalem"])
def test_an_older_target_runs_here(target):
    model = gearline.compile(dense(), target=target)
    assert model.info.target == target
    assert_computes_dense(model)


def test_engines():
    on_host = gearline.compile(dense(), engines=["host"])
    assert on_host.info.engines == ("host",)
    assert_computes_dense(on_host)
    assert gearline.compile(with_host_node()).info.host_nodes == ("join",)
    with pytest.raises(gearline.Unsupported, match="join"):
        gearline.compile(with_host_node(), engines=["native"])


@pytest.mark.parametrize("disable", [*([name] for name in SWITCHES), list(SWITCHES)], ids="+".join)
def test_whatever_is_disabled_the_result_stands(disable):
    assert_computes_dense(gearline.compile(dense(), disable=disable))


def test_freeze_makes_a_default_a_constant():
    feedable, frozen = (gearline.compile(parse(SCALING), freeze=freeze) for freeze in (False, True))
    assert feedable.run({"x": [1, 1]})["y"].tolist() == frozen.run({"x": [1, 1]})["y"].tolist() == [2, 3]
    assert feedable.run({"x": [1, 1], "scale": [4, 5]})["y"].tolist() == [4, 5]
    with pytest.raises(gearline.InvalidInput, match="no input 'scale'"):
        frozen.run({"x": [1, 1], "scale": [4, 5]})


def test_a_seed_repeats_a_sequence_of_different_results(tmp_path):
    def draws(model):
        return [model.run({"x": [0] * 8})["y"].tolist() for _ in range(2)]

    seeded = gearline.compile(parse(NOISE), seed=1)
    first, second = draws(seeded)
    assert first != second
    seeded.save(tmp_path / "model.gear")
    assert draws(gearline.load(tmp_path / "model.gear")) == [first, second]
    assert draws(gearline.compile(parse(NOISE), seed=np.int64(1))) == [first, second]
    assert draws(gearline.compile(parse(NOISE), seed=2)) != [first, second]
    assert draws(gearline.compile(parse(NOISE))) != draws(gearline.compile(parse(NOISE)))


@pytest.mark.parametrize(
    ("option", "values"),
    {
        "threads": [0, -1, 1.5, "2", True],
        "shapes": [[1, 32], {"z": [1]}, {"x": "n,32"}, {"x": 3}, {"x": [1.5, 32]}, {"x": [-2, 32]}],
        "dims": ["n", {"m": 1}, {"n": -1}, {"n": (5, 2)}, {"n": (1, 2, 3)}, {"n": 1.5}, {"n": 2**60}],
        "outputs": ["y", [], ["z"], ["y", "y"], [1]],
        "target": ["pentium", "", None],
        "engines": ["native", [], ["cuda"], ["host", "host"], None],
        "disable": ["fusion", ["nothing"], None],
        "freeze": ["no", None],
        "seed": ["1", 1.5],
        "tune": ["yes", None],
        "cache": [True, 3, "", __file__],
    }.items(),
)
def test_a_bad_option_is_named(option, values):
    for value in values:
        with pytest.raises(gearline.InvalidOption, match=option.removesuffix("s")):
            gearline.compile(dense(), **{option: value})


@pytest.mark.parametrize(
    ("proto", "feeds"),
    [
        (dense(), rows(7)),
        (counting(), trips(5)),
        (parse(SCALING), {"x": [1, 2]}),
        (with_host_node(), {"a": ["b"], "x": [1]}),
        (parse("g (float[n] x) => (y) { y = NonZero(x) }"), {"x": [0, 1, 2]}),
        (
            parse("g (float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum<keepdims=0>(x, axes) }"),
            {"x": [[1, 2, 3]] * 2, "axes": [1]},
        ),
    ],
    ids=["weights", "loop", "default", "host", "value-dependent", "deferred"],
)
def test_a_saved_model_is_the_same_model(tmp_path, proto, feeds):
    onnx.helper.set_model_props(proto, {"licence": "ünïcode"})
    first, second = tmp_path / "first.gear", tmp_path / "second.gear"
    compiled = gearline.compile(proto)
    compiled.save(first)
    for source in (first, first.read_bytes()):
        with gearline.load(source) as loaded:
            assert (loaded.inputs, loaded.outputs, loaded.info) == (compiled.inputs, compiled.outputs, compiled.info)
            assert loaded.metadata == {"licence": "ünïcode"}
            assert_same(list(loaded.run(feeds).values()), list(compiled.run(feeds).values()), rtol=0, atol=0)
            loaded.save(second)
        assert second.read_bytes() == first.read_bytes()


def test_a_gear_file_needs_neither_onnx_nor_the_compiler(tmp_path):
    gearline.compile(counting()).save(tmp_path / "model.gear")
    script = """import sys, gearline
print(gearline.load("model.gear").run({"trips": 3, "x": [0] * 4})["y"][0])
print({"onnx", "llvmlite", "gearline.compiler", "gearline.graph"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "3.0\nset()\n"
