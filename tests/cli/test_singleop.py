"""atc's lists of single operators."""

import json
from pathlib import Path

import numpy as np
import pytest

import gearline
from gearline.layouts import convert
from tests.support import assert_same, one_node, onnxruntime_outputs

LINE = "compile --singleop=ops.json --soc_version=Ascend310 --output=op_models --json"


def tensor(shape, type="float", format="ND", **more):
    return {"format": format, "shape": shape, "type": type, **more}


def entry(op, inputs, outputs, *attributes, **more):
    attr = [dict(zip(("name", "type", "value"), each, strict=True)) for each in attributes]
    return {"op": op, "input_desc": inputs, "output_desc": outputs, "attr": attr, **more}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compiled(cli, *entries):
    Path("ops.json").write_text(json.dumps(entries))
    return {Path(path).name: gearline.load(path) for path in cli(LINE)["files"]}


def test_each_operator_becomes_a_file(cli):
    rows, absent = tensor([-1, 2], "int32", shape_range=[[1, 4]]), tensor([], "UNDEFINED", "RESERVED")
    models = compiled(
        cli,
        {"compile_flag": 1},
        entry("Add", [rows, tensor([2], "int32", is_const=True, const_value=[10, 20])], [rows]),
        entry("Clip", [tensor([2], name="x"), absent, tensor([], name="most")], [tensor([2], name="y")], name="cap"),
        entry("Cast", [tensor([-2])], [tensor([-2], "fp16")], ("to", "data_type", "DT_FLOAT16"), name="../cast"),
    )
    assert list(models) == ["0_Add.gear", "cap.gear", "2_Cast.gear"]
    assert models["0_Add.gear"].run({"x0": [[1, 2]] * 4})["y0"].tolist() == [[11, 22]] * 4
    with pytest.raises(gearline.InvalidInput, match="at most 4"):
        models["0_Add.gear"].run({"x0": [[1, 2]] * 5})
    assert models["cap.gear"].run({"x": [1, 9], "most": 5})["y"].tolist() == [1, 5]
    assert_same(models["2_Cast.gear"].run({"x0": [[[1.5]]]})["y0"], np.float16([[[1.5]]]))


def test_formats_are_converted(cli):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((1, 3, 6, 5), np.float32), rng.standard_normal((4, 3, 3, 2), np.float32)
    filters = tensor(
        [3, 2, 3, 4], format="HWCN", is_const=True, const_value=convert(w, "NCHW", "HWCN").ravel().tolist()
    )
    blocked = tensor([1, 1, 2, 4, 16], format="NC1HWC0", origin_format="NCHW", origin_shape=[1, 4, 2, 4])
    image = tensor([1, 6, 5, 3], format="nhwc")
    conv, softmax = compiled(
        cli,
        entry("Conv", [image, filters], [blocked], ("strides", "list_int", [2, 1])),
        entry("Softmax", [image], [image], ("axis", "int", 3)),
    ).values()
    feeds = {"x0": convert(x, "NCHW", "NHWC")}
    (want,) = onnxruntime_outputs(*one_node("Conv", x, w, strides=[2, 1]))
    assert_same(conv.run(feeds)["y0"], convert(want, "NCHW", "NC1HWC0"), atol=1e-5)
    np.testing.assert_allclose(softmax.run(feeds)["y0"].sum(3), 1, rtol=1e-5)


GOOD = entry("Relu", [tensor([2])], [tensor([2])], name="relu")


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (7, "must be an object"),
        ({}, "'op' is missing"),
        (GOOD, "written to relu.gear too"),
        (entry("Conv2D", [tensor([2])], [tensor([2])]), "no engine has this operator"),
        (entry("Relu", [tensor([2])], [tensor([3])]), "gives float32[2]"),
        (entry("Relu", [tensor([2])], [tensor([2], "half")]), "says float16[2]"),
        (entry("Relu", [tensor([2], "real")], []), "the type 'real'"),
        (entry("Relu", [tensor(["2"])], []), "must list lengths"),
        (entry("Relu", [tensor([-1], shape_range=[[1]])], []), "shape_range"),
        (entry("Relu", [tensor([1, 1, 1, 1, 16], format="NC1HWC0")], []), "origin_format"),
        (entry("Relu", [tensor([2], is_const=True, const_value=[1])], []), "has 1 elements"),
        (entry("Elu", [tensor([2])], [], ("alpha", "float", "1")), "is no float"),
    ],
)
def test_a_bad_entry_is_named_and_nothing_is_written(cli, wrong, words):
    Path("ops.json").write_text(json.dumps([GOOD, wrong]))
    error = cli(LINE, 1)["error"]
    assert (words in error["message"], error["parameters"]["index"]) == (True, 1), error
    assert not Path("op_models").exists()


@pytest.mark.parametrize("text", ["", "{}", "[]", "[" * 100_000], ids=len)
def test_a_file_that_is_no_list(cli, text):
    Path("ops.json").write_text(text)
    assert cli(LINE, 1)["error"]["code"] == "invalid_option"
