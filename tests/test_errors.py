"""Errors say in fields what their messages say in words."""

import json
import pickle

import numpy as np
import onnx
import pytest

import gearline
from gearline.cli import main
from tests.support import parse

PICK = parse("g (float[n, 3] x, int64[1] i) => (y) { [pick] y = Gather(x, i) }")
PAIRS = parse("g (float[n] x) => (y) <int64[2] s = {2, 3}> { [fold] y = Reshape(x, s) }")
X = np.ones((2, 3), np.float32)


def fields(call):
    """The stage, node and parameters of the error that a call raises, which must survive pickling and JSON."""
    with pytest.raises(gearline.Error) as caught:
        call()
    report = caught.value.to_dict()
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    assert pickle.loads(pickle.dumps(caught.value)).to_dict() == report
    return caught.value.stage, caught.value.node, caught.value.parameters


def test_a_feed_that_does_not_fit():
    model = gearline.compile(PICK)
    wrong_type = {"input": "x", "expected": "float32", "given": "float64"}
    assert fields(lambda: model.run({"x": X.astype(float), "i": [0]})) == ("run", None, wrong_type)
    wrong_shape = {"input": "x", "expected": ["n", 3], "given": [3, 2]}
    assert fields(lambda: model.run({"x": X.T, "i": [0]})) == ("run", None, wrong_shape)


@pytest.mark.parametrize("engine", ["native", "host"])
def test_a_fault_in_a_run_names_its_node_also_from_a_file(engine, tmp_path):
    gearline.compile(PICK, engines=[engine]).save(tmp_path / "model.gear")
    stage, node, parameters = fields(lambda: gearline.load(tmp_path / "model.gear").run({"x": X, "i": [7]}))
    assert (stage, node, parameters["values"]) == ("run", "pick", [7, 2])


def test_a_guard_gives_the_dims_that_broke_it():
    stage, node, parameters = fields(lambda: gearline.compile(PAIRS).run({"x": X[0]}))
    assert (stage, node, parameters["dims"]) == ("run", "fold", {"n": 3})
    geared = gearline.compile(PAIRS, gears=[{"n": 6}])
    assert fields(lambda: geared.run({"x": X[0]}))[2]["dims"] == {"n": 3}


def test_a_model_that_cannot_be_imported():
    assert fields(lambda: gearline.compile(PAIRS, dims={"n": 5})) == ("import", "fold", {"op_type": "Reshape"})
    in_a_gear = {"op_type": "Reshape", "dims": {"n": 5}}
    assert fields(lambda: gearline.compile(PAIRS, gears=[{"n": 5}])) == ("import", "fold", in_a_gear)
    unknown = parse("g (float[2] x) => (y, z) { [a] y = other.A(x)  [b] z = other.B(x) }", other=1)
    assert fields(lambda: gearline.compile(unknown)) == ("import", "a", {"op_type": "A", "nodes": ["a", "b"]})


def test_options_of_any_type_become_plain_values():
    endless = []
    endless.append(endless)
    for value in (lambda: 0), float("nan"), np.zeros(9), endless:
        stage, node, parameters = fields(lambda value=value: gearline.compile(PICK, threads=value))
        assert (stage, node, parameters["option"]) == ("options", None, "threads")


def test_files_are_saved_and_loaded_in_stages_of_their_own(tmp_path):
    path = tmp_path / "absent" / "model.gear"
    assert fields(lambda: gearline.compile(PICK).save(path)) == ("save", None, {"path": str(path)})
    assert fields(lambda: gearline.load(path)) == ("load", None, {"path": str(path)})


def test_a_command_prints_the_fields_as_json(tmp_path, capsys):
    onnx.save(PAIRS, tmp_path / "model.onnx")
    with pytest.raises(SystemExit) as stopped:
        main(["run", str(tmp_path / "model.onnx"), "--length", "n=4", "--json"])
    out, err = capsys.readouterr()
    error = json.loads(out)["error"]
    assert (stopped.value.code, error["code"], error["stage"], error["node"]) == (1, "invalid_input", "run", "fold")
    assert error["message"] in err
