import functools

import numpy as np
import onnx
import pytest

import gearline
from gearline.cpu.backend import CpuBackend
from gearline.diagnostics import compare
from gearline.graph.core import constant
from tests.support import parse

RANDOM = np.random.default_rng(0)
LAYERS = parse("""g (float[n, 32] x) => (float[n, 32] y) {
    [one] a = MatMul(x, u)
    [relu] b = Relu(a)
    [two] c = MatMul(b, v)
    [soft] d = LogSoftmax(c)
    [three] y = MatMul(d, w)
}""")
LAYERS.graph.initializer.extend(
    onnx.numpy_helper.from_array(RANDOM.standard_normal((32, 32), np.float32) / 4, name) for name in "uvw"
)
FEEDS = {"x": RANDOM.standard_normal((5, 32), np.float32)}


def plant(monkeypatch, pass_name, layer, factor):
    """Makes a pass spoil the constants of one layer."""

    def faulty(step):
        @functools.wraps(step)
        def run(graph, settings):
            step(graph, settings)
            for node in graph.nodes:
                if layer in node.origin:
                    node.inputs = [x if x.data is None else constant(x.data * np.float32(factor)) for x in node.inputs]

        return run

    steps = tuple(faulty(step) if step.__name__ == pass_name else step for step in CpuBackend.passes)
    monkeypatch.setattr(CpuBackend, "passes", steps)


def test_a_sound_model_agrees_in_every_stored_layer():
    result = compare(LAYERS, FEEDS, threads=1)
    assert [layer.layer for layer in result.layers] == ["relu", "two", "soft", "three", ""]
    assert all(layer.error < 1e-5 and layer.cosine > 0.999999 for layer in result.layers)
    assert (result.first, result.searched) == (None, False)


@pytest.mark.parametrize(("pass_name", "factor"), [("dead_code", 1.01), ("gelu", 1.01), ("winograd", np.nan)])
def test_a_planted_fault_is_traced_to_its_layer_and_its_pass(monkeypatch, pass_name, factor):
    plant(monkeypatch, pass_name, "two", factor)
    result = compare(LAYERS, FEEDS, threads=1)
    assert (result.first.layer, result.pass_at_fault) == ("two", pass_name)
    assert result.first.error == (np.inf if np.isnan(factor) else pytest.approx(0.01, rel=0.01))


def test_a_fault_in_a_fused_layer_names_it(monkeypatch):
    plant(monkeypatch, "norms", "one", 2)
    assert "'relu', fused with 'one'" in str(compare(LAYERS, FEEDS, threads=1, find_pass=False))


def test_a_fault_in_a_loop_is_found_in_its_round(monkeypatch):
    source = parse("""g (float[4] x, int64 n) => (float[4] y) {
        [loop] y = Loop(n, , x) <body = body (int64 i, bool go, float[4] a) => (bool on, float[4] b) {
            on = Identity(go)
            c = Constant <value = float {1.3}> ()
            [grow] b = Mul(a, c)
        }>
    }""")
    plant(monkeypatch, "gelu", "grow", 1.0004)
    result = compare(source, {"x": np.ones(4, np.float32), "n": 5}, threads=1)
    assert (result.first.layer, result.first.round, result.pass_at_fault) == ("grow", 2, "gelu")


def test_lowered_precision_is_blamed_when_float32_agrees():
    result = compare(LAYERS, FEEDS, threads=1, precision="int8", max_error=1e-4, calibration=iter([FEEDS]))
    assert (result.first.layer, result.pass_at_fault) == ("relu", "lower_precision")


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"weights": "int4"}])
def test_coarse_rounding_may_err_more_inside_than_at_the_outputs(options, monkeypatch):
    plant(monkeypatch, "gelu", "three", 1.3)
    result = compare(LAYERS, FEEDS, threads=1, find_pass=False, **options)
    assert {(bool(layer.layer), layer.limit) for layer in result.layers} == {(True, 0.5), (False, 0.1)}
    assert next(layer.error for layer in result.layers if layer.layer == "three") > 0.2
    assert not any(layer.is_over for layer in result.layers if layer.layer)


def test_no_pass_is_blamed_for_rounding():
    result = compare(LAYERS, FEEDS, threads=1, max_error=0)
    assert (result.searched, result.pass_at_fault) == (True, None)


def test_a_file_is_checked_against_its_source(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        plant(patch, "gelu", "three", 2)
        gearline.compile(LAYERS).save(tmp_path / "m.gear")
    assert compare(LAYERS, FEEDS, compiled=gearline.load(tmp_path / "m.gear", threads=1)).first.layer == "three"


@pytest.mark.parametrize("n", [5, 2])
def test_each_gear_is_compared(n):
    result = compare(LAYERS, {"x": FEEDS["x"][:n]}, threads=1, gears=[{"n": 2}, {"n": 5}])
    assert ([layer.shape for layer in result.layers], result.first) == ([(n, 32)] * 5, None)


def test_variables_take_their_values_from_the_feeds():
    source = parse("""g (float[t, 32] x, float[p, 32] past) => (float[q, 32] y, float[q, 32] present) {
        [append] present = Concat <axis = 0> (past, x)
        [soft] y = Softmax(present)
    }""")
    result = compare(source, FEEDS | {"past": FEEDS["x"][:2]}, state={"past": "present"}, threads=1)
    assert ({layer.shape for layer in result.layers}, result.first) == ({(7, 32)}, None)
    with pytest.raises(gearline.InvalidInput, match="'past'"):
        compare(source, FEEDS, state={"past": "present"}, threads=1)


@pytest.mark.parametrize("limit", [-1, np.nan, "small"])
def test_a_senseless_tolerance_is_refused(limit):
    with pytest.raises(gearline.InvalidOption, match="max_error"):
        compare(LAYERS, FEEDS, max_error=limit)
